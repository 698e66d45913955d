"""Results, tensor-type files and sizes. Suites and texts are in suite/test_loading.py."""

import json
import unicodedata
from pathlib import Path

import pytest

from qbench.cli.gguf.quantize import parse_arguments
from qbench_quantizers.gguf.quantizing.request import parse_size
from suite_files import start_cli

RESULTS = (Path(__file__).parents[1] / "store/results-v1.json").read_text(encoding="utf-8")
each_way = pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: b"\xfe\xff" + text.encode("utf-16-be"),
        lambda text: unicodedata.normalize("NFD", text).encode(),
    ],
    ids=["bom", "crlf", "utf-16", "utf-16-be", "decomposed"],
)


@each_way
def test_results_give_the_same_reports(tmp_path, cli, save):
    text = json.dumps(json.loads(RESULTS) | {"suite": "café"}, indent=1, ensure_ascii=False)
    reports = []
    for name, content in (("clean", text.encode()), ("mes résultats (1)", save(text))):
        (folder := tmp_path / name).mkdir()
        (folder / "results.json").write_bytes(content)
        assert cli("report", folder).code == 0
        reports.append({file.name: file.read_bytes() for file in folder.iterdir() if file.suffix != ".json"})
    assert reports[0] == reports[1]
    assert len(reports[0]) >= 3


@each_way
def test_a_tensor_type_file_gives_the_same_patterns(tmp_path, save):
    (path := tmp_path / "mes types é.txt").write_bytes(save("ATTN_V=Q8_0\n\nffn_down=q6_k  \n"))
    patterns = parse_arguments(["--tensor-type-file", str(path), "in.gguf", "q4_0"]).request.overrides.patterns
    assert [(pattern.pattern, type) for pattern, type in patterns] == [("attn_v", "q8_0"), ("ffn_down", "q6_k")]


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("4G", 4 << 30), ("4GB", 4 * 10**9), ("512 MiB", 512 << 20), (" 1.5gib ", 3 << 29), ("83886080", 80 << 20)],
)
def test_sizes(text, nbytes):
    assert parse_size(text) == nbytes


def test_a_path_that_the_locale_cannot_spell_is_named(tmp_path):
    (suite := tmp_path / "suite.toml").write_text('models = ["./modèle"]\nschemes = ["int8"]', encoding="utf-8")
    with start_cli("run", suite, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0") as process:
        output = process.communicate()[0]
    assert (process.returncode, "Use a UTF-8 locale" in output) == (4, True), output
