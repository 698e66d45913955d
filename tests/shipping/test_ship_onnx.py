"""`qbench ship` and `qbench search` for classifiers and embedders, on tiny models."""

import json
import random
import shlex
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from scipy import special

import qbench
from onnx_graphs import run
from qbench.data.python_docs import evaluation_text
from qbench.search.items.formats import Dealt, Speed
from qbench.shipping.onnx_plan import ItemsPlanner
from suite_files import tiny_tokenizer
from workload_files import pictures, save_bert, save_resnet

WORDS = evaluation_text().split()
TEXTS = list(dict.fromkeys(" ".join(WORDS[7 * index :][: 4 + index % 2]) for index in range(90)))


@pytest.fixture(autouse=True)
def _in_a_project(project):
    Path("texts.jsonl").write_text("".join(json.dumps({"id": "a", "review": one}) + "\n" for one in TEXTS))


def held_out(recipe, items):
    """The items that a recipe scores: after those that calibrate, the first part of the shuffled ones."""
    data, order = tomllib.loads(Path(recipe).read_text())["models"][0]["data"], list(items)
    random.Random(0).shuffle(order)
    return order[data["calibration_items"] + (data["part"] - 1) * data["limit"] :][: data["limit"]]


def outputs(model, file, texts):
    """The float model's first output for each text, and that of the file in stock ONNX Runtime."""
    for text in texts:
        inputs = {
            name: tiny_tokenizer("added")(text, return_tensors="pt")[name] for name in ("input_ids", "attention_mask")
        }
        with torch.no_grad():
            yield (
                model(**inputs)[0][0].numpy(),
                run(file, True, **{name: one.numpy() for name, one in inputs.items()})[0],
            )


@pytest.mark.slow
def test_an_embedder_is_shipped_within_its_size_and_its_recipe_makes_it_again(cli):
    model, size = save_bert("bert", hf.BertModel), 110_000
    Path("out").mkdir()
    with pytest.warns(UserWarning, match='the texts are those of "review"'):
        shipment = qbench.ship("bert", "out/m.onnx", size=size, data="texts.jsonl")
    assert 0.99 * size <= Path("out/m.onnx").stat().st_size == shipment.nbytes <= size
    pairs = [[one.mean(0) for one in pair] for pair in outputs(model, "out/m.onnx", held_out(shipment.recipe, TEXTS))]
    distance = 1 - np.mean([a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs])
    assert shipment.divergence.value(shipment.shipped.cell) == pytest.approx(distance, rel=0.01)
    for stock in shipment.stock:
        assert 0 <= stock.nbytes - stock.cell.value("file_bytes") < 64
    assert distance < shipment.divergence.value(min(shipment.stock, key=lambda one: one.nbytes).cell)
    card = shipment.card.read_text()
    assert all(words in card for words in ("cosine distance", "feature-extraction", "InferenceSession('m.onnx')"))
    assert "texts.jsonl" not in card

    assert cli("export", "bert", f"{shipment.recipe}::shipped", "--to", "onnx", "-o", "again.onnx").code == 0
    assert Path("again.onnx").read_bytes() == Path("out/m.onnx").read_bytes()


@pytest.mark.slow
def test_an_image_classifier_is_shipped_from_a_folder_whose_classes_are_not_its_own(cli):
    model, files = save_resnet(), []
    for index, picture in enumerate(pictures(40)):
        (file := Path("photos", ("cats", "dogs")[index % 2], f"{index:02}.png")).parent.mkdir(
            parents=True, exist_ok=True
        )
        picture.save(file)
        files.append((file, picture))
    done = cli("ship", "resnet", "--max-kl", 0.001, "--data", "photos", "--method", "gptq", "-o", "m.onnx")
    assert done.code == 0, done.output
    assert "the labels do not fit the model" in done.output.lower()
    images = [picture for _, picture in held_out("m.recipe.toml", sorted(files))]
    pixels = hf.ViTImageProcessorPil.from_pretrained("resnet")(images, return_tensors="pt")["pixel_values"]
    both = model(pixels).logits.detach().numpy(), run("m.onnx", True, pixel_values=pixels.numpy())
    kl = special.rel_entr(*(special.softmax(one.astype(float), 1) for one in both)).sum(1).mean()
    cells = {cell["scheme"]: cell for cell in json.loads(Path("m.results/results.json").read_text())["cells"]}
    assert cells["shipped"]["metrics"]["kl"]["value"] == pytest.approx(kl, rel=0.02)
    assert kl < 0.001


@pytest.mark.slow
def test_a_search_holds_a_classifier_to_its_kl_and_its_commands_run(cli):
    model = save_bert("bert", num_labels=3)
    done = cli("search", "bert", "--max-kl", 0.01, "--data", "texts.jsonl", "--runs", 0, "--no-compare")
    assert done.code == 0, done.output
    for command in (line for line in done.output.splitlines() if line.startswith("  qbench ")):
        assert cli(*shlex.split(command)[1:]).code == 0
    pairs = outputs(model, "model-searched.onnx", held_out("recipe.toml", TEXTS))
    kl = np.mean([special.rel_entr(*(special.softmax(one.astype(float)) for one in pair)).sum() for pair in pairs])
    found = json.loads(Path("recipe.json").read_text())["measured"]["searched"]
    assert found["kl"]["value"] == pytest.approx(kl, rel=0.02)
    assert kl < 0.01
    assert kl / 4 < found["estimated_kl"] < 4 * kl


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "arguments", "words"),
    [
        ("tiny", "--data texts.jsonl", "this model generates text"),
        ("masked", "--data texts.jsonl", "add --workload embeddings"),
        ("bert", "", "--data: name a file, a folder or a data set of texts"),
        ("bert", "--data text.jsonl", "--data: no such file or folder: text.jsonl"),
        ("bert", "--data few.txt", "it has 2 different texts, which are too few"),
        ("bert", """--data '{dataset="texts.jsonl", limits=3}'""", "--data: limits: extra inputs"),
        ("bert", "--data texts.jsonl --tokens 99", "--tokens is for language models"),
        ("bert", "--data texts.jsonl --method hadamard+gptq", "only a way of rounding"),
        ("bert", "--data texts.jsonl --memory 900MB", "searched whole"),
        ("bert", "--data texts.jsonl", "cannot be met"),
        ("bert", "--data texts.jsonl --size 1GB", "the float model's file takes only"),
    ],
)
def test_what_cannot_be_shipped_is_refused_and_leaves_nothing(cli, model, arguments, words):
    save_bert(model, hf.BertForMaskedLM if model == "masked" else hf.BertModel) if model != "tiny" else None
    Path("few.txt").write_text("one\ntwo\n" * 20)
    done = cli("ship", model, "--size", "20KB", "-o", "m.onnx", *shlex.split(arguments))
    assert (done.code, words in done.output) == (4, True), done.output
    assert not list(Path().glob("m.*"))


def test_less_time_or_memory_gives_a_cheaper_plan_that_still_fits():
    dealt, room = Dealt({"calibration_items": 128, "limit": 256}, 2, [], [], 25_000_000, []), 8 << 30
    planner = ItemsPlanner(dealt, Speed(0.1, 0.5, 10, input_bytes=80 << 20))
    plans = {seconds: planner.best(seconds, room) for seconds in (3600, 700, 400, 200, 120)}
    assert all(plan.total <= seconds for seconds, plan in plans.items())
    assert (plans[3600].method, plans[3600].tokens, plans[3600].scored) == ("yaqa", 128, 256)
    assert plans[120].method == "rtn"
    assert planner.best(1, room).total <= plans[120].total
    tight = planner.best(3600, 1 << 30)
    assert (tight.method, tight.tokens, len(tight.notices)) == ("gptq", 128, 1)
    assert planner.best(200, room, "qronos").method == "qronos"
