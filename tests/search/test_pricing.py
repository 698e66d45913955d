"""The estimates against the KL that is measured when just those weights are packed, and their correction."""

import itertools
import random

import pytest
import torch

import qbench
from gguf_models import WIDE
from qbench.artifacts.models import ModelRef
from qbench.backends.torch.loading.room import Room
from qbench.data.python_docs import calibration_text, evaluation_text
from qbench.search import correcting, pricing
from qbench.search.allocation import Option
from qbench.search.passes import Passes
from qbench.search.space import Candidate, Texts, parse_settings
from qbench.search.worker import SensitivityWorker
from suite_files import language_model, save_checkpoint, tiny_tokenizer

TOKENS, CONTEXT = 1024, 64


def prices(folder, method, formats="int3,int5", memory=None):
    worker = SensitivityWorker(ModelRef("tiny", str(folder), folder), folder, "cpu", False, memory)
    texts = Texts(calibration_text()[:12000], calibration_text()[:12000], evaluation_text()[:6000], None)
    settings = parse_settings(formats, method, None)
    lengths = worker.lengths((texts.searched, texts.held_out), (TOKENS, TOKENS), CONTEXT, False)
    text = texts.calibration(lengths)
    later = worker.tuning(texts.searched, text, texts.held_out, lengths, False).scored
    tensors = worker.space(settings).tensors
    costs = worker.costs(tensors, settings, texts.searched, text, later, lengths, None, lambda _: None)
    return {(name, one.format): one.kl for name, own in costs.options.items() for one in own}


def correlated(architecture="llama"):
    """A few directions dominate its hidden states, as in a trained model, so that feedback has much to gain."""
    model = language_model(architecture, tie_word_embeddings=True).requires_grad_(False)
    table = model.get_input_embeddings().weight
    turn = torch.linalg.qr(torch.randn(64, 64, generator=torch.Generator().manual_seed(0)))[0]
    table.copy_(table * torch.logspace(0.5, -1.5, 64) @ turn)
    return model


@torch.no_grad()
def measured_kl(names, format, method, architecture):
    ids = torch.tensor(tiny_tokenizer().encode(calibration_text()[:12000])[: 2 * TOKENS]).view(2, -1, CONTEXT)
    model = correlated(architecture)
    wanted = model(ids[1]).logits.log_softmax(-1)
    scheme = {"rules": [{"match": name, "weights": format} for name in names]} | ({"method": method} if method else {})
    qbench.quantize(model, scheme, calibration=[ids[0]] if method else None)
    return float((wanted.exp() * (wanted - model(ids[1]).logits.log_softmax(-1))).sum(-1).mean())


@pytest.mark.parametrize(
    ("architecture", "method"),
    [
        ("llama", "gptq"),
        pytest.param("gpt2", "hadamard+gptq", marks=pytest.mark.slow),
        pytest.param("llama", "awq", marks=pytest.mark.slow),
        pytest.param("llama", "yaqa", marks=pytest.mark.slow),
    ],
)
def test_a_format_is_priced_as_the_method_leaves_it(tmp_path, architecture, method):
    folder = save_checkpoint(tmp_path / "model", correlated(architecture))
    found = prices(folder, method, "int5")
    parts = ("0.self_attn", "1.mlp") if architecture == "llama" else ("0.attn", "1.mlp")
    if method == "yaqa":  # one weight at a time, as no price tells how far later weights cancel its errors
        parts = "0.self_attn.q_proj", "0.self_attn.v_proj", "1.mlp.up_proj"
    for part in (*parts, *["embed"] * (method in ("gptq", "yaqa"))):  # the embedding is the head too
        names = [name for name, _ in found if part in name]
        kl = measured_kl(names, "int5", method, architecture)
        assert sum(found[name, "int5"] for name in names) == pytest.approx(kl, rel=0.35), part
        if part == "0.self_attn" and method == "gptq":
            assert measured_kl(names, "int5", None, architecture) > 2 * kl


@pytest.mark.parametrize(("architecture", "method"), [("mixtral", None), ("llama", "gptq")])
def test_a_sample_of_rows_gives_nearly_the_prices_of_all(tmp_path, monkeypatch, architecture, method):
    folder = save_checkpoint(tmp_path / "model", language_model(architecture))
    exact = prices(folder, method, "int4")
    monkeypatch.setattr(pricing, "_SAMPLED_WEIGHTS", 2048)
    monkeypatch.setattr(pricing, "_SAMPLED_MATRICES", 2)
    sampled = prices(folder, method, "int4")
    assert sampled != exact
    assert sampled == pytest.approx(exact, rel=0.3)
    assert sum(sampled.values()) == pytest.approx(sum(exact.values()), rel=0.08)


@pytest.mark.parametrize("method", [None, pytest.param("rotate+gptq", marks=pytest.mark.slow)])
def test_block_by_block_gives_the_same_prices(tmp_path, monkeypatch, method):
    folder = save_checkpoint(tmp_path / "model", correlated())
    whole = prices(folder, method, "int4")
    monkeypatch.setattr(Room, "fits", lambda *_: False)
    monkeypatch.setattr(Passes, "_free_bytes", lambda _: 400_000)
    assert prices(folder, method, "int4", memory=1 << 40) == pytest.approx(whole, rel=1e-3)


@pytest.mark.slow
def test_the_codebook_types_are_priced_in_the_order_of_their_sizes_even_for_experts_with_no_tokens(tmp_path):
    model = language_model("mixtral", **WIDE, num_hidden_layers=1).requires_grad_(False)
    model.model.layers[0].mlp.gate.weight.zero_()
    formats = "iq2_xxs", "iq2_s", "iq3_s", "q4_k"
    found = prices(save_checkpoint(tmp_path / "model", model), "gptq", ",".join(formats))
    for name in ("self_attn.v_proj.weight", "mlp.experts.down_proj"):
        kls = [found[f"model.layers.0.{name}", format] for format in formats]
        assert all(1.2 * less < more < 6 * less for more, less in itertools.pairwise(kls)), kls


def test_a_few_runs_find_the_factor_by_which_the_head_was_underestimated():
    seeded, roles = random.Random(0), {"head": "head"} | {f"h.{index}.up": "ffn_up" for index in range(8)}
    tensors = [Candidate(name, role, 800, False, [], {"3": 300, "5": 500}, []) for name, role in roles.items()]
    options = {name: [Option(300, 16 * (kl := seeded.uniform(1, 2)), "3"), Option(500, kl, "5")] for name in roles}

    def run(formats):
        kls = {name: options[name][format == "5"].kl for name, format in formats.items()}
        return formats, sum(kl * (3 if name == "head" else 0.5) for name, kl in kls.items())

    runs = [run(dict.fromkeys(roles, "3")), run(dict.fromkeys(roles, "5")), run({"head": "3"})]
    found = correcting.corrected(options, tensors, runs)
    formats, kl = run({name: seeded.choice("35") for name in roles})
    assert sum(found[name][format == "5"].kl for name, format in formats.items()) == pytest.approx(kl, rel=0.1)
    assert found["head"][1].kl == pytest.approx(3 * options["head"][1].kl, rel=0.1)
