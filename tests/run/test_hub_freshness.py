"""What comes from the hub besides the model's own files, and what a verdict says when the hub is silent."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from mock_hub import serving
from qbench.artifacts.models import locate, model_ref
from qbench.data.hub import Hub
from qbench.execute.engine import Options, Run
from qbench.execute.inputs import Inputs
from qbench.store.cache import Cache
from suite_files import stored_cells, write_suite

RUNTIME = {"device": "cpu", "device_name": None, "cpu": "any", "cores": 1, "threads": 1}


@pytest.fixture
def hub(project, monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "hub") as hub:
        yield hub


def test_every_form_of_a_verdict_says_that_it_is_of_an_earlier_download(project, hub, cli):
    commit = hub.push("org/model", project / "tiny")
    locate(model_ref("org/model", project), Cache(), Hub()).fetch()
    suite = write_suite(project, '[[gates]]\nmetric = "weight_mse"\nmax = 1', models=["org/model"])
    for hub.status, is_silent in ((503, True), (None, False)):
        run, gate = cli("run", suite, "--junit-xml", "junit.xml"), cli("gate", "results/suite")
        assert (run.code, gate.code) == (0, 0)
        last_lines = [done.output.partition("PASSED")[2] for done in (run, gate)]
        for text in (*last_lines, Path("junit.xml").read_text(), Path("results/suite/report.md").read_text()):
            assert (f"out of date: org/model at commit {commit[:7]}" in text) == is_silent, text
        assert bool(stored_cells()["model::int8"]["unconfirmed"]) == is_silent


@pytest.mark.parametrize("file", ["config.json", "tokenizer_config.json"])
@pytest.mark.parametrize("model", ["./tiny", "org/model"])
def test_code_from_another_repository_is_in_the_key(project, hub, file, model):
    from huggingface_hub import hf_hub_download

    config = project / "tiny" / file
    config.write_text(json.dumps(json.loads(config.read_text()) | {"auto_map": {"Auto": ["org/code--mine.Own", None]}}))
    hub.push("org/model", project / "tiny")
    (code := project / "code").mkdir()

    def push(text):
        (code / "mine.py").write_text(text)
        return hub.push("org/code", code)

    def state(trusted=True):
        with Run(write_suite(project, models=[model]), Options(trust_remote_code=trusted)) as run:
            inputs = Inputs(run.suite, Cache(), None, "code", RUNTIME, None)
            return inputs.keys(run.selected[0]), inputs.unconfirmed(run.selected[0])

    first = push("LIMIT = 1")
    hf_hub_download("org/code", "mine.py")
    (keys, warnings), untrusted = state(), state(trusted=False)
    assert (state(), warnings, keys != untrusted[0]) == ((keys, []), [], True)
    push("LIMIT = 2")
    assert (state()[0] != keys, state(trusted=False)) == (True, untrusted)
    hub.status = 503
    assert (state()[0], state()[1][-1]) == (keys, f"org/code at commit {first[:7]}")


@pytest.mark.parametrize(("stamp", "named"), [("unreachable []", ["org/data"]), ("a commit", [])])
def test_a_data_set_from_the_librarys_cache_is_named_too(project, hub, stamp, named):
    prepared = {"content": "Some text.", "unavailable": None, "volatile": False, "stamps": {"dataset:org/data": stamp}}
    worker = SimpleNamespace(call=lambda *_: prepared)
    with Run(write_suite(project, '[fidelity]\ntext = { dataset = "org/data" }'), Options()) as run:
        inputs = Inputs(run.suite, Cache(), lambda: worker, "code", RUNTIME, None)
        assert (inputs.text, inputs.unconfirmed(run.selected[0])) == ("Some text.", named)
