"""`self:chat` and records with no reply, which the float model answers itself."""

import json
import shutil
import tomllib
from collections import Counter
from pathlib import Path

import pytest
import torch

import qbench
from chat_models import ASK, CHATML, chat_model, chat_tokenizer, conversations, save_chat_model, turns, write_records
from qbench.backends.fake import FakeModel
from qbench.data.conversations import TextRecord, as_file
from qbench.data.held_out import read_calibration
from qbench.data.prompts import built_in_prompts, with_reply
from qbench.data.text import read_source
from qbench.store.suite_schema import Calibration, Fidelity
from qbench.workloads.text.chat import Chat
from qbench.workloads.text.replies import Prompts
from qbench.workloads.text.windows import fidelity_windows
from runtime_suites import scheme_table
from suite_files import write_fake_suite, write_suite

OWN = '[fidelity]\ntext = "self:chat"\ntokens = 256\n'
REGRESSION = '[[gates]]\nmetric = "kl"\nmax_regression = "10%"'
QUESTIONS = [TextRecord(turns(f"What is {number}?")) for number in range(40)]
STOP = chat_tokenizer().convert_tokens_to_ids("<|stop|>")


def said(result):
    return " ".join(result.output.split())


def answered(records, section, reply=lambda room: [7] * room, template=CHATML):
    """The records after a scripted model has answered, and what it was asked in each batch."""
    batches = []

    def generate(prompts, room, **options):
        batches.append({"prompts": prompts, "room": room, **options})
        return [reply(room) for _ in prompts]

    prompts = Prompts(chat_tokenizer(template), records, section, chat_model())
    return prompts.answered(generate, None, lambda _: None), batches


def test_the_prompts_are_many_and_varied_and_none_is_in_both_parts():
    scored, calibrating = built_in_prompts(), built_in_prompts(calibration=True)
    assert len({one.messages[-1]["content"] for one in scored + calibrating}) == len(scored + calibrating) >= 200
    for part in (scored, calibrating):
        assert Counter(one.category for one in part[:10]) == dict.fromkeys(
            ("chat", "code", "maths", "tools", "multilingual"), 2
        )
        assert all(bool(one.tools) == (one.category == "tools") and not one.is_answered for one in part)
        assert {one.messages[0]["role"] for one in part} == {"system", "user"}


@pytest.mark.parametrize(
    ("before", "is_moved"),
    [
        ("", True),
        ("{% if tools or messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}", True),
        ("{% if tools %}{{ tools | tojson }}{% endif %}", False),
    ],
)
def test_every_template_shows_the_model_its_tools_once(before, is_moved):
    tokenizer = chat_tokenizer(before + CHATML)
    for record in (one for one in built_in_prompts(calibration=True) if one.tools):
        text = tokenizer.decode(Chat(tokenizer).prompt(record))
        assert [text.count(one["function"]["description"]) for one in record.tools] == [1] * len(record.tools)
        assert all(turn["content"] in text for turn in record.messages)
        assert ("You can call these tools" in text) == is_moved


def test_only_the_prompts_that_are_needed_are_answered_in_batches():
    records, batches = answered(QUESTIONS, Fidelity(tokens=200), lambda _: [7] * 19 + [STOP])
    assert (len(records), [len(one["prompts"]) for one in batches]) == (10, [5, 5])
    assert STOP in batches[0]["settings"]["eos_token_id"]  # no config names it: only the template does
    again = answered(QUESTIONS[3:], Fidelity(tokens=200))[1]
    assert again[0]["seeds"][:2] == batches[0]["seeds"][3:]


@pytest.mark.parametrize("reply", [[7, 9, STOP], [7, 9, 8]])
def test_the_generated_ids_are_scored_with_no_closing_token_added(project, reply):
    section = Fidelity(tokens=3, enable_thinking=False)
    template = CHATML.replace(ASK, ASK + "{% if enable_thinking is false %}<think></think>{% endif %}")
    tokenizer, (records, batches) = chat_tokenizer(template), answered(QUESTIONS, section, lambda _: reply, template)
    asked = tokenizer.encode("<|start|>user\nWhat is 0?<|stop|>\n<|start|>assistant\n<think></think>")
    Path("kept.jsonl").write_text(as_file(records)[1])
    for text in (records, read_source("kept.jsonl", Path())):
        windows = fidelity_windows(tokenizer, text, section, chat_model())
        assert list(windows.ids[0]) == batches[0]["prompts"][0] + reply == asked + reply
        assert list(windows.scored[0]) == [len(asked) - 1, len(asked), len(asked) + 1]


def test_ids_that_do_not_spell_the_reply_are_not_scored():
    tokenizer = chat_tokenizer()
    ids, written = Chat(tokenizer).encode(with_reply(QUESTIONS[0], "edited", [7, 9]))
    assert tokenizer.decode([ids[index] for index in written]) == "edited<|stop|>"


def test_given_replies_stay_and_no_reply_outgrows_the_context():
    given, long = TextRecord(turns("a", "b")), TextRecord(turns("word " * 99))
    records, batches = answered([long, given, *QUESTIONS, given], Fidelity(tokens=60, context=40))
    assert (records[:2], records[-1]) == ([long, given], given)
    assert {len(prompt) + one["room"] for one in batches for prompt in one["prompts"]} == {40}


def test_a_model_with_no_template_continues_a_bare_prompt(project):
    write_records("asked.jsonl", [{"prompt": "It was"}])
    records, batches = answered(read_source("asked.jsonl", Path()), Fidelity(tokens=9), template=None)
    Path("kept.jsonl").write_text(as_file(records)[1])
    assert batches[0]["prompts"] == [chat_tokenizer().encode("It was")]
    assert read_source("kept.jsonl", Path()) == records


def test_one_file_of_prompts_serves_both_sections_and_none_is_shared():
    def read(count):
        sections = Calibration(tokens=300), Fidelity(tokens=64 * count)
        return read_calibration(*sections, lambda _: QUESTIONS[:20], lambda _: {}, lambda *both: answered(*both)[0])

    assert read(3).content[0].messages[0] == QUESTIONS[3].messages[0]
    with pytest.raises(qbench.QbenchError, match="scores the replies to all of its prompts"):
        read(20)


@pytest.mark.slow
def test_a_model_answers_once_for_all_cells_and_runs(project, monkeypatch):
    asked, answer = [], FakeModel.answer
    monkeypatch.setattr(FakeModel, "answer", lambda *all: asked.append(all[0].script.seed) or answer(*all))
    Path("other.fake").write_text('{"seed": 1}')
    suite = write_fake_suite(project, OWN, models=["./tiny.fake", "./other.fake"], schemes=["int8", "int4"])
    runs = [qbench.run(suite, keyword="tiny"), qbench.run(suite), qbench.run(suite, cache=False)]
    pins = {(cell.model, cell.protocol["fidelity"]["replies_fingerprint"]) for run in runs for cell in run.cells}
    assert (asked, len(pins), len(dict(pins)), len(set(dict(pins).values()))) == ([0, 1], 2, 2, 2)
    assert runs[1].cells[1].value("kl[code]") > 0


def test_a_gate_says_that_the_replies_differ_and_its_remedy_works(project):
    qbench.run(suite := write_fake_suite(project, OWN, REGRESSION), out="before", first_baseline=True)
    assert qbench.run(suite, baseline="before").passed
    Path("tiny.fake").write_text('{"seed": 1}')
    cell = qbench.run(suite, baseline="before").cells[1]
    assert (cell.gates[0].status, "the float model wrote other replies" in cell.gates[0].message) == ("failed", True)
    assert "the data: the float model's replies" in cell.changes
    shutil.copy("before/replies/tiny.jsonl", "kept.jsonl")
    kept = write_fake_suite(project, OWN.replace("self:chat", "kept.jsonl"), REGRESSION)
    assert qbench.run(kept, baseline="before").cells[1].gates[0].observed.value is not None


@pytest.mark.slow
def test_kl_is_over_the_replies_that_the_float_model_samples(project, cli):
    cell = qbench.run(write_suite(".", OWN, models=[chat := save_chat_model()], schemes=["int4"])).cells[1]
    tokenizer, floats, model, found = chat_tokenizer(), chat_model(), chat_model(), []
    qbench.quantize(model, "int4")
    for record in read_source("results/suite/replies/chat.jsonl", Path()):
        reply = torch.tensor(record.generated_ids)
        asked = Chat(tokenizer).prompt(record._replace(messages=record.messages[:-1]))
        with torch.no_grad():
            logits = (one(torch.tensor([asked + reply.tolist()])).logits[0] for one in (floats, model))
            p, q = (one[len(asked) - 1 : -1].double().log_softmax(1) for one in logits)
        ranks = (p > p.gather(1, reply[:, None])).sum(1)
        assert 0 < ranks.max() <= 50
        found += (p.exp() * (p - q)).sum(1).tolist()
    assert cell.protocol["fidelity"]["tokens"] == 256
    assert cell.value("kl") == pytest.approx(sum(found[:256]) / 256, rel=1e-3)
    result = cli("explain", chat, "int4", "--text", "self:chat", "--tokens", "256", "--out", "why")
    assert result.code == 0, result.output
    explained = json.loads(next(Path("why").glob("*.json")).read_text())
    assert explained["kl"]["value"] == pytest.approx(cell.value("kl"), rel=1e-3)


@pytest.mark.slow
def test_a_run_an_export_and_an_imatrix_calibrate_on_replies(project, cli):
    write_records("asked.jsonl", [{"messages": one["messages"][:1]} for one in conversations()])
    texts = OWN.replace("self:chat", "asked.jsonl"), '[calibration]\ntext = "asked.jsonl"\ntokens = 300'
    mine, chat = scheme_table("mine", weights="int4", method="gptq"), save_chat_model()
    cell = qbench.run(write_suite(".", mine, *texts, models=[chat], schemes=["mine"])).cells[1]
    assert (cell.protocol["calibration"]["tokens"], cell.protocol["calibration"]["windows"] < 8) == (300, True)
    result = cli("export", chat, "suite.toml::mine", "--to", "compressed-tensors", "-o", "out")
    assert "calibrated on 300 tokens" in said(result)
    result = cli("gguf", "imatrix", chat, "--text", "self:chat", "-c", "256", "--chunks", "2", "-o", "i.gguf")
    assert (result.code, "fills only" in said(result)) == (0, False), result.output


@pytest.mark.slow
def test_a_search_keeps_the_replies_beside_its_recipe(project, cli):
    options = "--bits", "6", "--formats", "int4,int8", "--tokens", "320", "--held-out-tokens", "320", "--no-compare"
    result = cli("search", save_chat_model(), "--text", "self:chat", *options)
    assert result.code == 0, result.output
    files = "recipe.held-out.jsonl", "recipe.searched.jsonl"
    assert all(name in Path("recipe.toml").read_text() for name in files)
    scored, searched = (read_source(name, Path()) for name in files)
    assert all(one.generated_ids for one in scored + searched)
    assert not {one.key for one in scored} & {one.key for one in searched}
    assert qbench.run("recipe.toml").cells[1].protocol["fidelity"]["tokens"] == 320


def test_a_model_without_a_template_is_told_what_to_use(project, cli):
    result = cli("run", write_suite(".", OWN))
    assert (result.code, "no chat template" in said(result), "builtin:python-docs" in said(result)) == (4, True, True)


def test_init_chooses_the_text_by_the_models_template(project, cli):
    save_chat_model()
    shutil.copytree("tiny", "older")
    Path("older/tokenizer_config.json").write_text(json.dumps({"chat_template": CHATML}))
    for name, text in {"chat": "self:chat", "older": "self:chat", "tiny": "builtin:python-docs"}.items():
        assert cli("init", f"{name}.toml", "--model", f"./{name}").code == 0
        section = tomllib.loads(Path(f"{name}.toml").read_text())["fidelity"]
        assert (section["text"], "context" in section) == (text, name == "tiny")
