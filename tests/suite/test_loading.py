import codecs
import unicodedata

import pytest

from qbench import QbenchError
from qbench.store.cache import Cache
from qbench.suite.load import load_suite
from suite_files import write_suite

HEAD = 'models = ["./tiny"]\nschemes = ["int8"]\n'
GATE = HEAD + "[fidelity]\n[[gates]]\n"


def load(project, text):
    (project / "s.toml").write_text(text, encoding="utf-8")
    return load_suite("s.toml", Cache())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            'models = ["./tiny"]\nschemes = ["int8", "fp8", "q4km"]',
            'schemes[2]: unknown scheme "q4km". Did you mean "q4_k_m"?',
        ),
        ('models = ["./tiny"]\nschemes = ["mixd"]\n[scheme.mixed]\nweights = "int8"', 'Did you mean "mixed"?'),
        ('models = ["./tiny"]\nschemes = ["int8", "INT8"]', 'schemes[1]: "INT8" is listed twice'),
        ('models = ["./tiny"]\nschemes = []', "schemes: must not be empty"),
        ('model = ["./tiny"]\nschemes = ["int8"]', 'model: unknown key. Did you mean "models"?'),
        ('schemes = ["int8"]', "models: this key is required"),
        ('models = ["./tinny"]\nschemes = ["int8"]', 'models[0]: no such folder: "./tinny"'),
        ('models = ["./tiny/config.json"]\nschemes = ["int8"]', "is a file"),
        ('models = ["."]\nschemes = ["int8"]', "has no config.json"),
        ('models = ["./tiny", "org/tiny"]\nschemes = ["int8"]', 'models[1]: two models are named "tiny"'),
        ('models = [{path = "./tiny", name = "a::b"}]\nschemes = ["int8"]', "cannot be a name"),
        ('models = [{path = "./tiny", dtype = "int8"}]\nschemes = ["int8"]', "models[0].dtype: must be 'float32'"),
        ('models = [{path = "./tiny", revision = "v1"}]\nschemes = ["int8"]', "is a folder, so it has no revision"),
        ('models = [{pth = "./tiny"}]\nschemes = ["int8"]', 'models[0].pth: unknown key. Did you mean "path"?'),
        ("models = [3]\nschemes = ['int8']", "models[0]: must be a table, not 3"),
        ("models = [\u201c./tiny\u201d]", "curly quotes"),
        ('models = ["~tiny/x"]\nschemes = ["int8"]', "no such folder"),
        (HEAD + f'[fidelity]\ntext = "{"word " * 100}"', "cannot be a path"),
        (HEAD + '[gates]\nmetric = "kl"', "[[gates]]"),
        (HEAD + "[speed]\nrounds =\u00a04", "no-break"),
        ("```toml\n" + HEAD, "Markdown fence"),
        ('models = ["C:\\models\\tiny"]', "single quotes"),
        (HEAD + "[fidelity]\ntoken = 5", 'fidelity.token: unknown key. Did you mean "tokens"?'),
        (HEAD + '[fidelity]\ntokens = "4k"', 'fidelity.tokens: must be a whole number, not "4k"'),
        (HEAD + "[fidelity]\ntokens = true", "fidelity.tokens: must be a whole number"),
        (HEAD + "[fidelity]\ncontext = 1", "fidelity.context: must be greater than or equal to 2"),
        (HEAD + "[fidelity]\ntokens = 8\nTokens = 9", "given twice"),
        (HEAD + '[fidelity]\ntext = "missing.txt"', "fidelity.text: no such file"),
        (HEAD + '[fidelity]\ntext = "builtin:docs"', '"builtin:python-docs"'),
        (
            HEAD + '[fidelity]\ntext = {dataset = "a/b", splt = "x"}',
            'fidelity.text.splt: unknown key. Did you mean "split"?',
        ),
        (HEAD + '[fidelity]\ntext = {split = "x"}', "fidelity.text.dataset: this key is required"),
        (HEAD + "[speed]\nbatch = [1, 0]", "speed.batch[1]: must be greater than or equal to 1"),
        (HEAD + "[speed]\nbatch = [2, 2]", "speed.batch: a batch size is listed twice"),
        (HEAD + '[tasks]\ninclude_path = ".."', "Pass --trust-remote-code"),
        (HEAD + '[tasks]\ninclude_path = "nowhere"', "tasks.include_path: no such folder"),
        (HEAD + '[scheme.baseline]\nweights = "int8"', 'the name "baseline" is taken'),
        (HEAD + '[scheme.x]\nrules = [{match = "re:(", weights = "int8"}]', "scheme.x: rules[0].match:"),
        (GATE + 'metric = "kl"', "gates[0]: a gate needs a limit"),
        (GATE + 'metric = "kl"\nmax = nan', "gates[0].max: must be a finite number"),
        (GATE + 'metric = "kl"\nmax = 1\nmin = 2', "min is above max"),
        (GATE + 'metric = "kl"\nmax_regression = "10"', 'gates[0].max_regression: write a percentage as "10%"'),
        (GATE + 'metric = "kl"\nmax_regression = -1', "cannot be negative"),
        (GATE + 'metric = "perplexty"\nmax = 1', 'does not measure "perplexty". Did you mean "perplexity"?'),
        (GATE + 'metric = "decode_tps"\nmin = 1', "Add a [speed] section"),
        (GATE + 'metric = "decode_tps@1"\nmin = 1\n[speed]', 'write "decode_tps"'),
        (GATE + 'metric = "builtin_cloze.f1"\nmin = 1\n[tasks]', 'does not measure "builtin_cloze.f1"'),
        (GATE + 'metric = "kl"\nmax = 1\nschemes = "int4"', 'gates[0]: schemes: "int4" matches no cell'),
        (GATE + 'metric = "kl"\nmax = 1\nmodels = ["tiny", "gpt*"]', 'models: "gpt*" matches no cell'),
    ],
)
def test_a_mistake_is_named_with_its_file_and_key(project, text, expected):
    with pytest.raises(QbenchError) as caught:
        load(project, text)
    assert str(caught.value).startswith("s.toml: ")
    assert expected in str(caught.value)


def test_every_model_gets_a_baseline_first(project):
    suite = load(project, 'models = ["./tiny", "org/other"]\nschemes = ["Q4_K_M", "baseline", "int4:GROUP=64"]')
    schemes = ["baseline", "q4_k_m", "int4:group=64"]
    assert [cell.id for cell in suite.cells] == [f"{model}::{one}" for model in ("tiny", "other") for one in schemes]


def test_paths_are_relative_to_the_suite_file(project, monkeypatch, tmp_path):
    (project / "text.txt").write_text("some words")
    path = write_suite(project, '[fidelity]\ntext = "text.txt"')
    monkeypatch.chdir(tmp_path)
    suite = load_suite(path, Cache())
    assert (suite.text, suite.cells[0].model.folder) == ("some words", project / "tiny")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: text.encode("utf-32"),
        lambda text: unicodedata.normalize("NFD", text).encode(),
    ],
)
def test_files_read_the_same_however_they_were_saved(project, save):
    suite_text = 'models = [{path = "./tiny", name = "café"}]\nschemes = ["int8"]\n[fidelity]\ntext = "t.txt"\n'
    (project / "t.txt").write_bytes(save("déjà vu\n\nagain\n"))
    (project / "s.toml").write_bytes(save(suite_text))
    suite = load_suite("s.toml", Cache())
    assert (suite.cells[1].id, suite.text) == ("café::int8", "déjà vu\n\nagain\n")


@pytest.mark.parametrize(
    ("data", "expected"), [("a\né".encode("latin-1"), "line 2 is not valid UTF-8"), (b"ab\0c", "NUL")]
)
def test_text_in_an_unknown_encoding_is_refused(project, data, expected):
    (project / "t.txt").write_bytes(data)
    with pytest.raises(QbenchError, match=expected):
        load(project, HEAD + '[fidelity]\ntext = "t.txt"')


def test_keys_and_names_may_be_in_any_letter_case(project):
    lower = """models = ["./tiny"]
schemes = ["mine"]
[scheme.mine]
weights = "int8"
rules = [{match = "*.mlp", weights = "fp8"}]
[fidelity]
tokens = 64
[tasks]
names = ["builtin_cloze"]
[[gates]]
metric = "kl"
max = 1
"""
    upper = lower.upper().replace("./TINY", "./tiny").replace("*.MLP", "*.mlp").replace("SCHEME.MINE", "SCHEME.mine")
    one, other = load(project, lower), load(project, upper)
    assert (one.cells, one.resolved()["gates"], one.tasks) == (other.cells, other.resolved()["gates"], other.tasks)


def test_a_declared_scheme_that_will_not_run_or_hides_a_built_in_is_announced(project):
    suite = load(project, HEAD + '[scheme.int8]\nweights = "int4"\n[scheme.spare]\nweights = "fp8"')
    assert ["replaces the built-in" in suite.notices[0], "does not run" in suite.notices[1]] == [True, True]
    assert suite.cells[1].scheme.weights == "int4"


def test_a_built_in_that_is_only_kept_to_some_models_is_not_announced(project):
    assert not load(project, HEAD + '[scheme.int8]\nmodels = "*"\nweights = "int8"').notices


def test_the_shipped_suite_loads_by_name_and_misspelt_tasks_are_caught(project):
    suite = load_suite("llm", Cache())
    assert len(suite.cells) == 12
    assert [task.name for task in suite.tasks] == ["builtin_cloze", "arc_easy"]
    with pytest.raises(QbenchError, match=r'tasks.names\[0\]: unknown task "arc_esy". Did you mean "arc_easy"'):
        load(project, HEAD + '[tasks]\nnames = ["arc_esy"]')
    with pytest.raises(QbenchError, match=r'Did you mean "arc_easy\.acc_norm"'):
        load(project, HEAD + '[tasks]\nnames = ["arc_easy"]\n[[gates]]\nmetric = "arc_easy.accnorm"\nmin = 0')
    for task, metric in (("mmlu", "acuracy"), ("wikitext", "flips")):
        with pytest.raises(QbenchError, match="does not measure"):
            load(project, HEAD + f'[tasks]\nnames = ["{task}"]\n[[gates]]\nmetric = "{task}.{metric}"\nmin = 0')
    load(project, HEAD + '[tasks]\nnames = ["mmlu"]\n[[gates]]\nmetric = "mmlu.acc.delta"\nmin = 0')
    (project / "tasks").mkdir()
    (project / "tasks/broken.yaml").write_text("task: broken\n  oops: [")
    with pytest.raises(QbenchError, match=r"broken\.yaml is not valid YAML"):
        load(project, HEAD + '[tasks]\nnames = ["broken"]\ninclude_path = "tasks"')
    with pytest.raises(QbenchError, match=r'no such suite file\. Did you mean "llm"'):
        load_suite("lllm", Cache())


def test_a_scheme_keeps_the_spelling_that_lists_it(project):
    name = "mx4:rounding=ceil,group=16"
    gate = f'[[gates]]\nschemes = "{name}"\nmetric = "coverage"\nmin = 0'
    assert load(project, f'models = ["./tiny"]\nschemes = ["{name}"]\n{gate}').cells[1].id == f"tiny::{name}"


def test_a_task_file_may_not_include_one_from_outside_the_suites_folder(project, tmp_path):
    (tmp_path / "outside.yaml").write_text("doc_to_text: x")
    (project / "tasks").mkdir()
    (project / "tasks/mine.yaml").write_text("include: ../../outside.yaml\ntask: mine")
    with pytest.raises(QbenchError, match=r"outside\.yaml is outside the suite's folder"):
        load(project, HEAD + '[tasks]\nnames = ["mine"]\ninclude_path = "tasks"')
