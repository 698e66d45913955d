"""The most changed replies and the flipped task items, against plain greedy loops and plain scoring."""

import io
import json
import random
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from markdown_it import MarkdownIt
from rich.console import Console

import qbench
from chat_models import CHATML, chat_model, chat_tokenizer, conversations, save_chat_model, turns, write_records
from qbench.backends.fake import FakeModel
from qbench.data.conversations import TextRecord
from qbench.measurements import greedy
from qbench.measurements.examples import changed_reply
from qbench.measurements.harness.answers import read_answer
from qbench.report.views.terminal import print_examples
from qbench.store.examples import load_examples
from qbench.store.measurement_result import GreedyReply
from qbench.store.results import load_results
from qbench.store.suite_schema import Fidelity
from qbench.workloads.text.windows import fidelity_windows
from qbench_kernels.errors import QbenchError
from suite_files import FIDELITY, language_model, save_checkpoint, tiny_tokenizer, write_fake_suite, write_suite
from task_kinds import CHAT_TEMPLATE, tasks_section, write_data, write_tasks

FOLDER = Path("results/suite")
FILE = FOLDER / "results.examples.json"
CHATS = '[fidelity]\ntext = "chats.jsonl"\ntokens = 100000\n'
MARKER = "zqprivate"


def stored(cell="tiny::int4"):
    return json.loads(FILE.read_text())["cells"][cell]


def files_with(words, folder=FOLDER):
    return {path.name for path in folder.iterdir() if words.encode() in path.read_bytes()}


@pytest.fixture
def chats(project):
    """A fake model's suite, on conversations whose every part holds the marker."""
    rows = [
        {"messages": turns(f"{MARKER} question {n}", f"{MARKER} reply {n * 37}"), "category": f"{MARKER} kind {n % 2}"}
        for n in range(6)
    ]
    write_records("chats.jsonl", rows)
    return write_fake_suite(".", CHATS, schemes=["int4"])


@pytest.fixture
def generated(monkeypatch):
    """The (scheme, window) of every reply that a fake model writes."""
    found, real = [], greedy.greedy_replies

    def spy(model, windows, numbers, progress):
        found.extend((model.name, number) for number in numbers)
        return real(model, windows, numbers, progress)

    monkeypatch.setattr(greedy, "greedy_replies", spy)
    return found


@torch.no_grad()
def plain_greedy(model, ids, endings):
    reply = []
    while len(reply) < 48 and not endings & set(reply):
        reply.append(int(model(torch.tensor([ids + reply])).logits[0, -1].argmax()))
    return reply


@pytest.mark.slow
def test_the_replies_are_the_greedy_ones_to_the_last_question_of_the_worst_conversations(project, cli):
    rows, tokenizer, models = conversations(8), chat_tokenizer(), [chat_model(), chat_model()]
    write_records("chats.jsonl", rows)
    folder = save_chat_model()
    Path(folder, "generation_config.json").write_text('{"do_sample": true, "repetition_penalty": 3.0}')
    result = cli("run", write_suite(".", CHATS, models=[folder], schemes=["int4"]), "--show", 3)
    assert result.code == 0, result.output
    qbench.quantize(models[1], "int4")
    found, endings = stored("chat::int4")["replies"], set(tokenizer.convert_tokens_to_ids(["<|stop|>", "</s>"]))
    assert [one["kl"] for one in found] == sorted(load_results(FOLDER).cells[1].samples.fidelity.kl)[:-4:-1]
    assert any(one["parts"] for one in found)
    for one in found:
        asked = rows[int(one["place"].split(",")[0].removeprefix("line ")) - 1]["messages"][:-1]
        assert one["question"] == asked[-1]["content"]
        ids = tokenizer.encode(tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False))
        old, new = (plain_greedy(model, ids, endings) for model in models)
        same = next((n for n, pair in enumerate(zip(old, new, strict=False)) if len(set(pair)) > 1), len(old))
        assert (one["shared_tokens"], one["parts"]) == (same, old != new)
        for side, reply in (("baseline", old), ("quantized", new)):
            whole = one["shared"] + one[side]["token"] + one[side]["rest"]
            assert whole in (tokenizer.decode(reply), tokenizer.decode([n for n in reply if n not in endings]))
            assert one[side]["is_cut"] == (reply[-1] not in endings)
    assert result.output.count("they part at token") == sum(one["parts"] for one in found)


def test_the_question_is_the_users_in_the_last_turn_that_was_scored():
    tokenizer, called = chat_tokenizer(CHATML), {"role": "tool", "content": "sunny"}
    record = TextRecord(
        [*turns("first", "one", "weather?", "asking", system="Be brief."), called, *turns("", "fine")[1:]]
    )
    for tokens, question, turn in ((1000, "weather?", 7), (2, "first", 3)):
        windows = fidelity_windows(tokenizer, [record], Fidelity(tokens=tokens), chat_model())
        prompt = greedy.prompt_of(tokenizer, windows, 0, None)
        assert (prompt.question, prompt.place) == (question, f"record 1, turn {turn}")
        assert tokenizer.decode(prompt.ids).endswith("<|stop|>\n<|start|>assistant\n")


@pytest.mark.parametrize("seed", range(20))
def test_a_marked_token_is_whole_characters_and_the_parts_add_up_to_the_reply(seed):
    rng, tokenizer = random.Random(seed), tiny_tokenizer()
    start, *ends = ("".join(rng.choices(["the", " ", "é", "è", "日", "本", "🙂", "\n"], k=5)) for _ in range(3))
    sides = []
    for end in ends:
        ids = tokenizer.encode(start + end)
        pieces = greedy.token_texts(tokenizer, tokenizer.encode("Où ?"), ids)
        about = {"window": 0, "place": "", "question": "", "is_conversation": True, "has_ended": False}
        sides.append(GreedyReply(ids=ids, pieces=pieces, **about))
    found = changed_reply(*sides, 1.0)
    for end, side in zip(ends, (found.baseline, found.quantized), strict=True):
        assert found.shared + side.token + side.rest == start + end
    assert found.baseline.token != found.quantized.token


def test_plain_text_is_continued_only_on_request_and_no_figure_is_measured_again(project, cli, generated, measured):
    suite = write_fake_suite(".", FIDELITY, schemes=["int4"])
    assert "What changed" not in cli("run", suite).output
    assert (generated, FILE.exists()) == ([], False)
    assert "give `qbench run` the option --show 2" in cli("report", FOLDER, "--show", 2).output
    before = load_results(FOLDER).cells
    measured.clear()
    assert cli("run", suite, "--show", 2).output.count("  text  ") == 2
    assert (measured, load_results(FOLDER).cells) == ([("tiny::int4", "examples")], before)
    assert cli("report", FOLDER, "--show", 1).output.count("  text  ") == 1
    assert cli("run", suite, "--show", -1).code == 4


def test_conversations_get_a_few_in_the_report_and_the_baseline_answers_each_once(chats, cli, generated):
    suite = write_fake_suite(".", CHATS, schemes=["int4", "int3", "int2"])
    assert "question" not in cli("run", suite).output
    assert len(stored()["replies"]) == 3
    assert files_with(f"{MARKER} question") == {FILE.name, "report.md", "report.html"}
    asked = sorted({number for name, number in generated if name != "baseline"})
    assert sorted(number for name, number in generated if name == "baseline") == asked
    generated.clear()
    assert cli("run", suite, "-k", "int3", "--show", 1).output.count("  question  ") == 1
    assert (generated, len(stored()["replies"]), len(stored("tiny::int3")["replies"])) == ([], 3, 1)


def test_examples_can_be_turned_off(chats, cli, generated):
    cli("run", chats)
    cli("report", FOLDER, "--show", 0)
    assert files_with(f"{MARKER} question") == {FILE.name}
    generated.clear()
    assert cli("run", write_fake_suite(".", "examples = 0", CHATS, schemes=["int4", "int3"])).code == 0
    assert (generated, files_with(f"{MARKER} question")) == ([], set())


def test_examples_of_other_results_are_not_shown_and_a_damaged_file_is_named(chats, cli):
    cli("run", chats)
    earlier = FILE.read_text()
    Path("tiny.fake").write_text('{"seed": 1}')
    cli("run", chats)
    FILE.write_text(earlier)
    assert MARKER + " question" not in cli("report", FOLDER, "--show", 3).output
    FILE.write_text("{")
    refused = cli("report", FOLDER)
    assert (refused.code, f"{FILE}: not a file of qbench's examples" in refused.output) == (4, True)
    assert (cli("run", chats).code, len(stored()["replies"])) == (0, 3)


def test_a_fault_in_generating_fails_no_cell_and_is_not_cached(chats, cli, monkeypatch):
    def fail(*_, **__):
        raise QbenchError("no luck")

    with monkeypatch.context() as patch:
        patch.setattr(greedy, "generate", fail)
        result = cli("run", chats, "--show", 1)
    assert (result.code, "There are no replies, because generating them failed" in result.output) == (0, True)
    assert "  question  " in cli("run", chats, "--show", 1).output


def test_where_two_models_do_not_fit_the_next_run_has_the_replies(chats, cli, monkeypatch):
    monkeypatch.setattr(FakeModel, "has_room", lambda *_: False)
    assert "does not fit in memory beside it" in cli("run", chats, "--show", 1).output
    assert "  question  " in cli("run", chats, "--show", 1).output


def test_no_file_of_a_leaderboard_holds_the_users_text_or_categories(chats, cli):
    gate = f'[[gates]]\nmetric = "kl[{MARKER} kind 0]"\nmax = 0'
    assert cli("run", write_fake_suite(".", CHATS, gate, schemes=["int4"]), "--show", 3).code == 1
    assert MARKER in load_results(FOLDER).cells[1].reason
    assert cli("leaderboard", FOLDER, "--out", "site").code == 0
    assert (files_with("int4", Path("site")) > {"index.html"}, files_with(MARKER, Path("site"))) == (True, set())


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_questions_and_replies_stay_text(chats, cli):
    odd = "<script>x</script> [bold red]y[/] **z** ![a](b) `c` |\x1b[2J\r\u202e:smile:"
    shown = odd.replace("\x1b", r"\x1b").replace("\r", r"\r").replace("\u202e", r"\u202e")
    cli("run", chats)
    document = json.loads(FILE.read_text())
    side = {"token": odd, "rest": odd + "\n# title", "is_cut": False}
    changed = {"question": odd, "shared": odd, "parts": True, "baseline": side, "quantized": side}
    document["cells"]["tiny::int4"]["replies"][0] |= changed
    FILE.write_text(json.dumps(document))
    printed = cli("report", FOLDER, "--show", 1).output
    assert f"{shown}[[{shown}]]{shown}\\n# title" in printed
    markdown = Page(MarkdownIt().enable("table").render((FOLDER / "report.md").read_text()))
    for page in (markdown, Page((FOLDER / "report.html").read_text())):
        assert (page.text.count(shown), page.tags & {"script", "img"}) == (7, set())
    results, screen = load_results(FOLDER), io.StringIO()
    print_examples(results, load_examples(FOLDER, results), Console(file=screen, force_terminal=True, width=60))
    assert ("\x1b[2J" in screen.getvalue(), "[bold red]" in screen.getvalue()) == (False, True)


@torch.no_grad()
def test_flipped_items_have_their_own_question_and_both_answers(project, cli):
    write_data(project / "data")
    write_tasks(project / "tasks", project / "data")
    # Sharper logits, or the shortest choice would always win.
    models, tokenizer = [language_model(initializer_range=0.5) for _ in "ab"], tiny_tokenizer()
    save_checkpoint("tiny", models[0])
    qbench.quantize(models[1], "int2")
    rows, expected = [json.loads(line) for line in Path("data/test.jsonl").read_text().splitlines()], {}
    for number, row in enumerate(rows):
        start, choices = len(tokenizer.encode(row["question"])), row["choices"]
        asked = [torch.tensor(tokenizer.encode(f"{row['question']} {one}")) for one in choices]
        scores = [
            [
                float(model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[start - 1 :].sum())
                for ids in asked
            ]
            for model in models
        ]
        old, new, right = (*(choices[own.index(max(own))] for own in scores), choices[row["label"]])
        if (old == right) != (new == right):
            expected[number] = (row["question"], right, old, new)
    result = cli("run", write_suite(".", tasks_section("pick"), schemes=["int2"]), "--show", 24)
    found = stored("tiny::int2")["flips"]
    assert {
        one["number"]: (one["question"], one["expected"], one["baseline"], one["quantized"]) for one in found
    } == expected
    assert result.output.count("pick #") == len(expected) > 0
    assert files_with(found[0]["question"]) == {FILE.name, "report.md", "report.html"}


def test_explain_shows_the_question_without_few_shot_examples_or_the_template(project, cli):
    write_data(project / "data")
    write_tasks(project / "tasks", project / "data")
    Path("tiny/chat_template.jinja").write_text(CHAT_TEMPLATE)
    tasks = tasks_section("pick_again", extra="limit = 3\nfewshot = 1\nchat_template = true")
    write_suite(".", tasks, schemes=["int4"])
    result = cli("explain", "tiny", "suite.toml::int4", "--tokens", 32, "-c", 32, "-o", "out")
    assert result.code == 0, result.output
    rows = [json.loads(line) for line in Path("data/test.jsonl").read_text().splitlines()[:3]]
    items = sorted(json.loads(Path("out/explain.json").read_text())["items"], key=lambda one: one["number"])
    assert [one["prompt"] for one in items] == [row["question"] for row in rows]
    assert all(set(one["answers"]) <= set(row["choices"]) for one, row in zip(items, rows, strict=True))


def test_choices_that_are_contexts_are_shown_as_a_gap_in_one_sentence():
    choices = ["It fell on the cat", "It fell on the car"]
    task = SimpleNamespace(OUTPUT_TYPE="multiple_choice", multiple_input=2, config=SimpleNamespace(doc_to_choice="x"))
    task.doc_to_text, task.doc_to_choice = lambda _: 1, lambda _: choices
    sample = {"doc": {}, "doc_id": 0, "target": "and dented it.", "resps": [[(-1.0, False)], [(-2.0, False)]], "acc": 0}
    found = read_answer(task, sample)
    assert (found.question, found.expected, found.answer) == ("It fell on the _ and dented it.", "car", "cat")
