import json
import pickle
import subprocess
import sys

import pytest

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.planning.scheme import parse_scheme, scheme_names


@pytest.mark.parametrize(
    ("spec", "meaning"),
    [
        ("int8", {"weights": "int8", "head": "keep"}),
        (" INT4:Group=64", {"weights": "int4:group=64", "head": "keep"}),
        ("int4:group=32", {"weights": "int4", "head": "keep"}),
        ("Q4_K_M", {"mix": "q4_k_m"}),
        ("q4_k", {"mix": "q4_k_m"}),
        ("q8_0", {"mix": "q8_0"}),
        ({"weights": "Q4_K"}, {"weights": "q4_k", "head": "keep"}),
        ({"mix": "q5_k", "head": "KEEP"}, {"mix": "q5_k_m", "head": "keep"}),
        ({"mix": "q4_k", "method": "RTN", "runtime": "torch"}, {"mix": "q4_k_m"}),
        ({"mix": "q2_k_s", "method": "IMatrix"}, {"mix": "q2_k_s", "method": "imatrix"}),
        ({"file": "A.gguf", "runtime": "Llama.cpp"}, {"file": "A.gguf", "runtime": "llama.cpp"}),
        ({"head": "int8", "rules": []}, {"weights": "keep", "head": "int8"}),
        (
            {"rules": [{"match": "*.Mlp", "weights": "FP8"}]},
            {"weights": "keep", "head": "keep", "rules": [{"match": ["*.Mlp"], "weights": "fp8"}]},
        ),
    ],
)
def test_spellings_have_one_canonical_meaning(spec, meaning):
    scheme = parse_scheme(spec, "mine")
    assert json.loads(json.dumps(scheme.to_dict())) == meaning
    assert parse_scheme(meaning, "mine") == scheme == pickle.loads(pickle.dumps(scheme))


def test_every_listed_name_parses_and_keeps_its_name():
    names = scheme_names()
    assert {"int8", "mx4", "q2_k", "q3_k_l", "q4_k", "q5_1"} <= set(names)
    assert len(set(names)) == len(names)
    assert [parse_scheme(name.upper()).name for name in names] == names


def test_a_file_is_relative_to_the_folder_that_was_current_when_it_was_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    here, there = parse_scheme({"file": "a.gguf"}), parse_scheme({"file": "a.gguf"}, folder=tmp_path / "suites")
    monkeypatch.undo()
    assert (here.path, there.path) == (tmp_path / "a.gguf", tmp_path / "suites" / "a.gguf")


def rule(**keys):
    return {"weights": "int8", "rules": [{"match": "*", "weights": "keep"}, keys]}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("q4km", r'^unknown scheme "q4km". Did you mean "q4_k_m"\?'),
        ("", "^unknown scheme"),
        ("q4_k_m:group=2", "Its options are: effort"),
        ("q2_k_s", "needs an importance matrix"),
        (8, "not the int 8"),
        ({}, "^weights: the scheme packs nothing"),
        ({"weights": "keep", "rules": [{"match": "*", "weights": "keep"}]}, "^weights: the scheme packs nothing"),
        ({"wieghts": "int8"}, r'^wieghts: unknown key. Did you mean "weights"\?'),
        ({"weights": "int8", "activations": "q4_k"}, "^activations: unknown activation format"),
        ({"weights": "int8", "method": "imatrix"}, '^method: "imatrix" has nothing to steer, as int8'),
        ({"mix": "q2_k_s"}, 'needs an importance matrix.* method = "imatrix"'),
        ({"mix": "q4_0", "runtime": 1}, "^runtime: expected"),
        ({"file": "x.gguf", "head": "int8"}, "^head: a file's weights are already quantized"),
        ({"file": "x.gguf", "method": "imatrix"}, "^method: a file's weights are already quantized"),
        ({"file": ""}, "^file: expected the path"),
        ("x.gguf", 'is a file. .* file = "x.gguf"'),
        ({"weights": "int8", "mix": "q4_k_m"}, "^weights: a mix already chooses"),
        ({"weights": "q4_k_m"}, '^weights: "q4_k_m" is a mix, not a format'),
        ({"weights": "int4:grup=64"}, '^weights: .*Did you mean "group"'),
        ({"mix": "int8"}, '^mix: "int8" is a format, not a mix'),
        ({"mix": "q4_km"}, '^mix: unknown mix "q4_km". Did you mean "q4_k_m"'),
        ({"mix": None}, "^mix: expected"),
        ({"weights": "int8", "head": True}, "^head: expected a format"),
        ({"weights": "int8", "head": "kep"}, '^head: .*Did you mean "keep"'),
        ({"rules": {"match": "*", "weights": "int8"}}, "^rules: expected a list"),
        ({"rules": ["*.mlp"]}, r"^rules\[0\]: expected a table"),
        (rule(match="*"), r"^rules\[1\].weights: this key is missing"),
        (rule(matches="*", weights="int8"), r'^rules\[1\].matches: unknown key. Did you mean "match"'),
        (rule(match="*", weights="in8"), r'^rules\[1\].weights: unknown format "in8". Did you mean "int8"'),
        (rule(match="re:(", weights="int8"), r"^rules\[1\].match: .* not a valid regular expression"),
        (rule(match=["*", 3], weights="int8"), r"^rules\[1\].match\[1\]: expected a pattern"),
        (rule(match=[], weights="int8"), r"^rules\[1\].match: expected a pattern"),
        (rule(match="!class:", weights="int8"), "is empty"),
        (rule(match="!!a", weights="int8"), "negated twice"),
        (rule(match="*.{q,k", weights="int8"), "braces"),
        (rule(match="*.q}{", weights="int8"), "braces"),
    ],
)
def test_a_mistake_names_its_key_and_cause(spec, message):
    with pytest.raises(QbenchError, match=message):
        parse_scheme(spec)


def test_schemes_mixes_and_plans_need_no_torch():
    code = (
        "import sys, qbench_quantizers.planning.planner, qbench_quantizers.planning.scheme as s;"
        "s.parse_scheme('int8');"
        "sys.exit(bool({'torch', 'pandas'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
