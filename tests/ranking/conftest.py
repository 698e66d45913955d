"""A folder of published files for the tiny checkpoint."""

import shutil

import pytest

from gguf_models import run_llama
from mock_hub import serving
from qbench_quantizers.gguf.conversion.convert import convert
from qbench_quantizers.gguf.quantizing.quantize import quantize_file


@pytest.fixture(scope="session")
def _published(tmp_path_factory, _tiny_checkpoint):
    folder = tmp_path_factory.mktemp("published")
    convert(_tiny_checkpoint, source := folder / "m-F32.gguf", "f32")
    for mix in ("Q4_0", "Q5_0", "Q8_0"):
        quantize_file(source, folder / f"m-{mix}.gguf", mix.lower())
    run_llama("llama-gguf-split", "--split-max-tensors", 12, folder / "m-Q5_0.gguf", folder / "m-Q5_0")
    (folder / "m-Q5_0.gguf").unlink()
    return folder


@pytest.fixture
def published(project, _published):
    """./pub holds F32, Q4_0, Q8_0, and Q5_0 in two shards."""
    return shutil.copytree(_published, project / "pub")


@pytest.fixture
def served(published, monkeypatch):
    """A hub that has those files as org/m."""
    with serving(monkeypatch, published.parents[1] / "hub") as hub:
        hub.push("org/m", published)
        yield hub
