"""Which of a folder's or a repository's GGUF files is the reference."""

import shutil
from pathlib import Path

import pytest

import qbench
from gguf_models import llama_quantized, run_llama
from gguf_references import chat_file
from mock_hub import serving
from qbench.artifacts.gguf_models import gguf_ref
from qbench.artifacts.models import has_chat_template
from suite_files import FIDELITY, write_suite


@pytest.fixture
def hub(project, tmp_path, monkeypatch):
    with serving(monkeypatch, tmp_path / "hub") as served:
        yield served


def push(hub, repository, sizes):
    (folder := Path("upload")).mkdir()
    for name, size in sizes.items():
        (folder / name).write_bytes(name.encode().ljust(size))
    hub.push(repository, folder)


@pytest.mark.parametrize(
    ("sizes", "chosen"),
    [
        ({"m-F32.gguf": 3200, "m.fp16.gguf": 1600, "m-BF16.gguf": 1600, "mmproj-BF16.gguf": 1600}, "m-BF16.gguf"),
        ({"m-F32.gguf": 3200, "m.fp16.gguf": 1600, "m-Q8_0.gguf": 850, "config.json": 1}, "m.fp16.gguf"),
        ({"m-f32.gguf": 3200, "m-Q8_0.gguf": 850, "m-bf16-q4_k_m.gguf": 480}, "m-f32.gguf"),
        ({"draft-BF16.gguf": 200, "m-UD-Q8_K_XL.gguf": 1000, "m-Q8_0.gguf": 850}, "m-Q8_0.gguf"),
    ],
)
def test_a_repositorys_best_file_is_chosen_with_no_download(hub, project, sizes, chosen):
    push(hub, "org/m-GGUF", sizes)
    assert (gguf_ref("org/m-GGUF", project).file, hub.downloaded) == (chosen, [])


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("org/m:*Q4*", "holds no BF16, F16, F32 or Q8_0 file"),
        ("org/m:Q4_0", "holds Q4_0 weights"),
        ("org/m:*.gguf", 'Name one, such as "org/m:a-F16.gguf"'),
        ("org/m", 'Write "org/m:*.gguf"'),
    ],
)
def test_a_repository_with_no_one_reference_is_refused(hub, project, cli, path, words):
    push(hub, "org/m", dict.fromkeys(["a-F16.gguf", "b-F16.gguf", "a-Q4_0.gguf", "a-IQ4_XS.gguf"], 100))
    refused = cli("run", write_suite(project, models=[path], schemes=["q4_0"]))
    assert (refused.code, words in " ".join(refused.output.split()), hub.downloaded) == (4, True, []), refused.output


def test_only_the_references_shards_are_downloaded_and_a_folders_copy_shares_its_figures(hub, project, measured):
    source = chat_file(project, "bf16")
    (shards := project / "pub/BF16").mkdir(parents=True)
    run_llama("llama-gguf-split", "--split-max-tensors", 12, source, shards / "m-BF16")
    llama_quantized(source, "Q8_0").rename("pub/m-Q8_0.gguf")
    commit = hub.push("org/m-GGUF", project / "pub")
    remote = qbench.run(write_suite(project, FIDELITY, models=["org/m-GGUF"], schemes=["q4_0"])).cells[1]
    assert (remote.id, remote.status, remote.reference_type) == ("m-BF16::q4_0", "passed", "BF16"), remote.reason
    assert sorted(hub.downloaded) == [f"BF16/{one.name}" for one in sorted(shards.iterdir())]
    assert remote.protocol["model"]["revision"] == commit
    assert has_chat_template(gguf_ref("org/m-GGUF", project))
    measured.clear()
    local = qbench.run(write_suite(project, FIDELITY, models=["./pub"], schemes=["q4_0"])).cells[1]
    assert (local.metrics, measured) == (remote.metrics, [])

    shutil.copytree("ref", "pub", dirs_exist_ok=True)
    hub.push("org/m-GGUF", project / "pub")
    assert gguf_ref("pub", project) is gguf_ref("org/m-GGUF", project) is None  # a checkpoint comes first
