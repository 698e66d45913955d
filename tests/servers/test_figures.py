"""What is measured of a server, against plain computations, for each kind of answer that servers give."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import log_softmax

import qbench
from mock_server import plain_kl_topk, served_table
from qbench.measurements.served.top_tokens import kl_over_top
from qbench.protocols.inputs import Prediction
from suite_files import write_fake_suite

TEXT = "In 1843, Lovelace wrote that the engine weaves algebraic patterns, as the loom weaves flowers; so: why not?"
FIDELITY = "[fidelity]\ntext = 'text.txt'\ntokens = 64\ncontext = 16\n"
WINDOWS = (np.frombuffer(TEXT.encode()[:64], np.uint8) + 3).reshape(4, 16)
GIVEN, NEXT = WINDOWS[:, :-1].ravel(), WINDOWS[:, 1:].ravel()
CLOZE = '[tasks]\nnames = ["builtin_cloze"]\nlimit = 2\n'
GENERATED = ("prompt_logprobs", "echo", "/generate")


@pytest.fixture(autouse=True)
def _text(project):
    Path("text.txt").write_text(TEXT)


def exact_kl(expected, actual):
    log_p, log_q = (log_softmax(np.float64(one), axis=-1) for one in (expected, actual))
    return (np.exp(log_p) * (log_p - log_q)).sum(-1)


@pytest.mark.parametrize(
    ("lacks", "top", "source"),
    [
        ((), 20, "prompts, by prompt_logprobs"),
        ((), 5, "prompts, by prompt_logprobs"),
        (("prompt_logprobs",), 20, "prompts, by /generate"),
        (("prompt_logprobs", "/generate"), 20, "prompts, by echo"),
        (GENERATED, 20, "generated tokens"),
    ],
)
def test_figures_equal_a_plain_computation(serve, measure, pairs, lacks, top, source):
    cell = measure(serve(lacks=lacks, max_logprobs=top), FIDELITY)
    expected, actual = pairs.exact[GIVEN], pairs.near[GIVEN]
    assert (cell.protocol["server"]["logprobs"], cell.protocol["server"]["top_k"]) == (source, top)
    assert cell.value("kl_topk") == pytest.approx(plain_kl_topk(expected, actual, top).mean(), rel=1e-4)
    assert 0 < cell.value("kl_topk") < exact_kl(expected, actual).mean()
    assert cell.value("top1_agreement") == pytest.approx(np.mean(expected.argmax(1) == actual.argmax(1)))
    assert cell.value("kl") is None
    assert "lower bound" in cell.metrics["kl"].reason
    if source == "generated tokens":  # `echo` was ignored without a word
        assert cell.value("perplexity") is None
        assert "no log-probabilities of a prompt" in cell.metrics["perplexity"].reason
    else:
        old, new = (np.exp(-log_softmax(one, axis=1)[range(len(NEXT)), NEXT].mean()) for one in (expected, actual))
        assert [cell.value("perplexity"), cell.value("perplexity_ratio")] == pytest.approx([new, new / old], rel=1e-5)


def test_the_bound_holds_for_any_tokens_and_is_reached_with_all():
    rng = np.random.default_rng(0)
    for _ in range(300):
        size, spread = rng.integers(2, 60), rng.choice([0.1, 3, 15])
        expected = (rng.standard_normal(size) * spread).astype(np.float32)
        actual = (expected + rng.standard_normal(size) * rng.choice([0, 0.01, 2])).astype(np.float32)
        order, exact, last = rng.permutation(size).tolist(), exact_kl(expected, actual), 0.0
        for count in (1, size // 2, size):
            top = {token: float(log_softmax(np.float64(actual))[token]) for token in order[:count]}
            bound = kl_over_top(torch.tensor(expected), Prediction(top, None, None))
            assert last - 2e-5 <= bound <= exact + 1e-9
            last = bound
        assert last == pytest.approx(exact, abs=1e-9)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"lacks": GENERATED, "after_sampling": True}, "change with the sampling"),
        ({"gives_logits": True}, "not the model's own"),
        ({"lacks": (*GENERATED, "logprobs")}, "gives no log-probabilities"),
    ],
)
def test_probabilities_that_are_not_the_models_give_a_null_that_passes_no_gate(serve, measure, options, reason):
    cell = measure(serve(**options), FIDELITY, "[[gates]]\nmetric = 'kl_topk'\nmax = 100")
    assert (cell.status, cell.value("kl_topk"), cell.value("perplexity")) == ("failed", None, None)
    assert reason in cell.metrics["kl_topk"].reason
    assert cell.value("reply_agreement") is not None


def test_a_server_that_takes_and_gives_only_text_is_still_bounded(serve, measure, pairs):
    cell = measure(serve(lacks=(*GENERATED, "ids", "additions")), FIDELITY)
    assert 0 < cell.value("kl_topk") < plain_kl_topk(pairs.exact[GIVEN], pairs.near[GIVEN], 20).mean()


def test_a_prompt_that_is_silently_cut_is_an_error(serve, measure):
    Path("text.txt").write_text(TEXT * 2)
    cell = measure(serve(lacks=GENERATED, context=50), "[fidelity]\ntext = 'text.txt'\ntokens = 64\ncontext = 64\n")
    assert (cell.status, cell.value("kl_topk")) == ("error", None)
    assert "read 50 tokens of a prompt of 51" in cell.reason


def test_another_vocabulary_is_an_error_and_not_a_score(serve, measure):
    mock = serve()
    decode = mock.tokenizer.decode
    mock.tokenizer.decode = lambda ids, **options: decode([(one + 1) % 384 for one in ids], **options)
    cell = measure(mock, FIDELITY)
    assert (cell.status, cell.value("kl_topk")) == ("error", None)
    assert "runs another model" in cell.reason


@pytest.mark.slow
def test_tasks_equal_the_baselines_for_the_same_model_and_are_null_without_prompt_scores(serve, project, pairs):
    tables = served_table(serve(pairs.exact).url), served_table(serve(lacks=GENERATED).url, "deaf")
    baseline, served, deaf = qbench.run(write_fake_suite(project, *tables, CLOZE, schemes=["served", "deaf"])).cells
    own, floats = (one.samples.tasks["builtin_cloze"].scores for one in (served, baseline))
    assert own["perplexity"].items == pytest.approx(floats["perplexity"].items, rel=1e-5)
    assert own["acc"].items == floats["acc"].items
    assert (deaf.status, deaf.value("builtin_cloze.acc")) == ("passed", None)
    assert "log-probabilities of a prompt" in deaf.metrics["builtin_cloze.acc"].reason


def test_a_server_that_changes_behind_its_address_is_measured_again_and_gated(serve, measure, pairs):
    mock, gate = serve(), "[[gates]]\nmetric = 'kl_topk'\nmax_regression = '10%'"
    before = measure(mock, FIDELITY, gate, out="before", first_baseline=True)
    assert measure(mock, FIDELITY, gate, baseline="before").status == "passed"
    mock.logits = lambda ids: (3 * pairs.near - 2 * pairs.exact)[ids]
    after = measure(mock, FIDELITY, gate, baseline="before")
    assert after.value("kl_topk") > 4 * before.value("kl_topk")
    assert (after.status, after.changes) == (
        "failed",
        ["perhaps the server's weights or settings, which it does not show"],
    )
    mock.logits, mock.max_logprobs = lambda ids: pairs.near[ids], 5  # a looser bound is no improvement
    assert "not comparable" in measure(mock, FIDELITY, gate, baseline="before").reason
    qbench.run("suite.toml", keyword="baseline", first_baseline=True)
    assert [one["scheme"] for one in json.loads(Path("results/suite/results.json").read_text())["cells"]] == [
        "baseline"
    ]


@pytest.mark.parametrize(
    ("gate", "words"),
    [
        ("metric = 'kl'", "a server cannot give kl. .* Gate kl_topk"),
        ("metric = 'weight_bytes'", "a server cannot give weight_bytes"),
        ("metric = 'reply_agreement'", 'only a scheme with a `url` has reply_agreement, and "int8"'),
    ],
)
def test_a_gate_that_could_never_pass_is_refused_before_any_request(serve, project, gate, words):
    mock = serve()
    sections = served_table(mock.url), FIDELITY, f"[[gates]]\n{gate}\nmax = 1"
    with pytest.raises(qbench.QbenchError, match=words):
        qbench.run(write_fake_suite(project, *sections, schemes=["served", "int8"]))
    assert mock.requests == []


def test_the_bound_is_never_ranked_as_kl(serve, project, pairs, cli):
    tables = served_table(serve(pairs.exact).url), served_table(serve().url, "worse")
    write_fake_suite(project, *tables, FIDELITY, schemes=["served", "worse", "int8"])
    printed = " ".join(cli("run", "suite.toml").output.split())
    assert "Ship int8" in printed
    assert "The server served: KL at least" in printed
    assert cli("leaderboard", "results/suite", "--out", "board").code == 0
    rows = {row["scheme"]: row for row in json.loads(Path("board/leaderboard.json").read_text())["rows"]}
    ranks = {name: {key: one.get("rank") for key, one in row["ranks"].items()} for name, row in rows.items()}
    assert [ranks[name]["kl"] for name in ("served", "worse")] == [None, None]
    assert [ranks[name].get("kl_topk") for name in ("served", "worse", "int8")] == [1, 2, None]


SPEED = "[speed]\nbatch = [1, 2]\nprompt = 8\ngenerate = 3\nrounds = 1\n"


@pytest.mark.slow
@pytest.mark.parametrize(("slots", "rate", "wait"), [(2, 6 / 0.3, 100), (1, 6 / 0.7, 500)])
def test_batch_is_the_number_of_requests_at_once(serve, measure, slots, rate, wait):
    cell = measure(mock := serve(seconds=(0.1, 0.1), slots=slots), SPEED)
    assert [cell.value("decode_tps"), cell.value("decode_tps@2")] == pytest.approx([10, rate], rel=0.3)
    assert cell.value("ttft_ms") >= 40 and wait <= cell.value("ttft_ms@2") < wait + 99  # noqa: PT018
    prompts = [tuple(body["prompt"]) for _, _, body in mock.requests if body and body.get("stream")]
    assert {len(one) for one in prompts} == {8}
    assert len(set(prompts)) == len(prompts) == 6


def test_a_buffered_stream_gives_no_speed(serve, measure):
    cell = measure(serve(seconds=(0.01, 0.001), buffers=True), SPEED)
    assert cell.value("decode_tps") is cell.value("ttft_ms") is None
    assert "all at once" in cell.metrics["decode_tps"].reason


@pytest.mark.slow
def test_a_generative_task_needs_no_log_probabilities(serve, project, pairs):
    table, letters = pairs.exact.copy(), slice(ord("a") + 3, ord("z") + 4)
    table[:, letters] += 100
    rows = []
    for start in "abcd":
        ids = [ord(start) + 3]
        for _ in range(4):
            ids.append(int(table[ids[-1]].argmax()))
        rows.append({"question": start, "answer": bytes(one - 3 for one in ids[1:]).decode() if start < "d" else "?"})
    Path("tasks").mkdir()
    Path("tasks/rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"task": "spell", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "tasks/rows.jsonl"}}}
    task |= {
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "question",
        "doc_to_target": "answer",
    }
    task |= {"generation_kwargs": {"until": ["."], "max_gen_toks": 4}, "metric_list": [{"metric": "exact_match"}]}
    Path("tasks/spell.yaml").write_text(json.dumps(task))
    mock, section = serve(table, lacks=(*GENERATED, "logprobs")), "[tasks]\nnames = ['spell']\ninclude_path = 'tasks'"
    cell = qbench.run(write_fake_suite(project, served_table(mock.url), section, schemes=["served"])).cells[1]
    assert cell.samples.tasks["spell"].scores["exact_match"].items == [1, 1, 1, 0]


@pytest.mark.slow
def test_precision_stops_a_server_that_takes_a_request_for_each_token(serve, measure):
    cell = measure(serve(lacks=GENERATED), "[fidelity]\ntokens = 384\ncontext = 4\nprecision = '50%'\n")
    assert 4 <= len(cell.samples.top_tokens.kl) < 96


def test_gates_on_replies(serve, measure, pairs):
    mock, gate = serve(pairs.exact), "[[gates]]\nmetric = 'reply_agreement'\nmin = 0.9\nmax_regression = 0.1"
    before = measure(mock, FIDELITY, gate, out="before", first_baseline=True)
    assert (before.value("reply_agreement"), before.status) == (1, "inconclusive")  # four prompts show little
    assert "raise fidelity.tokens" in before.reason
    mock.logits = lambda ids: np.eye(384)[[50] * len(ids)]
    after = measure(mock, FIDELITY, gate, baseline="before")
    assert [(one.status, one.observed.value) for one in after.gates] == [("failed", 0), ("inconclusive", 1)]
