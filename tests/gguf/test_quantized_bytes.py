"""Whole files beside llama-quantize's, for every mix."""

import gguf
import numpy as np
import pytest

from llama_cpp_reference import libggml
from qbench_kernels import core
from qbench_quantizers.gguf.container.file_types import COPY, FILE_TYPES
from qbench_quantizers.gguf.container.header import open_model
from qbench_quantizers.gguf.quantizing import quantize
from qbench_quantizers.gguf.quantizing.file_plan import plan_file
from qbench_quantizers.gguf.quantizing.quantize import quantize_file
from qbench_quantizers.gguf.quantizing.request import Request
from qbench_quantizers.planning.mixes import ALIASES, MIXES, ModelFacts
from synthetic_gguf import (
    assert_same_file,
    importance_sums,
    llama_quantize,
    llama_quantize_types,
    read_tensors,
    transformer_shapes,
    write_gguf,
    write_imatrix,
)

EVERY_MIX = [
    mix for mix in (*FILE_TYPES, COPY) if mix not in (*ALIASES, "q1_0", "q2_0")
]  # those two: see test_later_types.py
# For these, llama-quantize spends seconds on building tables, however small the file.
SLOW_TO_START = ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "iq3_xxs"]

FILES = {
    "dense": (ModelFacts("llama", 8, 8, 8), "f32", {"rows": 2}),
    "grouped-query": (ModelFacts("qwen3", 3, 8, 2), "bf16", {}),
    "tied": (ModelFacts("qwen2", 2, 8, 4), "f16", {"tied": True}),
    "experts": (ModelFacts("llama", 2, 8, 2, experts=8), "bf16", {"inner": 256}),
    "fallbacks": (ModelFacts("llama", 2, 9, 3, experts=3), "f16", {"width": 576, "inner": 256, "tied": True}),
}


def make(folder, file):
    model, dtype, options = FILES[file]
    shapes = transformer_shapes(model, **options)
    return write_gguf(folder / "in.gguf", shapes, model, dtype=dtype), write_imatrix(folder / "im.gguf", shapes), shapes


def assert_same_output(source, mix, imatrix):
    ours, theirs = source.with_name(f"{mix}.gguf"), source.with_name("theirs.gguf")
    llama_quantize(*(["--imatrix", imatrix] if imatrix else []), source, theirs, mix, 1)
    quantize_file(source, ours, mix, imatrix=imatrix)
    assert_same_file(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("file", FILES)
def test_every_mix_without_an_imatrix_is_the_same_file_or_refused_by_both(file, tmp_path, cli):
    source, _, _ = make(tmp_path, file)
    refused = set()
    for mix in EVERY_MIX:
        try:
            llama_quantize(source, tmp_path / "theirs.gguf", mix, 1)
        except RuntimeError:
            refused.add(mix)
            assert "need an importance matrix" in cli("gguf", "quantize", source, mix).output
        else:
            quantize_file(source, tmp_path / f"{mix}.gguf", mix)
            assert_same_file(tmp_path / f"{mix}.gguf", tmp_path / "theirs.gguf")
    needy = {name for name, mix in MIXES.items() if mix.needs_importance}
    assert refused < needy if file == "fallbacks" else refused == needy


@pytest.mark.slow
@pytest.mark.parametrize("file", FILES)
def test_every_quick_mix_with_an_imatrix_is_the_same_file(file, tmp_path):
    source, imatrix, _ = make(tmp_path, file)
    for mix in EVERY_MIX:
        if mix not in SLOW_TO_START:
            assert_same_output(source, mix, imatrix)


@pytest.mark.slow
def test_an_iq2_mix_with_experts_and_fallbacks_is_the_same_file(tmp_path):
    source, imatrix, _ = make(tmp_path, "fallbacks")
    assert_same_output(source, "iq2_xxs", imatrix)


@pytest.mark.parametrize("file", FILES)
def test_the_iq1_iq2_and_iq3_xxs_mixes_have_llama_quantizes_types_and_ggmls_blocks(file, tmp_path):
    source, imatrix, shapes = make(tmp_path, file)
    weights = {one.name: gguf.quants.dequantize(one.data, one.tensor_type) for one in gguf.GGUFReader(source).tensors}
    for mix in SLOW_TO_START:
        quantize_file(source, tmp_path / "ours.gguf", mix, imatrix=imatrix)
        expected = read_tensors(source)
        for name, type in llama_quantize_types(source, mix, "--imatrix", imatrix).items():
            if type:
                expected[name] = type.upper(), ggml_blocks(type, weights[name], *importance_sums(shapes)[name])
        assert read_tensors(tmp_path / "ours.gguf") == expected, mix


def ggml_blocks(type, weight, sums, counts):
    number, (rows, cols) = int(gguf.GGMLQuantizationType[type.upper()]), weight.shape[-2:]
    blocks = np.zeros((len(sums), rows * libggml().ggml_row_size(number, cols)), np.uint8)
    for matrix, out, total, (count,) in zip(weight.reshape(-1, rows, cols), blocks, sums, counts, strict=True):
        matrix, importance = np.ascontiguousarray(matrix), total / count if count else np.ones(cols, np.float32)
        libggml().ggml_quantize_chunk(
            number, matrix.ctypes.data, out.ctypes.data, 0, rows, cols, importance.ctypes.data
        )
    return blocks.tobytes()


@pytest.mark.parametrize("mix", ["q4_k_m", "q5_k_s", "iq4_xs", "tq1_0", "f32", "bf16", COPY])
def test_odd_shapes_are_the_same_file(mix, tmp_path):
    shapes = {
        "token_embd.weight": (3, 256),
        "blk.0.attn_q.weight": (5, 33),
        "blk.0.attn_k.weight": (1, 256),
        "blk.0.ffn_up_exps.weight": (1, 3, 256),
        "blk.0.ffn_gate_exps.weight": (3, 1, 96),
        "blk.0.scale": (1,),
        "rope_freqs.weight": (7,),
        "blk.0.größe.weight": (2, 512),
    }
    source = write_gguf(tmp_path / "in.gguf", shapes, ModelFacts("llama", 1, 8, 8), dtype="f16")
    assert_same_output(source, mix, None)


@pytest.mark.parametrize(("mix", "steered"), [("q4_0", True), ("q4_k_m", True), ("q5_1", False), ("iq4_nl", False)])
def test_the_bytes_depend_on_neither_threads_nor_memory(mix, steered, tmp_path, cli):
    shapes = {
        "token_embd.weight": (300, 768),
        "blk.0.ffn_up_exps.weight": (3, 67, 1024),
        "blk.0.attn_q.weight": (901, 96),
    }
    source = write_gguf(tmp_path / "in.gguf", shapes, ModelFacts("llama", 1, 8, 2, experts=3), dtype="bf16")
    options = ["--imatrix", write_imatrix(tmp_path / "im.gguf", shapes)] if steered else []
    llama_quantize(*options, source, tmp_path / "theirs.gguf", mix)
    for memory, threads in (("1MB", 1), ("3M", 2), ("4G", 64)):
        assert (
            cli("gguf", "quantize", *options, "--mem", memory, source, tmp_path / "ours.gguf", mix, threads).code == 0
        )
        assert_same_file(tmp_path / "ours.gguf", tmp_path / "theirs.gguf")


@pytest.mark.parametrize("mix", ["q4_k_m", "iq4_xs", "iq3_s", "mxfp4_moe", "f16"])
def test_the_torch_references_give_the_same_file(mix, tmp_path):
    from qbench_quantizers.gguf.quantizing.torch_encoders import TorchEncoder

    model = ModelFacts("llama", 1, 8, 2, experts=2)
    shapes = {"token_embd.weight": (2, 256), "blk.0.ffn_up_exps.weight": (2, 2, 256), "blk.0.attn_q.weight": (2, 96)}
    source, imatrix = write_gguf(tmp_path / "in.gguf", shapes, model), write_imatrix(tmp_path / "im.gguf", shapes)
    plan = plan_file(open_model(source), Request(mix, imatrix=str(imatrix)))
    quantize.write_plan(plan, quantize.lay_out_files(plan, tmp_path / "ours.gguf"), TorchEncoder("cpu", 1), 1)
    llama_quantize("--imatrix", imatrix, source, tmp_path / "theirs.gguf", mix)
    assert_same_file(tmp_path / "ours.gguf", tmp_path / "theirs.gguf")


def test_without_the_compiled_core_the_command_says_so_and_gives_the_same_file(tmp_path, cli):
    source, _, _ = make(tmp_path, "tied")
    llama_quantize(source, tmp_path / "theirs.gguf", "q5_0")
    with core.use_isa(None):
        assert "torch references" in cli("gguf", "quantize", source, tmp_path / "ours.gguf", "q5_0").output
    assert_same_file(tmp_path / "ours.gguf", tmp_path / "theirs.gguf")
