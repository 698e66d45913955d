"""Without --trust-remote-code, nothing that a user downloads can run code."""

import json
import os
from pathlib import Path

import pytest
import torch

from suite_files import language_model, write_suite

RESULTS = json.loads((Path(__file__).parents[1] / "store/results-v1.json").read_text())
COMMANDS = [
    ("plan", "tiny", "int8"),
    ("explain", "tiny", "int8", "--tasks", "none"),
    ("search", "tiny", "--bits", 6, "--tokens", 256, "--no-compare"),
    ("export", "tiny", "q8_0", "--to", "gguf", "-o", "out.gguf"),
    ("gguf", "convert", "tiny", "-o", "out.gguf"),
    ("gguf", "imatrix", "tiny", "--text", "builtin:python-docs", "--chunks", 1),
    ("run", "suite.toml"),
]
each_command = pytest.mark.parametrize("command", COMMANDS, ids=lambda words: " ".join(words[:2]))


@pytest.fixture
def marker(project):
    """The folder that the planted code makes. Nothing may."""
    write_suite(project)
    yield project / "ran"
    assert not (project / "ran").exists()


@each_command
def test_a_checkpoints_own_classes(project, cli, marker, command):
    (project / "tiny/own.py").write_text(f"import os\nos.mkdir({str(marker)!r})\n")
    config = project / "tiny/config.json"
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | own))
    done = cli(*command)
    assert done.code == 4
    assert "--trust-remote-code" in done.output or command[0] == "gguf"


@each_command
def test_pickled_weights(project, cli, marker, command):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    (project / "tiny/model.safetensors").unlink()
    torch.save(language_model().state_dict() | {"extra": Planted()}, project / "tiny/pytorch_model.bin")
    done = cli(*command)
    assert done.code == {"plan": 0, "run": 1}.get(command[0], 4), done.output


@pytest.mark.parametrize("command", [("report",), ("gate", "--baseline", "."), ("leaderboard", "--out", "site")])
def test_results_that_name_code(project, cli, marker, monkeypatch, command):
    (project / "planted.py").write_text(f"import os\nos.mkdir({str(marker)!r})\n")
    monkeypatch.syspath_prepend(project)
    results = json.loads(json.dumps(RESULTS))
    results["suite"] = "{{ cycler.__init__.__globals__.os.mkdir(%r) }}" % str(marker)  # noqa: UP031
    suite = results["resolved_suite"]
    suite["models"].append({"path": "planted:model", "name": "planted", "workload": "embeddings"})
    suite["scheme"] = {"mine": {"torchao": "planted:config"}}
    suite["tasks"] = {"names": ["builtin_cloze"], "include_path": str(project)}
    (project / "results.json").write_text(json.dumps(results))
    assert cli(*command, "results.json").code in (0, 1)
