"""Cache keys change with the code that measures, with any plug-in's code, and with what that imports."""

import importlib
from pathlib import Path

import pytest

import qbench
from qbench.artifacts.code import code_digest
from qbench.execute.identity import backend_build, code_fingerprint
from qbench.store.cache import Cache, hash_file
from runtime_suites import install_runtime
from suite_files import FIDELITY, write_fake_suite, write_suite
from worker_requests import before_request

FILES = {
    "mine/__init__.py": "from . import inner\nimport json, numpy\n",
    "mine/inner.py": "def later():\n    from helper import LIMIT\n",
    "mine/table.bin": "1",
    "helper.py": "import deeper.part\nLIMIT = 1\n",
    "deeper/part.py": "import helper\nraise SystemExit('nothing may be imported')\n",
    "unrelated.py": "",
}


@pytest.fixture
def code(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "site" / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "site")
    return tmp_path / "site"


@pytest.mark.parametrize("group", ["formats", "methods", "kernels", "workloads", "estimators"])
def test_every_group_counts(code, tmp_path, group):
    cache = Cache(tmp_path / "cache")
    seen = [code_fingerprint(cache)]
    (info := code / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
    for name in ("one", "two"):
        (info / "entry_points.txt").write_text(f"[qbench.{group}]\n{name} = mine.inner:later\n")
        importlib.invalidate_caches()
        seen.append(code_fingerprint(cache))
    (code / "helper.py").write_text("LIMIT = 2\n")
    assert len({*seen, code_fingerprint(cache)}) == 4


@pytest.mark.parametrize(
    ("file", "counts"),
    [
        *((file, False) for file in ("explain/*.py", "execute/cluster/*.py", "report/files.py")),
        *((file, True) for file in ("measurements/divergence.py", "measurements/harness/lm.py", "execute/runner.py")),
    ],
)
def test_only_an_edit_to_code_that_measures_discards_results(project, monkeypatch, measured, file, counts):
    before = qbench.run(suite := write_fake_suite(project, FIDELITY)).cells
    edited, everything = set(Path(qbench.__file__).parent.glob(file)), list(measured)
    assert edited
    monkeypatch.setattr("qbench.store.cache.hash_file", lambda path: hash_file(path) + "edited" * (path in edited))
    measured.clear()
    after = qbench.run(suite).cells
    assert [old.key != new.key for old, new in zip(before, after, strict=True)] == [counts, counts]
    assert measured == (everything if counts else [])


def test_a_digest_follows_imports_and_nothing_else(code, tmp_path):
    cache, changed = Cache(tmp_path / "cache"), []
    for name, text in FILES.items():
        before = code_digest("mine.inner", cache, with_data=True)
        (code / name).write_text(text + "\n# edited\n")
        changed += [name] * (code_digest("mine.inner", cache, with_data=True) != before)
    assert changed == [name for name in FILES if name != "unrelated.py"]


def test_a_runtime_counts_for_its_own_cells_only(tmp_path, monkeypatch):
    cache = Cache(tmp_path / "cache")
    before = code_fingerprint(cache)
    install_runtime(tmp_path / "site", monkeypatch)
    build, source = backend_build("uniform", cache), tmp_path / "site/uniform_runtime.py"
    source.write_text(source.read_text() + "# edited\n")
    assert (code_fingerprint(cache) == before, backend_build("uniform", cache) == build) == (True, False)


@pytest.mark.parametrize("function", ["utils.score", "scoring.score"])
def test_a_task_is_scored_again_when_code_outside_its_folder_changes(project, monkeypatch, function):
    for name, text in {
        "tasks/rows.jsonl": '{"text": "one two"}\n',
        "tasks/utils.py": "from scoring import score\n",
        "tasks/mine.yaml": "task: mine\ndataset_path: json\ndataset_kwargs: {data_files: {test: tasks/rows.jsonl}}\n"
        "test_split: test\noutput_type: loglikelihood\ndoc_to_text: text\ndoc_to_target: text\n"
        f"process_results: !function {function}\n"
        "metric_list: [{metric: mark, aggregation: mean, higher_is_better: true}]\n",
    }.items():
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(text)
    (code := project / "code").mkdir()
    monkeypatch.syspath_prepend(code)
    suite = write_suite(project, '[tasks]\nnames = ["mine"]\ninclude_path = "tasks"', schemes=["baseline"])
    before_request(
        monkeypatch, lambda request: request.ask("builtins:exec", f"import sys; sys.path += [{str(code)!r}]")
    )
    for mark in (0.5, 0.25):
        (code / "scoring.py").write_text(f"def score(doc, results): return {{'mark': {mark}}}\n")
        assert qbench.run(suite).cells[0].value("mine.mark") == mark
