import re
from pathlib import Path

import pytest

from qbench.store.cache import Cache
from qbench.suite.load import load_suite
from suite_files import language_model, save_checkpoint, stored_cells


@pytest.mark.slow
def test_the_starter_runs_and_so_do_its_commented_lines(project, cli):
    save_checkpoint(project / 'my "modèle"', language_model(initializer_range=0.02))
    done = cli("init", "sub dir/first.toml", "--model", 'my "modèle"')
    assert "qbench run 'sub dir/first.toml'" in done.output
    assert cli("run", "sub dir/first.toml").code == 0
    assert len(stored_cells("results/first")) == 4
    path = Path("sub dir/first.toml")
    path.write_text(re.sub(r"(?m)^# (?=\[|\w+ = )", "", path.read_text()))
    suite = load_suite(path, Cache())
    assert (len(suite.tasks), len(suite.document.gates), suite.cells[-1].scheme.method) == (2, 2, "gptq")


def test_by_default_it_writes_suite_toml_for_a_small_hub_model(project, cli):
    assert cli("init").code == 0
    assert "SmolLM2-135M::mixed" in cli("run", "suite.toml", "--collect-only").output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [([], "exists, and is left as it is"), (["gpt2"], "--model"), (["b.toml", "--model", "./tiney"], "no such folder")],
)
def test_nothing_is_replaced_and_a_mistake_is_named(project, cli, arguments, words):
    Path("suite.toml").write_text("mine")
    done = cli("init", *arguments)
    assert (done.code, words in done.output) == (4, True)
    assert {path.name for path in project.iterdir()} == {"suite.toml", "tiny"}
    assert Path("suite.toml").read_text() == "mine"
