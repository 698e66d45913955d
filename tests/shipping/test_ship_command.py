"""`qbench ship` from end to end, on tiny models."""

import json
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

import qbench
import vllm_rules
from chat_models import chat_model, chat_tokenizer, conversations, write_records
from converter_models import family_model
from exported import loaded
from gguf_models import run_llama
from llama_cpp_reference import llama_program
from llama_cpp_runner import llama_logits
from qbench.data.python_docs import calibration_text
from qbench_kernels.errors import QbenchError
from suite_files import language_model, save_checkpoint, stored_cells
from worker_requests import record_requests

SIZE = 110_000
QUICK = ("--method", "gptq", "--tokens", 512, "--held-out-tokens", 256)
SHIP = ("ship", "tiny", "--size", SIZE, "--data", "text.txt", "-o", "out.gguf")


@pytest.fixture(autouse=True)
def _in_a_project(project):
    Path("text.txt").write_text(calibration_text()[:6000], encoding="utf-8")


@pytest.fixture
def _no_trial_runs(monkeypatch):
    """As when a model is large enough to leave no time for them."""
    monkeypatch.setattr("qbench.shipping.plan._RUNS", ())


def left_in(folder=Path()):
    return sorted(path.name for path in folder.iterdir())


def kl_between(expected, found):
    """From the logits of each window."""
    p, q = (
        torch.cat([torch.as_tensor(part)[:-1] for part in one]).double().log_softmax(-1) for one in (expected, found)
    )
    return float((p.exp() * (p - q)).sum(-1).mean())


def held_out_windows(stem):
    section = tomllib.loads(Path(f"{stem}.recipe.toml").read_text())["fidelity"]
    ids = AutoTokenizer.from_pretrained("tiny").encode(Path(section["text"]).read_text())[: section["tokens"]]
    return torch.tensor(ids).view(-1, section["context"])


def made_again(cli, stem):
    """Runs the command in the recipe."""
    command = re.search(r"^#\s+qbench (export .*)", Path(f"{stem}.recipe.toml").read_text(), re.MULTILINE)[1]
    done = cli(*shlex.split(command))
    assert done.code == 0, done.output


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("--bits", 4), "exactly one budget"),
        (("-o", "out"), "does not say what to write"),
        (("-o", "nowhere/out.gguf"), "the folder nowhere does not exist"),
        (("-o", "text.txt", "--to", "gguf"), "would overwrite the input"),
        (("-o", "tiny", "--to", "compressed-tensors"), "would overwrite the input"),
        (("-o", "link.gguf"), "link.gguf"),
        (("-o", "taken.gguf"), "it already exists"),
        (("-o", "own.gguf"), "own.recipe.toml exists, and `qbench ship` did not write it"),
        (("--to", "compressed-tensors"), "-o names a file of gguf"),
        (("--to", "guf"), 'Did you mean "gguf"'),
        (("--time", "30"), "Give it a unit"),
        (("--memory", "lots"), "--memory"),
        (("--method", "gtpq"), "--method"),
        (("--method", "hadamard+gptq"), "an export cannot ask of a loader"),
        (("--data", "missing.txt"), "--data: no such file"),
        (("--data", "short.txt"), "Give more data"),
        (("--held-out", "text.txt"), "it is the same as --data"),
        (("-c", 4096), "--context: the model holds only 128 tokens"),
        (("--size", 5000), "The nearest budget that can is --size"),
    ],
)
def test_bad_input_is_refused_before_any_work(cli, monkeypatch, change, message):
    Path("short.txt").write_text("Far too short a text.")
    Path("taken.gguf").write_bytes(b"GGUF of somebody's")
    Path("own.recipe.toml").write_text("models = []")
    Path("link.gguf").symlink_to("tiny/model.safetensors")
    requests, before = record_requests(monkeypatch), left_in()
    done = cli(*SHIP, *change)
    assert done.code == 4, done.output
    assert message in done.output
    assert "--formats" not in done.output
    assert left_in() == before
    assert not {"speed", "costs", "write"} & {one.name for one in requests}


def test_an_architecture_with_no_gguf_form_is_refused(cli):
    save_checkpoint("other", language_model("bloom"))
    done = cli("ship", "other", *SHIP[2:])
    assert done.code == 4
    assert "bloom" in done.output
    assert not Path("out.gguf").exists()


def test_errors_from_python_name_its_arguments():
    with pytest.raises(QbenchError, match=r"^held_out: it is the same as data\."):
        qbench.ship("tiny", "out.gguf", bits=5, data="text.txt", held_out="text.txt")


@pytest.mark.slow
@pytest.mark.usefixtures("_no_trial_runs")
def test_a_file_fills_its_size_and_its_figures_are_those_of_llama_cpp(cli, monkeypatch):
    requests = record_requests(monkeypatch)
    done = cli(*SHIP, *QUICK)
    assert done.code == 0, done.output
    assert 0.99 * SIZE <= Path("out.gguf").stat().st_size <= SIZE
    assert f"({Path('out.gguf').stat().st_size:,} bytes of 110,000), KL" in done.output
    assert [one.name for one in requests].count("write") == 1
    assert not [
        one for one in requests if one.artifact and one.artifact.scheme and one.artifact.scheme.method == "gptq"
    ]
    assert [name for name in left_in() if name not in ("tiny", "text.txt")] == [
        *("out.calibration.txt", "out.card.md", "out.gguf", "out.held-out.txt", "out.recipe.toml", "out.results")
    ]

    cells, windows = stored_cells("out.results"), held_out_windows("out")
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained("tiny")(windows).logits
    in_llama = kl_between(expected, [llama_logits("out.gguf", one.tolist()) for one in windows])
    own = cells.pop("tiny::shipped")["metrics"]["kl"]["value"]
    assert own == pytest.approx(in_llama, rel=0.25)  # llama.cpp also rounds activations
    assert all(own < cell["metrics"]["kl"]["value"] for name, cell in cells.items() if "baseline" not in name)

    # The stock mix's size is llama-quantize's, but for what it records of the imatrix.
    name, stated = re.search(r"the stock (\w+) \(([\d.]+) kB", done.output).groups()
    assert cli("gguf", "convert", "tiny", "-o", "f32.gguf").code == 0
    run_llama("llama-quantize", "f32.gguf", "stock.gguf", name, 1)
    assert Path("stock.gguf").stat().st_size / 1000 == pytest.approx(float(stated), abs=0.06)

    made_again(cli, "out")
    assert Path("again.gguf").read_bytes() == Path("out.gguf").read_bytes()

    requests.clear()
    assert cli(*SHIP, *QUICK).code == 0
    assert not requests
    assert "it already exists" in cli(*SHIP, *QUICK, "--size", SIZE + 1).output


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_chat_model_answers_its_own_prompts_and_chats_in_llama_cpp(project):
    chat_model().save_pretrained("chat")
    chat_tokenizer().save_pretrained("chat")
    Path("chat/README.md").write_text("---\nlicense: apache-2.0\n---\n# A model")
    shipment = qbench.ship(project / "chat", "<b>.gguf", bits=6, time="10m", tokens=512, held_out_tokens=512)
    assert 5.94 <= shipment.shipped.cell.value("bits_per_weight") <= 6
    assert shipment.kl == shipment.results.cells[1].value("kl") > 0

    def prompts(name):
        return {json.dumps(json.loads(line)["messages"][:-1]) for line in Path(name).read_text().splitlines()}

    assert prompts("<b>.calibration.jsonl").isdisjoint(prompts("<b>.held-out.jsonl"))
    _, front, body = shipment.card.read_text().split("---\n", 2)
    assert yaml.safe_load(front)["license"] == "apache-2.0"
    assert "# &lt;b&gt;.gguf" in body
    assert str(project.parent) not in body
    assert "the model's own replies" in body

    command = [llama_program("llama-cli"), "-m", "<b>.gguf", "-p", "Hello", "-n", "8", "-t", "1", "--single-turn"]
    command += ["--grammar", "root ::= [a-z ]+"]  # random weights would write bytes that are no UTF-8
    chat = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=120, check=False)
    assert chat.returncode == 0, chat.stderr[-1500:]
    assert b"Generation" in chat.stdout


@pytest.mark.slow
def test_a_mixture_of_experts_is_scored_by_category_and_its_card_holds_none_of_the_data(cli):
    family_model("granitemoe", vocab_size=len(chat_tokenizer())).save_pretrained("moe")
    chat_tokenizer().save_pretrained("moe")
    rows = conversations(60)
    done = cli(
        "ship", "moe", "--size", "200kB", "--data", write_records("private.jsonl", rows), "-o", "moe.gguf", *QUICK
    )
    assert done.code == 0, done.output
    assert 198_000 <= Path("moe.gguf").stat().st_size <= 200_000
    card = Path("moe.card.md").read_text()
    assert all(f"KL on {name}" in text for name in ("code", "prose") for text in (done.output, card))
    said = [turn["content"] for row in rows for turn in row["messages"]]
    assert "private" not in card
    assert not any(one in card for one in said)
    assert torch.as_tensor(llama_logits("moe.gguf", [1, 5, 9])).isfinite().all()


@pytest.mark.slow
def test_a_folder_keeps_to_its_size_and_to_vllms_rules(cli):
    save_checkpoint("tiny", language_model(hidden_size=128, intermediate_size=256).bfloat16())
    size = 450_000
    done = cli(*SHIP, *QUICK, "--size", size, "--to", "compressed-tensors", "-o", "out")
    assert done.code == 0, done.output
    assert 0.99 * size <= sum(file.stat().st_size for file in Path("out").iterdir()) <= size
    original, windows = AutoModelForCausalLM.from_pretrained("tiny", dtype=torch.float32), held_out_windows("out")
    shapes = {name: one.weight.shape for name, one in original.named_modules() if isinstance(one, torch.nn.Linear)}
    vllm_rules.check_config(json.loads(Path("out/config.json").read_text())["quantization_config"], shapes)
    with torch.no_grad():
        found = kl_between(original(windows).logits, loaded("out", dtype=torch.float32)(windows).logits)
    assert stored_cells("out.results")["tiny::shipped"]["metrics"]["kl"]["value"] == pytest.approx(found, rel=0.02)
    made_again(cli, "out")
    assert all((Path("again") / file.name).read_bytes() == file.read_bytes() for file in Path("out").iterdir())


@pytest.mark.slow
def test_a_limit_on_kl_is_met_on_data_that_no_earlier_try_was_scored_on(cli):
    Path("text.txt").write_text(calibration_text()[:20_000], encoding="utf-8")
    done = cli("ship", "tiny", "--max-kl", 0.003, *SHIP[4:], *QUICK)
    assert done.code == 0, done.output
    kl = stored_cells("out.results")["tiny::shipped"]["metrics"]["kl"]
    assert 0.0005 < kl["value"] < kl["high"] <= 0.003


@pytest.mark.slow
def test_trial_runs_replace_a_poor_choice_with_a_stock_mix_under_the_same_method(cli, monkeypatch):
    from qbench.search.choosing import Chooser

    def poor(self, *sizes, floor=None):
        return allocate(self, *sizes, floor=floor) if floor else self.allocate_within_kl(1e9)  # the smallest

    allocate = Chooser.allocate
    monkeypatch.setattr(Chooser, "allocate", poor)
    done = cli(*SHIP, *QUICK)
    assert done.code == 0, done.output
    assert "measured better than the search's own choice" in done.output
    assert tomllib.loads(Path("out.recipe.toml").read_text())["scheme"]["shipped"]["method"] == "gptq"
    assert 0.99 * SIZE <= Path("out.gguf").stat().st_size <= SIZE


@pytest.mark.slow
@pytest.mark.usefixtures("_no_trial_runs")
def test_a_stock_mix_that_fits_and_measures_better_is_shipped_instead(cli, monkeypatch):
    from qbench.search.choosing import Chooser

    monkeypatch.setattr(Chooser, "allocate", lambda self, *_: self.allocate_within_kl(1e9))  # the smallest
    done = cli(*SHIP, *QUICK)
    assert done.code == 0, done.output
    assert "The output is the stock" in done.output
    kls = [
        cell["metrics"]["kl"]["value"] for name, cell in stored_cells("out.results").items() if "baseline" not in name
    ]
    assert kls[0] == pytest.approx(kls[1], rel=1e-4)
    assert Path("out.gguf").stat().st_size <= SIZE
    made_again(cli, "out")
    assert Path("again.gguf").read_bytes() == Path("out.gguf").read_bytes()
