"""`qbench ship --to onnx` beside ONNX Runtime's own quantizers, at no more bytes than its 4-bit one takes.

All files are scored here, by ONNX Runtime and numpy alone, on the texts that `ship` held out.
"""

import random
import time
import tomllib
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from onnxruntime import quantization
from scipy import special
from transformers import AutoTokenizer

import qbench
from qbench.backends.onnxruntime.files import write_cell
from qbench.data.sources import DataRoots
from qbench.protocols.inputs import DataAccess
from qbench.standalone.models import find_model, load_options
from qbench.store.cache import Cache
from real_tasks import data_folder

pytestmark = pytest.mark.hub

MODELS = {
    "embeddings": "sentence-transformers/all-MiniLM-L6-v2",
    "text-classification": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}


def nbits_int4(floats, out):
    """Matrices and tables in blocks of 32, with zero points."""
    pytest.importorskip("onnx_ir", reason="ONNX Runtime's 4-bit quantizer needs `pip install onnx-ir`")
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    kinds = {"op_types_to_quantize": ("MatMul", "Gather"), "quant_axes": (("MatMul", 0), ("Gather", 1))}
    # It would raise the opset's number without converting the operators.
    model = onnx.version_converter.convert_version(onnx.load(floats), 21)
    del model.graph.value_info[:]
    quantizer = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=False, **kinds)
    quantizer.process()
    quantizer.model.save_model_to_file(str(out), False)


def outputs(file, feeds):
    """The last output for each text, and the CPU time that one takes on one thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)
    start = time.process_time()
    found = [session.run(None, {one.name: feed[one.name] for one in session.get_inputs()})[-1][0] for feed in feeds]
    return np.array(found, float), (time.process_time() - start) / len(feeds)


def divergence(workload, floats, own):
    if workload == "embeddings":
        return 1 - np.mean((floats * own).sum(1) / np.linalg.norm(floats, axis=1) / np.linalg.norm(own, axis=1))
    return special.rel_entr(special.softmax(floats, 1), special.softmax(own, 1)).sum(1).mean()


@pytest.mark.parametrize("workload", MODELS)
def test_at_equal_size(workload, tmp_path, capsys):
    texts = list(dict.fromkeys(pd.read_parquet(data_folder() / "nyu-mll/glue/sst2/validation.parquet")["sentence"]))
    pd.DataFrame({"text": texts}).to_json(data := tmp_path / "texts.jsonl", orient="records", lines=True)
    floats, wide, theirs, ours = (tmp_path / f"{name}.onnx" for name in ("float", "wide", "theirs", "ours"))
    model = replace(find_model(MODELS[workload]), workload=workload)
    write_cell(load_options(model, DataAccess(DataRoots(()), Cache().datasets, {}), False, True), None, floats)
    nbits_int4(floats, theirs)
    quantization.quantize_dynamic(floats, wide, per_channel=True)
    shipment = qbench.ship(model.path, ours, size=theirs.stat().st_size, data=data)

    dealt, tokenizer = (
        tomllib.loads(shipment.recipe.read_text())["models"][0]["data"],
        AutoTokenizer.from_pretrained(model.path),
    )
    random.Random(0).shuffle(texts)
    feeds = [tokenizer([text], return_tensors="np") for text in texts[dealt["calibration_items"] :][: dealt["limit"]]]
    (expected, seconds), found = outputs(floats, feeds), {}
    lines = [f"\n{model.name} on {len(feeds)} texts. The float file takes {seconds * 1000:.1f} ms."]
    for file, name in (
        (wide, "quantize_dynamic"),
        (theirs, "MatMulNBitsQuantizer"),
        (ours, f"ship, {shipment.method}"),
    ):
        own, seconds = outputs(file, feeds)
        found[file] = divergence(workload, expected, own)
        figures = f"{shipment.divergence.label} {found[file]:.3g}, {seconds * 1000:.1f} ms"
        lines.append(f"{name}: {file.stat().st_size:,} bytes, {figures}")
    with capsys.disabled():
        print(*lines, *shipment.summary(), sep="\n")
    assert found[ours] == pytest.approx(shipment.divergence.value(shipment.shipped.cell), rel=0.05)
    assert 0.99 * theirs.stat().st_size <= ours.stat().st_size <= theirs.stat().st_size
    assert found[ours] < found[theirs]
