"""Tasks that share a name, and tasks that would run code, are refused before any work."""

import pytest

from qbench.store.cache import Cache
from qbench.store.suite_schema import Tasks
from qbench.suite.load import find_tasks
from qbench_kernels.errors import QbenchError

TASK = "dataset_path: json\noutput_type: generate_until\ntest_split: test\n"


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """Shared, since indexing lm-eval's own tasks takes seconds."""
    return Cache(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def find(tmp_path, cache):
    folder = tmp_path / "suite" / "tasks"
    folder.mkdir(parents=True)

    def find(names, files, trust=False):
        for name, text in ({"t.yaml": f"task: t\n{TASK}"} | files).items():
            (folder / name).write_text(text)
        section = Tasks(names=names, include_path="tasks")
        return [task.name for task in find_tasks(section, folder.parent, cache, trust)[1]]

    return find


@pytest.mark.parametrize(
    ("names", "group"),
    [
        (["t", "g"], "task:\n  - {task: t, num_fewshot: 3}"),
        (["g", "t"], "num_fewshot: 3\ntask: [t]"),
        (["t", "g"], "task:\n  - {group: inner, num_fewshot: 3, task: [t]}"),
        (["g"], "task:\n  - {task: t, num_fewshot: 3}\n  - {task: t, num_fewshot: 5}"),
    ],
)
def test_one_name_with_two_settings_is_refused(find, names, group):
    with pytest.raises(QbenchError, match=r'the task "t" would run twice under one name: .*num_fewshot = 3 in "g"'):
        find(names, {"g.yaml": f"group: g\n{group}\n"})


def test_a_task_may_be_listed_beside_a_group_that_runs_it_unchanged(find):
    assert find(["t", "g"], {"g.yaml": "group: g\ntask:\n  - {task: t, task_alias: short}\n"}) == ["t", "g"]
    assert find(["mmlu", "mmlu_anatomy"], {}) == ["mmlu", "mmlu_anatomy"]


def test_lm_evals_own_group_that_changes_a_listed_task_is_refused(find):
    with pytest.raises(QbenchError, match='"arc_challenge" would run twice'):
        find(["arc_challenge", "openllm"], {})


def test_two_files_that_define_one_name_are_refused_where_it_is_used(find):
    files = {"u.yaml": f"task: t\n{TASK}num_fewshot: 2\n", "v.yaml": f"task: v\n{TASK}"}
    with pytest.raises(QbenchError, match=r'"t" is defined by both .*t\.yaml and .*u\.yaml'):
        find(["t"], files)
    assert find(["v"], files) == ["v"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("unsafe_code: true\nprocess_results: !function code.score", "runs the code that the model writes"),
        ("metric_list: [{metric: code_eval}]", 'the metric "code_eval" from the hub'),
        ("metric_list: [{metric: f1, hf_evaluate: true}]", 'the metric "f1" from the hub'),
        ("process_results: !function code.fetch", "a metric's code from the hub"),
        ("process_results: !function lm_eval.tasks.humaneval.utils.pass_at_k", "a metric's code from the hub"),
        ("process_results: !function {outside}.score", "outside the suite's folder"),
    ],
)
def test_code_needs_consent_and_is_not_imported_to_find_that_out(find, tmp_path, keys, words):
    code = f"open({str(tmp_path / 'ran')!r}, 'w').close()\ndef score(): pass\n"
    (tmp_path / "outside.py").write_text(code)
    files = {
        "code.py": f"{code}import evaluate as hub\ndef fetch(): return helper()\ndef helper(): hub.load('bleu')\n",
        "shared": keys.replace("{outside}", str(tmp_path / "outside")),
        "own.yaml": f"include: shared\ntask: own\n{TASK}",
        "g.yaml": "group: g\ntask: [t, own]\n",
    }
    for name in ("own", "g"):
        with pytest.raises(QbenchError, match=f"own .*{words}.* Pass --trust-remote-code"):
            find([name], files)
    assert find(["own"], files, trust=True) == ["own"]
    assert find(["own"], files | {"shared": "process_results: !function code.score"}) == ["own"]
    assert not (tmp_path / "ran").exists()


def test_lm_evals_code_tasks_need_consent_and_its_others_do_not(find):
    with pytest.raises(QbenchError, match="humaneval runs the code that the model writes"):
        find(["humaneval"], {})
    assert len(find(["hellaswag", "wikitext", "gsm8k", "truthfulqa_mc2", "xnli_es_spanish_bench"], {})) == 5
