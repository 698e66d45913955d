"""An export of a model that does not fit in memory has the bytes of the whole model's."""

from dataclasses import replace
from pathlib import Path

import pytest

from gguf_models import uneven_model
from qbench.export import Output
from qbench.export.run import export_checkpoint
from qbench.standalone.models import find_model, find_quantizing
from qbench.standalone.request import make_request, with_options
from qbench_kernels.errors import QbenchError
from split_models import ENOUGH, NOTHING_FITS
from suite_files import save_checkpoint
from worker_requests import before_request

SPLIT_AND_NEVER_WHOLE = (
    f"{NOTHING_FITS}\nfrom qbench.backends.torch.loading import checkpoints\ndel checkpoints.load_model"
)


def export(scheme, target, out, memory=None):
    request = make_request(find_model("tiny"), find_quantizing(scheme, "gptq", False)[0], None, "cpu", None, False)
    request = replace(request, calibration=with_options(request.calibration, None, tokens=128, context=32))
    export_checkpoint(request, Output(out, Path(out), target, True, False, False, memory), lambda _: None)
    return [file.read_bytes() for file in sorted(Path(out).iterdir())] if Path(out).is_dir() else Path(out).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "scheme", "target"), [("gpt2", "q4_0", "gguf"), ("llama", "int4:group=32", "compressed-tensors")]
)
def test_block_by_block_gives_the_same_bytes(project, monkeypatch, architecture, scheme, target):
    save_checkpoint("tiny", uneven_model(architecture, tie_word_embeddings=True).bfloat16())
    whole = export(scheme, target, "whole")

    def cramp(request):
        if request.name == "Exporter":
            request.ask("builtins:exec", SPLIT_AND_NEVER_WHOLE, {})

    before_request(monkeypatch, cramp)
    assert export(scheme, target, "split", ENOUGH) == whole


def test_too_little_memory_for_one_block_is_refused(project):
    with pytest.raises(QbenchError, match="Raise --memory by at least"):
        export("q4_0", "gguf", "out.gguf", 10**6)
    assert not Path("out.gguf").exists()
