"""results.json: its published schema, and a file written by format version 1, which must open for ever."""

import json
import shutil
from pathlib import Path

import jsonschema
import pytest

import qbench
from qbench.store.json_schema import json_schema
from qbench.store.results import load_results, save_results
from suite_files import CLOZE, FIDELITY, SPEED, write_suite

SAMPLE = Path(__file__).with_name("results-v1.json")
SCHEMA = json.loads((Path(__file__).parents[2] / "docs/results.schema.json").read_text())


def held_in(part, whole):
    if isinstance(part, dict):
        return all(key in whole and held_in(value, whole[key]) for key, value in part.items())
    if isinstance(part, list):
        return len(part) == len(whole) and all(map(held_in, part, whole))
    return part == whole


def test_the_published_schema_is_current():
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    assert json_schema() == SCHEMA


@pytest.mark.slow
def test_a_fresh_run_and_the_sample_meet_the_schema(project):
    qbench.run(write_suite(project, FIDELITY, CLOZE, SPEED, '[[gates]]\nmetric = "kl"\nmax = 0'))
    for file in (project / "results/suite/results.json", SAMPLE):
        document = json.loads(file.read_text())
        jsonschema.validate(document, SCHEMA)
    document["cells"][0]["status"] = "fine"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document, SCHEMA)


def test_the_version_1_sample_opens_whole(tmp_path):
    save_results(load_results(SAMPLE), tmp_path)
    assert held_in(json.loads(SAMPLE.read_text()), json.loads((tmp_path / "results.json").read_text()))


def test_every_command_reads_the_version_1_sample(tmp_path, cli):
    copy = shutil.copy(SAMPLE, tmp_path / "results.json")
    judged = cli("gate", copy, "--baseline", SAMPLE)
    assert (judged.code, judged.output.splitlines()[-1]) == (1, "2 passed, 1 failed")
    assert cli("report", copy).code == 0
    assert cli("leaderboard", copy, "--out", tmp_path / "site").code == 0


@pytest.mark.parametrize("command", ["report", "gate"])
def test_a_newer_version_is_refused(tmp_path, cli, command):
    (tmp_path / "results.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | {"format_version": 2}))
    refused = cli(command, tmp_path)
    assert (refused.code, "format_version 2 is newer" in refused.output) == (4, True)
