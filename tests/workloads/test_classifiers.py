"""Image and text classifiers in suites, beside the same figures worked out in plain torch."""

import copy
import json
import re
from pathlib import Path

import datasets
import pandas as pd
import pytest
import torch
import transformers as hf

import qbench
from suite_files import FIDELITY, tiny_tokenizer, write_suite
from tiny_models import decoded_twin
from worker_requests import record_requests
from workload_files import ITEMS, RESNET, TIMED, entry, pictures, pixels, save_bert, save_pictures, save_rows, texts

pytestmark = pytest.mark.slow


def cells_of(*sections, **suite):
    results = qbench.run(write_suite(".", *sections, **suite))
    assert [cell.reason for cell in results.cells if cell.status == "error"] == []
    return {cell.scheme: cell for cell in results.cells}


def twin(model, scheme):
    packed = copy.deepcopy(model)
    return decoded_twin(copy.deepcopy(model), packed, qbench.quantize(packed, scheme))


@torch.no_grad()
def test_image_figures_are_those_of_the_decoded_weights(resnet):
    cells = cells_of(TIMED, models=[RESNET], schemes=["int3"])
    floats, own = resnet(pixels()).logits, twin(resnet, "int3")(pixels()).logits
    labels = torch.tensor(pd.read_parquet("pictures/test.parquet")["label"].tolist())
    right, was_right = own.argmax(1) == labels, floats.argmax(1) == labels
    expected = {
        "kl": (floats.softmax(1) * (floats.log_softmax(1) - own.log_softmax(1))).sum(1).mean(),
        "top1_agreement": (own.argmax(1) == floats.argmax(1)).double().mean(),
        "pictures.acc": right.double().mean(),
        "pictures.acc_top5": (own.topk(5).indices == labels[:, None]).any(1).double().mean(),
        "pictures.flips": (right != was_right).double().mean(),
    }
    assert 0 < expected["pictures.flips"] < 1
    for name, value in expected.items():
        metric = cells["int3"].metrics[name]
        assert metric.value == pytest.approx(float(value), rel=1e-3), name
        assert metric.low <= metric.value <= metric.high
    assert [cells["baseline"].value(f"pictures.{name}") for name in ("acc", "acc_top5")] == [26 / 40, 36 / 40]
    assert cells["baseline"].value("kl") == 0
    timed = cells["int3"]
    assert timed.value("items_per_second") == pytest.approx(1000 / timed.value("latency_ms"))
    assert timed.metrics["forward_speedup"].low > 0
    assert not {"decode_tps", "perplexity", "decode_bandwidth"} & timed.metrics.keys()
    page = Path("results/suite/report.md").read_text()
    assert "images a second" in page
    assert "Decoding" not in page
    assert "decode speed" not in page


@torch.no_grad()
def test_texts_of_any_length_score_as_they_do_alone(project):
    model, sentences = save_bert("bert"), [*texts(), "long " * 200]
    ids = [tiny_tokenizer("added")(one, truncation=True, max_length=64, return_tensors="pt") for one in sentences]
    floats, own = (torch.cat([one(**item).logits for item in ids]) for one in (model, twin(model, "int4")))
    save_rows("reviews", sentence=sentences, label=floats.argmax(1).tolist())
    bert = entry("./bert", "text-classification", "{ dataset = 'reviews', column = 'sentence' }")
    cells = cells_of(models=[bert], schemes=["int4"])
    assert cells["baseline"].value("reviews.acc") == 1
    kl = (floats.softmax(1) * (floats.log_softmax(1) - own.log_softmax(1))).sum(1)
    assert cells["int4"].samples.fidelity.kl == pytest.approx(kl.tolist(), rel=0.02, abs=1e-6)


@pytest.mark.parametrize("label2id", [None, {"GOOD": 1, "BAD": 0}])
def test_labels_follow_the_models_class_names(project, label2id):
    model = save_bert("bert", label2id=label2id, id2label={0: "GOOD", 1: "BAD"})
    answers = [int(model(**tiny_tokenizer("added")(one, return_tensors="pt")).logits.argmax()) for one in texts()]
    rows = datasets.Dataset.from_dict({"text": texts(), "label": [1 - one for one in answers]})
    rows.cast_column("label", datasets.ClassLabel(names=["bad", "good"])).to_parquet("numbered/test.parquet")
    save_rows("named", text=texts(), label=[("good", "bad")[one] for one in answers])
    for name in ("numbered", "named"):
        cells = cells_of(models=[entry("./bert", "text-classification", f"'{name}'")])
        assert cells["baseline"].value(f"{name}.acc") == 1


def test_without_its_data_set_a_model_still_has_size_error_speed_and_memory(resnet, cli):
    write_suite(".", TIMED, models=[entry("./resnet", "image-classification", "'org/absent'")])
    done = cli("run", "suite.toml")
    assert done.code == 0, done.output
    assert "--data-dir" in done.output
    metrics = json.loads(Path("results/suite/results.json").read_text())["cells"][1]["metrics"]
    assert all(
        metrics[name]["value"] for name in ("weight_bytes", "weight_mse", "items_per_second", "peak_memory_bytes")
    )
    assert metrics["absent.acc"]["value"] is None
    write_suite(
        ".",
        "[[gates]]\nmetric = 'absent.acc'\nmin = 0",
        models=[entry("./resnet", "image-classification", "'org/absent'")],
    )
    assert cli("run", "suite.toml").code == 1


def test_without_labels_there_is_still_kl(resnet):
    pd.read_parquet("pictures/test.parquet")[["image"]].to_parquet("pictures/test.parquet")
    cell = cells_of(models=[RESNET])["int8"]
    assert cell.value("kl") > 0
    assert "no labels" in cell.metrics["pictures.acc"].reason


def test_only_what_changed_is_measured_again(resnet, measured):
    static = "[scheme.static]\nweights = 'int8'\nactivations = 'int8:static'\n"
    model = entry("./resnet", "image-classification", "{ dataset = 'pictures', calibration_split = 'train' }")
    save_pictures([0] * 8, split="train", seed=1)
    before = cells_of(static, models=[model], schemes=["int8", "static"])
    assert before["static"].protocol["calibration"]["items"] == 8
    measured.clear()
    cells_of(static, models=[model], schemes=["int8", "static"])
    assert measured == []
    save_pictures([0] * ITEMS)
    after = cells_of(static, models=[model], schemes=["int8", "static"])
    assert ("resnet::int8", "weights") not in measured
    assert after["int8"].value("pictures.acc") != before["int8"].value("pictures.acc")
    hf.ViTImageProcessorPil(size={"height": 24, "width": 24}).save_pretrained("resnet")
    assert cells_of(models=[model])["int8"].value("kl") != after["int8"].value("kl")


def test_items_that_calibrate_are_scored_in_no_cell(resnet):
    cells = cells_of("[scheme.gptq]\nweights = 'int4'\nmethod = 'gptq'", models=[RESNET], schemes=["gptq"])
    assert cells["gptq"].protocol["calibration"]["items"] == 10
    assert [len(cell.samples.fidelity.kl) for cell in cells.values()] == [30, 30]
    assert any("calibration_split" in notice for notice in cells["gptq"].notices)


@torch.no_grad()
def test_a_multi_label_classifier_is_read_by_sigmoids(project):
    model = save_bert("bert", num_labels=4, problem_type="multi_label_classification")
    ids = [tiny_tokenizer("added")(one, return_tensors="pt") for one in texts()]
    floats, own = (torch.cat([one(**item).logits for item in ids]).double() for one in (model, twin(model, "int3")))
    save_rows("posts", text=texts(), labels=[row.nonzero().flatten().tolist() for row in floats > 0])
    cells = cells_of(models=[entry("./bert", "text-classification", "'posts'")], schemes=["int3"])
    kl = torch.distributions.kl_divergence(*(torch.distributions.Bernoulli(logits=one) for one in (floats, own)))
    same = float(((floats > 0) == (own > 0)).all(1).double().mean())
    assert 0 < same < 1
    assert cells["int3"].value("kl") == pytest.approx(float(kl.sum(1).mean()), rel=1e-3)
    assert [cells["int3"].value(name) for name in ("top1_agreement", "posts.acc")] == pytest.approx([same, same])
    assert cells["baseline"].value("posts.acc") == 1


def test_reading_calibration_data_is_in_no_peak(resnet, monkeypatch):
    requests = record_requests(monkeypatch)
    static = "[scheme.static]\nweights = 'int8'\nactivations = 'int8:static'\n"
    cells = cells_of(TIMED, static, models=[RESNET], schemes=["int8-w8a8", "static"])
    assert cells["static"].value("peak_memory_bytes") < cells["int8-w8a8"].value("peak_memory_bytes") + 30e6
    readers, measured = (
        {one.worker for one in requests if one.name == name} for name in ("calibration_batches", "peak_memory")
    )
    assert (len(readers), len(measured), readers & measured) == (1, 3, set())


def test_rows_with_different_processors_are_not_ranked_together(resnet, cli):
    for side in (16, 24):
        hf.ViTImageProcessorPil(size={"height": side, "width": side}).save_pretrained("sizes")
        write_suite(".", models=[entry("./resnet", "image-classification", "'pictures'", processor="'sizes'")])
        assert cli("run", "suite.toml", "--out", f"at{side}").code == 0
    assert cli("leaderboard", "at16", "at24", "--out", "site").code == 0
    assert len(set(re.findall(r"processor [0-9a-f]{8}", Path("site/leaderboard.json").read_text()))) == 2


def test_gates_catch_a_regression_and_name_the_setting_that_would_decide(resnet, cli):
    gates = "[[gates]]\nmetric = 'kl'\nmax_regression = '50%'\n[[gates]]\nmetric = 'forward_speedup'\nmin = 0.001\n"
    write_suite(".", TIMED, "[scheme.ours]\nweights = 'int8'", gates, models=[RESNET], schemes=["ours"])
    assert cli("run", "suite.toml", "--out", "before", "--first-baseline").code == 0
    assert cli("run", "suite.toml", "--baseline", "before").code == 0
    write_suite(".", TIMED, "[scheme.ours]\nweights = 'int3'", gates, models=[RESNET], schemes=["ours"])
    assert cli("run", "suite.toml", "--baseline", "before").code == 1
    cell = cells_of("[[gates]]\nmetric = 'top1_agreement'\nmin = 0.95", models=[RESNET])["int8"]
    assert cell.status == "inconclusive"
    assert "on 40 items" in cell.reason
    assert "raise data.limit" in cell.reason


def test_a_suite_may_mix_workloads_and_its_leaderboard_reproduces(resnet, cli):
    write_suite(".", FIDELITY, TIMED, models=["./tiny", RESNET])
    assert cli("run", "suite.toml").code == 0
    assert cli("leaderboard", "results/suite", "--out", "site").code == 0
    rows = pd.read_csv("site/leaderboard.csv").set_index(["model", "scheme"])
    assert rows.loc["resnet", "int8"]["forward_speedup"] > 0
    assert rows.loc["tiny", "int8"]["decode_speedup"] > 0
    command = next(
        row["command"]
        for row in json.loads(Path("site/leaderboard.json").read_text())["rows"]
        if (row["model"], row["scheme"]) == ("resnet", "int8")
    )
    Path("again.toml").write_text(command.partition("\n")[2].rpartition("\nSUITE\n")[0])
    assert qbench.run("again.toml").cells[1].value("kl") == pytest.approx(rows.loc["resnet", "int8"]["kl"])


def test_torchao_quantizes_a_classifier(project):
    pytest.importorskip("torchao")
    save_bert("bert")
    save_rows("reviews", text=texts())
    bert, ao = entry("./bert", "text-classification", "'reviews'"), "[scheme.ao]\ntorchao = 'Int8WeightOnlyConfig'"
    cells = cells_of(ao, models=[bert], schemes=["int8", "ao"])
    assert 0.2 < cells["ao"].value("kl") / cells["int8"].value("kl") < 5


def test_a_folder_of_images_and_a_csv_file_are_data(resnet):
    labels = pd.read_parquet("pictures/test.parquet")["label"]
    for index, (picture, label) in enumerate(zip(pictures(), labels, strict=True)):
        (folder := Path(f"photos/test/{label}")).mkdir(parents=True, exist_ok=True)
        picture.save(folder / f"{index}.png")
    save_bert("bert")
    Path("table").mkdir()
    pd.DataFrame({"text": texts(), "label": [0, 1] * 20}).to_csv("table/test.csv", index=False, encoding="utf-8-sig")
    models = [entry("./resnet", "image-classification", "'photos'"), entry("./bert", "text-classification", "'table'")]
    photos, _, _, table = qbench.run(write_suite(".", models=models)).cells
    assert photos.value("photos.acc") == 26 / 40
    assert len(table.samples.tasks["table"].scores["acc"].items) == 40
