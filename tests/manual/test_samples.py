"""Every code sample in the manual runs, with a tiny model in place of each download."""

import itertools
import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
from typer.main import get_command

from gguf_models import WIDE
from onnx_graphs import cnn, normal
from qbench.cli.app import app
from qbench.data.python_docs import evaluation_text
from qbench.store.cache import Cache
from qbench.store.results import load_results
from qbench.suite.load import load_suite
from qbench.workers.client import ForkServer
from qbench_quantizers.gguf.conversion.convert import convert
from suite_files import FIDELITY, language_model, save_checkpoint, write_suite

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
HUB_IDS = re.compile(r"openai-community/gpt2|HuggingFaceTB/SmolLM2-135M(-Instruct)?")
HERE_DOCUMENT = re.compile(r"cat (>>?) (\S+) <<'SUITE'\n(.*?)^SUITE$", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(rf"{HERE_DOCUMENT.pattern}|[^\n]+", HERE_DOCUMENT.flags)
EXIT_CODE = re.compile(r"# exits with (\d)")
NEEDS_MORE = re.compile(r"--executor ray|--device cuda")  # tests/scale and tests/gpu run these
# `text` is for what a command prints, and for a synopsis.
LANGUAGES = "python", "sh", "toml", "json", "text"


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def each_page_with(language):
    found = {page.name: [text for kind, text in blocks(page) if kind == language] for page in PAGES}
    return pytest.mark.parametrize("samples", [pytest.param(some, id=name) for name, some in found.items() if some])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_sample_escapes_these_tests(page):
    assert [text for kind, text in blocks(page) if kind not in LANGUAGES] == []


@each_page_with("python")
def test_python(project, monkeypatch, samples):
    """A page's samples are one program. Those that define tests are also run by pytest, in tests/plugin."""
    write_suite(project)
    monkeypatch.setitem(sys.modules, "sample", module := ModuleType("sample"))
    source = project / "sample.py"  # Functional matmuls are found in a module's source file.
    source.write_text(HUB_IDS.sub("./tiny", "\n".join(samples)), encoding="utf-8")
    module.__file__ = str(source)
    exec(compile(source.read_text(encoding="utf-8"), source, "exec"), vars(module))


@each_page_with("toml")
def test_toml(project, samples):
    """A part of a suite is completed and loaded. Files that it names exist, and a lone scheme is listed."""
    for index, sample in enumerate(samples):
        table = tomllib.loads(sample)
        if table.keys() & {"project", "tool"}:
            continue  # pyproject.toml, which the tests of plug-ins install
        stand_ins(project, sample)
        missing = {"models": ["openai-community/gpt2"], "schemes": [*table.get("scheme", ["int8"])]}
        lines = [f"{key} = {value!r}" for key, value in missing.items() if key not in table]
        sections = ["[fidelity]", "[speed]"] if table.keys() == {"gates"} else []
        if table.keys() == {"gates"} and "runtime_kl" in sample:
            lines[1:] = ['schemes = ["q8-llama"]', 'scheme.q8-llama = { mix = "q8_0", runtime = "llama.cpp" }']
        Path(f"{index}.toml").write_text("\n".join([*lines, sample, *sections]), encoding="utf-8")
        assert len(load_suite(f"{index}.toml", Cache()).cells) > 1


def stand_ins(project, sample):
    for name in re.findall(r'"(\./[\w./-]+|[\w-]+\.gguf)"', sample):
        if name.endswith(".gguf"):
            convert(project / "tiny", project / name, "f32")
        else:
            shutil.copytree(project / "tiny", name, dirs_exist_ok=True)


@each_page_with("json")
def test_json(tmp_path, samples):
    for sample in samples:
        if "cells" in json.loads(sample):
            (tmp_path / "results.json").write_text(sample, encoding="utf-8")
            assert load_results(tmp_path).cells


@each_page_with("sh")
@pytest.mark.slow
def test_shell(project, cli, request, monkeypatch, samples):
    """qbench's commands run. Those that would install, or start this test suite or the benchmarks, are rehearsed."""
    save_checkpoint(project / "tiny", language_model(**WIDE, max_position_embeddings=512))
    Path("calibration.txt").write_text(evaluation_text()[:8000], encoding="utf-8")
    gates = '[[gates]]\nmetric = "kl"\nmax = 10\n'
    mixed = '[scheme.mixed]\nweights = "int4"\nrules = [{ match = "*.down_proj", weights = "int8" }]\n'
    write_suite(project, FIDELITY, gates, mixed, schemes=["int8", "fp8", "mixed"])
    for name in ("llm", "gpu"):
        write_suite(project, FIDELITY, gates, schemes=["int8", "fp8"], name=name)
    script = HUB_IDS.sub("./tiny", "".join(samples)).replace("\\\n", " ")
    if "pip install ./examples/nf4" in script:
        request.getfixturevalue("site")
        monkeypatch.setattr("qbench.workers.client.ForkServer", ForkServer)  # The shared one was started without it.
    if "qbench onnx" in script:
        cnn("model.onnx")
        np.save("samples.npy", normal(8, 3, 16, 16))
    if "other-machine" in script:
        assert cli("run", "llm.toml").code == 0
        shutil.copytree("results/llm", "other-machine")
    for command in COMMAND.finditer(script):
        line, redirection, name, text = command.group(0, 1, 2, 3)
        if redirection:
            with Path(name).open("a" if redirection == ">>" else "w", encoding="utf-8") as file:
                file.write(re.sub(r', revision = "\w+"', "", text))
            continue
        words = shlex.split(line, comments=True)
        settings = list(itertools.takewhile(re.compile(r"[A-Z_]+=").match, words))
        program, *arguments = words[len(settings) :] or [None]
        if program == "qbench" and not NEEDS_MORE.search(line):
            done = cli(*(f"{word}.toml" if word in ("llm", "gpu") else word for word in arguments))
            expected = int(stated[1]) if (stated := EXIT_CODE.search(line)) else 0
            assert done.code == expected, f"{line}\n{done.output}"
        elif program == "sed":
            subprocess.run(words, check=True)
        elif program:
            rehearse(program, arguments)


def rehearse(program, arguments):
    if program == "make":
        subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, capture_output=True, check=True)
    elif program == "pip":
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
        assert all(extra in extras for word in arguments for extra in re.findall(r"\[([\w-]+)\]", word))
    elif program == "pytest":
        assert (ROOT / arguments[0].partition("::")[0]).exists()
    else:
        assert program == "qbench"
        with pytest.raises(SystemExit) as stop:  # Unknown options are refused before --help is answered.
            get_command(app).main([*arguments, "--help"], standalone_mode=True)
        assert stop.value.code == 0
