"""lm-eval's tasks in a run, against stock lm-eval."""

import json
import socket

import lm_eval
import pytest
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import qbench
from qbench.data import hub
from qbench.data.python_docs import evaluation_text
from qbench.measurements.harness.tasks import _pool
from qbench.stats import scores
from qbench.store.samples import TaskSamples, TaskScore
from suite_files import FIDELITY, language_model, tiny_tokenizer, write_fake_suite, write_suite
from task_kinds import CHAT_TEMPLATE, CHOICE, WORDS, tasks_section, write_data, write_tasks


@pytest.mark.slow
def test_every_kind_of_task_scores_as_in_stock_lm_eval(project):
    write_data(project / "data/org/set")
    write_tasks(project / "tasks", "org/set")
    write_tasks(project / "stock", project / "data/org/set")
    names = ["both", "write", "roll"]
    suite = write_suite(project, tasks_section(*names, extra="limit = 20\nfewshot = 2"), schemes=["int4"])
    baseline, packed = qbench.run(suite, data_dir="data").cells
    stock = lm_eval.simple_evaluate(
        HFLM(language_model(), tokenizer=tiny_tokenizer(), device="cpu"),
        tasks=names,
        limit=20,
        num_fewshot=2,
        bootstrap_iters=0,
        task_manager=TaskManager(include_path=str(project / "stock"), include_defaults=False),
    )
    compared = ["both.acc", "pick.acc", "pick.acc_norm", "roll.byte_perplexity", "roll.bits_per_byte"]
    for name in [*compared, "write.exact_match,first-word"]:
        task, _, metric = name.partition(".")
        expected = stock["results"][task][metric if "," in metric else f"{metric},none"]
        assert baseline.value(name) == pytest.approx(expected, rel=1e-5), name
        assert baseline.metrics[name].low <= baseline.value(name) <= baseline.metrics[name].high
        assert packed.value(f"{name}.delta") == pytest.approx(packed.value(name) - baseline.value(name)), name
    before, after = (cell.samples.tasks["pick"].scores["acc"].items for cell in (baseline, packed))
    assert before == [sample["acc"] for sample in stock["samples"]["pick"]]
    assert packed.value("pick.flips") == sum(one != other for one, other in zip(before, after, strict=True)) / 20
    ratio = baseline.value("roll.bits_per_byte") / packed.value("roll.bits_per_byte")
    assert packed.value("roll.bits_per_byte.recovery") == pytest.approx(ratio)


@pytest.mark.slow
@pytest.mark.parametrize("bos", ["added", "unused"])
def test_chat_templates_score_as_in_stock_lm_eval(project, bos):
    write_data(project / "data/org/set")
    write_tasks(project / "tasks", "org/set")
    write_tasks(project / "stock", project / "data/org/set")
    tokenizer = tiny_tokenizer(bos)
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(project / "tiny")
    names, options = ["pick_again", "guess"], "limit = 12\nfewshot = 1\n"
    plain, chat = (
        qbench.run(write_suite(project, tasks_section(*names, extra=extra)), keyword="baseline", data_dir="data").cells[
            0
        ]
        for extra in (options, options + "chat_template = true")
    )
    stock = lm_eval.simple_evaluate(
        HFLM(language_model(), tokenizer=tokenizer, device="cpu"),
        tasks=names,
        limit=12,
        num_fewshot=1,
        apply_chat_template=True,
        bootstrap_iters=0,
        task_manager=TaskManager(include_path=str(project / "stock"), include_defaults=False),
    )["samples"]
    assert chat.samples.tasks["pick_again"].scores["acc"].items == [one["acc"] for one in stock["pick_again"]]
    losses = [-one["perplexity"] for one in stock["guess"]]
    assert chat.samples.tasks["guess"].scores["perplexity"].items == pytest.approx(losses, abs=1e-3)
    assert plain.samples.tasks["guess"].scores["perplexity"].items != pytest.approx(losses, abs=1e-2)
    assert plain.samples.tasks["guess"].fingerprint != chat.samples.tasks["guess"].fingerprint
    assert (plain.protocol["tasks"].get("chat_template"), chat.protocol["tasks"]["chat_template"]) == (None, True)


@pytest.mark.slow
def test_template_arguments_reach_the_prompts_and_make_runs_incomparable(project):
    write_data(project / "data/org/set")
    write_tasks(project / "tasks", "org/set")

    def scored(template, arguments):
        tokenizer = tiny_tokenizer()
        tokenizer.chat_template = CHAT_TEMPLATE + template
        tokenizer.save_pretrained(project / "tiny")
        suite = write_suite(project, tasks_section("guess", extra=f"limit = 4\nchat_template = true\n{arguments}"))
        [cell] = qbench.run(suite, keyword="baseline", data_dir="data").cells
        return cell.value("guess.perplexity"), cell.samples.tasks["guess"].fingerprint, cell.protocol["tasks"]

    # It fails without the argument, so the check before the run must pass that too.
    template = "{{ raise_exception('say') if enable_thinking is undefined }}{{ ' think' if enable_thinking }}"
    on = scored(template, "enable_thinking = true")
    off = scored(template, "chat_template_kwargs = { enable_thinking = false }")
    assert off[0] == scored("", "")[0] != on[0]
    assert off[1] != on[1]
    assert [one[2]["chat_template_kwargs"] for one in (on, off)] == [{"enable_thinking": one} for one in (True, False)]


def test_template_arguments_without_a_template_are_refused(project):
    with pytest.raises(qbench.QbenchError, match="tasks: only a chat template reads enable_thinking"):
        qbench.run(write_suite(project, "[tasks]\nenable_thinking = false"))


@pytest.mark.parametrize(("template", "message"), [(None, "has no chat template"), ("{% if %}", "template fails")])
def test_a_missing_or_broken_chat_template_is_refused_before_any_work(project, measured, template, message):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(project / "tiny")
    with pytest.raises(qbench.QbenchError, match=rf"models\[0\].*{message}"):
        qbench.run(write_suite(project, FIDELITY, "[tasks]\nlimit = 2\nchat_template = true"))
    assert measured == []


def test_a_task_out_of_reach_is_skipped_visibly_until_its_data_arrives(project, cli, measured, monkeypatch):
    write_tasks(project / "tasks", "org/set")
    suite = write_fake_suite(project, FIDELITY, tasks_section("pick"))
    result = cli("run", suite)
    assert result.code == 0
    assert "task pick is skipped" in result.output
    assert "Put it in DIR/org/set/ and pass --data-dir DIR" in (project / "results/suite/report.html").read_text()
    gated = write_fake_suite(project, tasks_section("pick"), '[[gates]]\nmetric = "pick.acc"\nmin = 0', name="gated")
    with pytest.warns(UserWarning, match="skipped"):
        cell = qbench.run(gated).cells[1]
    assert (cell.status, cell.value("pick.acc")) == ("failed", None)
    assert "--data-dir" in cell.reason
    measured.clear()
    write_data(project / "data/org/set")
    monkeypatch.setenv("QBENCH_DATA_DIR", "data")
    first = qbench.run(suite).cells[0].samples.tasks["pick"]
    assert {step for _, step in measured} == {"task pick"}
    write_data(project / "data/org/set", seed=1)
    assert qbench.run(suite).cells[0].samples.tasks["pick"].fingerprint != first.fingerprint


def test_data_files_are_relative_to_the_suite_and_followed_by_content(project, measured, monkeypatch, tmp_path):
    write_data(project / "data")
    write_tasks(project / "tasks", "json\ndataset_kwargs: {data_files: {test: data/test.jsonl, train: data/tr*}}")
    suite = write_fake_suite(project, tasks_section("pick"))
    monkeypatch.chdir(tmp_path)
    first = qbench.run(suite).cells[0].samples.tasks["pick"]
    measured.clear()
    (project / "tasks/extra.yaml").write_text((project / "tasks/pick.yaml").read_text().replace("pick", "extra"))
    qbench.run(suite)
    assert measured == []
    write_data(project / "data", seed=1)
    assert qbench.run(suite).cells[0].samples.tasks["pick"].fingerprint != first.fingerprint


def test_fidelity_text_from_a_data_set_is_its_rows_joined_by_a_blank_line(project, measured):
    rows = evaluation_text()[:4000].split("\n\n")
    (project / "data/org/set").mkdir(parents=True)
    (project / "data/org/set/test.jsonl").write_text("\n".join(json.dumps({"body": row}) for row in rows))
    (project / "text.txt").write_text("\n\n".join(rows))
    qbench.run(write_fake_suite(project, FIDELITY + 'text = "text.txt"'))
    measured.clear()
    suite = write_fake_suite(project, FIDELITY + 'text = { dataset = "org/set", column = "body" }')
    assert qbench.run(suite, data_dir="data").cells[1].protocol["fidelity"]["text"] == "org/set test"
    assert measured == []
    with pytest.raises(qbench.QbenchError, match=r'fidelity\.text: .*no column "text".* body'):
        qbench.run(write_fake_suite(project, FIDELITY + 'text = { dataset = "org/set" }'), data_dir="data")


def test_a_hub_that_never_answers_is_given_up_on_and_not_asked_again(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub, "_BRIEF_SECONDS", 0.5)
        client = hub.Hub()
        with pytest.raises(hub.HubError, match="did not answer"):
            client.listing("org/set", "dataset", None, patient=False)
        monkeypatch.setattr(hub.threading, "Thread", None)
        with pytest.raises(hub.HubError, match="did not answer"):
            client.listing("org/other", "dataset", None, patient=False)


def test_scores_follow_labels_included_files_and_side_files(project):
    """As in winogrande, the label is in neither the prompt nor the target."""
    tasks, data = project / "tasks", project / "rows.jsonl"
    tasks.mkdir()
    common = "dataset_path: json\ndataset_kwargs: {data_files: {test: rows.jsonl}}\ntest_split: test\n"
    common += CHOICE.replace("doc_to_target: label", "doc_to_text: label\ndoc_to_target: ending")
    (project / "common.yaml").write_text(common)
    (tasks / "own.yaml").write_text("include: ../common.yaml\ntask: own")
    suite = write_fake_suite(project, tasks_section("own"))

    def accuracy(label):
        rows = [{"choices": WORDS[n : n + 2], "ending": "it", "label": label, "other": 1 - label} for n in range(5)]
        data.write_text("\n".join(map(json.dumps, rows)))
        return qbench.run(suite, keyword="baseline").cells[0].value("own.acc")

    first = accuracy(0)
    assert accuracy(1) == pytest.approx(1 - first)
    (project / "common.yaml").write_text(common.replace("doc_to_text: label", "doc_to_text: other"))
    assert accuracy(1) == first
    (tasks / "code.py").write_text(
        "from pathlib import Path\n"
        "def score(doc, results):\n    return {'acc': float(Path(__file__).with_name('key.txt').read_text())}\n"
    )
    (tasks / "own.yaml").write_text("include: ../common.yaml\ntask: own\nprocess_results: !function code.score")
    for key in (0.25, 0.75):
        (tasks / "key.txt").write_text(str(key))
        assert accuracy(1) == key


def test_a_group_that_weighs_its_tasks_equally_still_gets_an_interval():
    members = [
        TaskSamples(
            fingerprint="", scores={"acc": TaskScore(value=sum(items) / len(items), link="identity", items=items)}
        )
        for items in ([1.0] * 9 + [0.0], [1.0] * 10 + [0.0] * 30)
    ]
    estimate = scores.estimate(_pool(members, {"acc,none": (0.9 + 0.25) / 2}).scores["acc"])
    assert estimate.low < estimate.value == pytest.approx(0.575)
