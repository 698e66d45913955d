"""Whatever a parser is given, it answers or names the fault. GGUF files and imatrices are in gguf/test_header.py."""

import contextlib
import copy
import json
import shlex
import tomllib
from pathlib import Path

import onnx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import qbench
from onnx_graphs import cnn
from qbench.cli.gguf.quantize import parse_arguments
from qbench.search.space import parse_settings
from qbench.store.cache import Cache
from qbench.store.results import load_results
from qbench.suite.keyword import compile_keyword
from qbench.suite.load import load_suite
from qbench.suite.writing import toml_key, toml_value
from qbench_quantizers.gguf.quantizing.request import parse_metadata, parse_pattern, parse_size
from qbench_quantizers.planning.matching import parse_match
from qbench_quantizers.planning.scheme import parse_scheme
from saved_models import net

RESULTS = json.loads((Path(__file__).parents[1] / "store/results-v1.json").read_text())
SUITE = tomllib.loads("""
models = ["a/b", { path = "c/d", name = "e", dtype = "float16", device_map = "auto" },
          { name = "r", weights = "random", config = { model_type = "llama" } },
          { path = "f/g", workload = "text-classification", data = { dataset = "h/i", limit = 3 } }]
schemes = ["int8", "q4_k_m", "mixed"]
fidelity = { text = { dataset = "j/k", split = "test" }, tokens = 64, context = 8, protocol = "llama-perplexity" }
calibration = { text = "builtin:python-docs", tokens = 64 }
speed = { batch = [1, 2], prompt = 4, max_seconds = 3.0 }
gates = [{ metric = "kl", schemes = "int*", models = ["b"], max = 1.0, max_regression = "5%" }]
[scheme.mixed]
weights = "int4:group=64"
method = "awq+gptq:damp=0.1"
activations = "int8:static"
ranges = "percentile"
models = "b"
rules = [{ match = ["*.{a,b}", "!re:c"], weights = "keep", output = "fp8" }]
""")
WORDS = shlex.split(r"""
int4 int8 q4_k q4_k_m mx4 fp8 mxfp6 gptq awq hadamard finetune imatrix percentile mse keep group scale seed effort high
static axis damp block steps true tensor re: class: and or not kl MiB G int: float: str: builtin: 0 1 -1 32 1e999 nan
99999999999999999999 x ² ٣ İ : = , + . * ! { } [ ] ( ) \\ / ~ % @ :: \" \'
""")

texts = st.lists(st.sampled_from([*WORDS, " ", "\n", "\0"]), max_size=7).map("".join)
numbers = st.sampled_from([0, 1, -1, 2, 2**31, 2**63, 10**400, 0.5, -1e308, 1e308, 1e-320, float("nan"), float("inf")])
values = st.recursive(texts | numbers | st.booleans(), lambda inner: st.lists(inner, max_size=2), max_leaves=3)
values |= st.dictionaries(texts, values, max_size=1)


def fuzzing(examples):
    return settings(max_examples=examples, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))


def places(node, path=()):
    keys = node if isinstance(node, dict) else range(min(len(node), 4)) if isinstance(node, list) else ()
    for key in keys:
        yield (*path, key)
        yield from places(node[key], (*path, key))


def edits_of(document, replacements):
    """Copies of it in which one part is replaced, or removed where the replacement is Ellipsis."""

    def edited(place, value):
        node = changed = copy.deepcopy(document)
        for key in place[:-1]:
            node = node[key]
        node.pop(place[-1]) if value is ... else node.__setitem__(place[-1], value)
        return changed

    return st.builds(edited, st.sampled_from(list(places(document))), replacements | st.just(...))


def as_toml(document):
    return "\n".join(f"{toml_key(key)} = {toml_value(value)}" for key, value in document.items())


@pytest.mark.parametrize(
    "parse",
    [
        parse_scheme,
        *(lambda text, key=key: parse_scheme({"weights": "int8", key: text}) for key in ("head", "method", "kv_cache")),
        lambda text: parse_scheme({"weights": "int8", "activations": "int8:static", "ranges": text}),
        lambda text: parse_match(text, "match"),
        lambda text: compile_keyword(text)("gpt2::int8"),
        lambda text: parse_settings(text, None, None),
        lambda text: parse_arguments(["in.gguf", *text.split(" ")]),
        parse_pattern,
        parse_metadata,
        parse_size,
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")  # re's, about "[["
@fuzzing(300)
@given(
    start=st.sampled_from(["", "int4:", "int4:group=", "mx4:seed=", "gptq:damp=", "int8:", "a=", "a=int:"]), text=texts
)
def test_a_name_or_an_option(parse, start, text):
    with contextlib.suppress(qbench.QbenchError):
        parse(start + text)


def test_the_suite_that_is_edited_is_valid(tmp_path):
    (tmp_path / "suite.toml").write_text(as_toml(SUITE))
    assert len(load_suite(tmp_path / "suite.toml", Cache(tmp_path)).cells) == 13


@pytest.mark.slow
@fuzzing(1000)
@given(edits_of(SUITE, values))
def test_a_suite(tmp_path, document):
    (path := tmp_path / "suite.toml").write_text(as_toml(document), encoding="utf-8")
    try:
        json.dumps(load_suite(path, Cache(tmp_path)).resolved(), allow_nan=False)
    except qbench.QbenchError as error:
        assert str(error).startswith(str(path))  # noqa: PT017 - it need not raise


@fuzzing(300)
@given(edits_of(RESULTS, values | st.none()))
@pytest.mark.slow
def test_results(tmp_path, cli, document):
    (tmp_path / "results.json").write_text(json.dumps(document))
    for command in (["report"], ["gate", "--baseline", tmp_path], ["leaderboard", "--out", tmp_path / "site"]):
        done = cli(*command, tmp_path)
        assert done.code in (0, 1, 4), done.output


def test_a_figure_beyond_a_floats_range_is_null(tmp_path, cli):
    document = copy.deepcopy(RESULTS)
    document["cells"][0]["metrics"]["perplexity_ratio"]["value"] = 10**400
    (tmp_path / "results.json").write_text(json.dumps(document))
    assert cli("report", tmp_path).code == 0
    assert load_results(tmp_path).cells[0].value("perplexity_ratio") is None


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, folder = net(), tmp_path_factory.mktemp("saved") / "model"
    qbench.quantize(model, {"weights": "int4", "activations": "int8", "method": "hadamard"})
    qbench.save(model, folder)
    return folder, json.loads((folder / "qbench.json").read_text())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@fuzzing(300)
@given(st.data())
def test_a_saved_models_manifest(saved, data):
    folder, manifest = saved
    (folder / "qbench.json").write_text(json.dumps(data.draw(edits_of(manifest, values | st.none()))))
    with contextlib.suppress(qbench.QbenchError):
        qbench.load(folder, model=net())


@pytest.fixture(scope="module")
def onnx_bytes(tmp_path_factory):
    cnn(path := tmp_path_factory.mktemp("onnx") / "model.onnx")
    return path.read_bytes()


def test_an_onnx_name_that_is_not_utf_8_is_refused(tmp_path, cli, onnx_bytes):
    (tmp_path / "model.onnx").write_bytes(onnx_bytes.replace(b"Relu", b"Rel\xff"))
    done = cli("onnx", "info", tmp_path / "model.onnx")
    assert (done.code, "op_type is not UTF-8" in done.output) == (4, True)


def test_an_onnx_input_of_an_unknown_type_is_refused(tmp_path, cli, onnx_bytes):
    model = onnx.load_from_string(onnx_bytes)
    model.graph.input[0].type.tensor_type.elem_type = 99
    onnx.save(model, tmp_path / "model.onnx")
    done = cli("onnx", "info", tmp_path / "model.onnx")
    assert (done.code, "unknown data type 99" in done.output) == (4, True)


@fuzzing(400)
@given(st.lists(st.tuples(st.integers(-300, 900), st.integers(0, 255)), min_size=1, max_size=3))
def test_an_onnx_file(tmp_path, cli, onnx_bytes, changes):
    """The nodes are at its start, and the inputs and outputs at its end."""
    content = bytearray(onnx_bytes)
    for at, byte in changes:
        content[at] = byte
    (tmp_path / "model.onnx").write_bytes(content)
    for flags in ([], ["--format", "json"]):
        done = cli("onnx", "info", tmp_path / "model.onnx", *flags)
        assert done.code in (0, 4), done.output
