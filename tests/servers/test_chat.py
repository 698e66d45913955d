"""Replies and templates, for a checkpoint in torch: against the mock, llama-server and Ollama."""

import functools
import json
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch

import qbench
from chat_models import CHATML, chat_model, chat_tokenizer, conversations, turns, write_records
from gguf_models import llama_quantized
from mock_server import MockServer, plain_kl_topk, served_table, serving
from qbench.data.conversations import TextRecord
from qbench.testing import backend_conformance
from qbench.workloads.text.chat import Chat
from qbench_quantizers.gguf.conversion.convert import convert
from real_servers import llama_server, ollama
from runtime_suites import require_llama_cpp_python
from suite_files import write_suite

TOKENIZER = chat_tokenizer()
STOP = TOKENIZER.convert_tokens_to_ids("<|stop|>")
ROWS = [{"messages": row["messages"][:2]} for row in conversations(8)]
FIDELITY = "[fidelity]\ntext = 'chats.jsonl'\nnoise_floor = false\n"
SPEED = "[speed]\nbatch = [1, 2]\nprompt = 64\ngenerate = 8\nrounds = 2\n"
GO_CHATML = "{{ range .Messages }}<|start|>{{ .Role }}\n{{ .Content }}<|stop|>\n{{ end }}<|start|>assistant\n"


@functools.cache
def talker(noise=0.0):
    """A random model that ends its replies soon, and whose likely tokens are whole characters."""
    model = chat_model().requires_grad_(False)
    head = model.lm_head.weight
    head[[token for token in range(STOP) if not TOKENIZER.decode([token]).strip().isalpha()]] = 0
    head[[token for token in range(STOP) if not TOKENIZER.decode([token]).isascii()]] = 0
    head[STOP] *= 4
    head += noise * torch.randn(head.shape, generator=torch.Generator().manual_seed(1))
    model.config.eos_token_id = model.generation_config.eos_token_id = STOP
    return model


@functools.cache
def logits_of(model):
    remembered = functools.cache(lambda ids: model(torch.tensor([ids])).logits[0].numpy())
    return lambda ids: remembered(tuple(ids))


def replies_of(model):
    """By transformers' own loop."""
    prompts = (TOKENIZER.apply_chat_template(row["messages"][:1], add_generation_prompt=True) for row in ROWS)
    ids = [torch.tensor([one["input_ids"]]) for one in prompts]
    return [model.generate(one, max_new_tokens=128, do_sample=False)[0, one.shape[1] :].tolist() for one in ids]


def scored_logits(model):
    encoded = (Chat(TOKENIZER).encode(TextRecord(row["messages"])) for row in ROWS)
    return np.concatenate([logits_of(model)(ids)[np.subtract(written, 1)] for ids, written in encoded])


def save(model, folder):
    model.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return Path(folder).absolute()


def as_gguf(model, name):
    convert(save(model, name), Path(f"{name}.gguf"), "f32")
    return Path(f"{name}.gguf").absolute()


def run(urls, *sections, model="./talker", **keys):
    save(talker(), "talker")
    write_records("chats.jsonl", ROWS)
    tables = [served_table(url, name, **{key: own[name] for key, own in keys.items()}) for name, url in urls.items()]
    results = qbench.run(write_suite(Path(), *tables, *sections, models=[model], schemes=urls))
    assert [cell.reason for cell in results.cells if cell.status == "error"] == []
    return {cell.scheme: cell for cell in results.cells}


@pytest.mark.slow
def test_replies_stops_and_templates(project, cli):
    same, other = logits_of(talker()), logits_of(talker(0.02))
    mocks = {
        "near": MockServer(other, TOKENIZER, (STOP,)),
        "endless": MockServer(lambda ids: [np.eye(STOP)[50]], TOKENIZER, lacks=("/generate", "completions")),
        "swapped": MockServer(same, TOKENIZER, (STOP,), template=CHATML.replace("<|stop|>", "<|call|>")),
        "counted": MockServer(same, TOKENIZER, (STOP,), template=f"Hi{CHATML}", lacks=("/generate", "/tokenize")),
        "reasons": MockServer(same, TOKENIZER, (STOP,), reasoning_end=" "),
    }
    with ExitStack() as stack:
        cells = run({name: stack.enter_context(serving(mock)).url for name, mock in mocks.items()}, FIDELITY)
    expected, near = replies_of(talker()), replies_of(talker(0.02))
    agreement = np.mean([one == other for one, other in zip(expected, near, strict=True)])
    assert 0 < agreement < 1
    names = "reply_agreement", "unfinished_replies", "template_agreement"
    figures = {scheme: [cell.value(name) for name in names] for scheme, cell in cells.items()}
    assert figures["near"][::2] == [agreement, 1]
    assert (figures["endless"], figures["reasons"]) == ([0, 1, 1], [1, 0, 1])
    assert len(cells["endless"].samples.replies.unfinished) == sum(one[-1] == STOP for one in expected)
    assert figures["swapped"][2] == figures["counted"][2] == 0
    assert "starts '<|call|>" in " ".join(cells["swapped"].notices)
    assert "compares only their number" in " ".join(cells["counted"].notices)
    assert "cannot be given the reference's own tokens" in cells["endless"].metrics["kl_topk"].reason
    bound = plain_kl_topk(scored_logits(talker()), scored_logits(talker(0.02)), 20).mean()
    assert cells["near"].value("kl_topk") == pytest.approx(bound, rel=0.02)  # it has tokens that are nearly tied

    shown = json.loads(Path("results/suite/results.examples.json").read_text())["cells"]["talker::near"]["replies"][0]
    at = next(at for at, row in enumerate(ROWS) if row["messages"][0]["content"] == shown["question"])
    for side, replies in (("baseline", expected), ("quantized", near)):
        whole = shown["shared"] + shown[side]["token"] + shown[side]["rest"]
        assert whole.startswith(TOKENIZER.decode(replies[at], skip_special_tokens=True))
    printed = " ".join(cli("report", "results/suite", "--show", 1).output.split())
    assert "part soonest" in printed
    assert "fails to stop in 100" in printed
    assert ROWS[at]["messages"][0]["content"] not in Path("results/suite/results.json").read_text()


def test_tool_calls_are_sent_in_the_form_of_the_api():
    from qbench.backends.server.openai import _with_calls_as_text

    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]}
    _, called, result = _with_calls_as_text([*turns("Sum?"), call, {"role": "tool", "content": "1"}])
    assert called["tool_calls"][0]["function"] == {"name": "add", "arguments": '{"a": 1}'}
    assert result["tool_call_id"] == called["tool_calls"][0]["id"]


_MOCK_URL = {}


def _served_talker(folder):
    return str(save(talker(), folder))


@pytest.fixture(scope="module")
def _conforming_server():
    with serving(MockServer(logits_of(talker(0.001)), TOKENIZER, (STOP,), seconds=(0.001, 0.02))) as mock:
        _MOCK_URL["url"] = mock.url
        yield


test_conformance = pytest.mark.usefixtures("_conforming_server")(
    backend_conformance("server", _MOCK_URL, _served_talker)
)


def assert_timed(cell):
    for name in ("ttft_ms", "decode_tps", "ttft_ms@2", "decode_tps@2"):
        assert (cell.value(name) or 0) > 0, cell.metrics[name].reason


@pytest.mark.slow
def test_llama_server(project, monkeypatch):
    same, near = as_gguf(talker(), "same"), as_gguf(talker(0.05), "near")
    exact = "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"
    # Its own defaults sample and penalize, which must not show.
    sampling = "--temp", 1.5, "--top-k", 3, "--repeat-penalty", 2
    with llama_server(same, *exact, *sampling) as one, llama_server(near, *exact, "--chat-template", "gemma") as other:
        cells = run({"same": one, "near": other}, FIDELITY, SPEED, '[tasks]\nnames = ["builtin_cloze"]\nlimit = 2')
    same, near = cells["same"], cells["near"]
    assert same.protocol["server"].items() >= {"software": "llama-server", "logprobs": "generated tokens"}.items()
    assert same.value("kl_topk") < 1e-5
    assert [same.value(name) for name in ("reply_agreement", "template_agreement", "unfinished_replies")] == [1, 1, 0]
    bound = plain_kl_topk(scored_logits(talker()), scored_logits(talker(0.05)), 20).mean()
    assert near.value("kl_topk") == pytest.approx(bound, rel=0.01)
    assert near.value("template_agreement") == 0
    assert same.value("perplexity") is same.value("builtin_cloze.acc") is None  # it ignores `echo`
    assert_timed(same)


@pytest.mark.slow
def test_llama_server_beside_a_gguf_reference_whose_replies_are_not_utf8(project):
    require_llama_cpp_python()
    reference = as_gguf(chat_model(), "bytes")
    with llama_server(reference) as one, llama_server(quantized := llama_quantized(reference, "q4_0")) as other:
        tables = f"[scheme.file]\nfile = '{quantized.name}'", served_table(one, "same"), served_table(other, "q4")
        write_records("chats.jsonl", ROWS[:4])
        fidelity = "[fidelity]\ntext = 'chats.jsonl'\ntokens = 128\n"
        suite = write_suite(project, *tables, fidelity, SPEED, models=["bytes.gguf"], schemes=["file", "same", "q4"])
        _, file, same, q4 = qbench.run(suite).cells
    assert 0.1 * file.value("kl") < q4.value("kl_topk") < file.value("kl")
    assert same.value("kl_topk") < 1e-4
    assert same.value("reply_agreement") >= 0.75 > q4.value("reply_agreement")
    assert_timed(same)


@pytest.mark.slow
def test_ollama(project):
    same, near = as_gguf(talker(), "same"), as_gguf(talker(0.05), "near")
    modelfiles = {"same": f'FROM {same}\nTEMPLATE """{GO_CHATML}"""', "near": f"FROM {near}"}
    # Ollama cannot be told to go on past a reply's end, and a tiny model's tokens would all come at once.
    slow = as_gguf(chat_model(hidden_size=512, intermediate_size=2048), "slow")
    with ollama(project, modelfiles | {"slow": f"FROM {slow}"}) as url:
        cells = run(dict.fromkeys(modelfiles, url), FIDELITY, served_model={name: name for name in modelfiles})
        assert_timed(run({"slow": url}, SPEED, served_model={"slow": "slow"})["slow"])
    same, near = cells["same"], cells["near"]
    assert same.protocol["server"].items() >= {"software": "Ollama", "logprobs": "generated tokens"}.items()
    assert same.value("kl_topk") < 1e-4
    assert same.value("reply_agreement") >= 0.75  # its cache is in float16
    assert same.value("template_agreement") == 1
    bound = plain_kl_topk(scored_logits(talker()), scored_logits(talker(0.05)), 20).mean()
    assert 0.8 * bound < near.value("kl_topk") < 1.05 * bound
    assert near.value("template_agreement") == 0  # it did not recognize the file's template, and said nothing
    assert same.value("perplexity") is None
