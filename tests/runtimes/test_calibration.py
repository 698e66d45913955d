"""`[calibration]`, and the schemes that use it."""

import pytest

import qbench
from gguf_models import WIDE
from qbench.data import python_docs
from qbench.store.cache import Cache
from qbench.suite.load import load_suite
from qbench.workers.client import ProcessWorker
from runtime_suites import scheme_table
from suite_files import CLOZE, FIDELITY, language_model, save_checkpoint, tiny_tokenizer, write_suite

STEERED = scheme_table("steered", weights="q4_0", method="imatrix")
SMALL = "[calibration]\ntokens = 512\n"


@pytest.mark.slow
def test_a_cell_holds_the_bytes_of_the_library_call_and_calibrates_once_for_all(project, monkeypatch):
    calls, call = [], ProcessWorker.request
    monkeypatch.setattr(
        ProcessWorker, "request", lambda self, target, *a, **k: calls.append(target) or call(self, target, *a, **k)
    )
    tables = [STEERED, scheme_table("mix", mix="q5_0", method="imatrix"), scheme_table("plain", weights="q4_0")]
    _, steered, mix, plain = qbench.run(write_suite(project, *tables, SMALL, schemes=["steered", "mix", "plain"])).cells
    assert calls.count("record_importance") == 1

    model, tokenizer = language_model(), tiny_tokenizer()
    ids = tokenizer(python_docs.calibration_text(), return_tensors="pt").input_ids[:, :512]
    name = "model.layers.1.mlp.down_proj"
    original = model.get_submodule(name).weight.detach().clone()
    qbench.quantize(model, {"weights": "q4_0", "method": "imatrix"}, calibration=ids.split(128, dim=1))
    error = float((model.get_submodule(name).weight.float() - original).double().square().sum())
    rows = [next(row for row in cell.plan if row.name == f"{name}.weight") for cell in (steered, plain)]
    assert rows[0].squared_error == pytest.approx(error, rel=1e-6)
    assert rows[1].squared_error != pytest.approx(error, rel=1e-2)
    assert steered.protocol["calibration"] == mix.protocol["calibration"]
    assert [steered.protocol["calibration"][key] for key in ("tokens", "context")] == [512, 128]
    assert "calibration" not in plain.protocol


@pytest.mark.slow
def test_every_iq_and_ternary_type_runs_in_a_suite_and_names_its_kernel(project):
    types = ["iq4_nl", "iq4_xs", "iq3_xxs", "iq3_s", "iq2_xxs", "iq2_xs", "iq2_s", "tq1_0", "tq2_0", "f16", "bf16"]
    save_checkpoint(project / "tiny", language_model(**WIDE))
    layers = [name for name, _ in language_model().named_modules() if name.endswith("_proj")]
    rules = ", ".join(
        f'{{ match = "{layer}", weights = "{type}" }}' for layer, type in zip(layers, types, strict=False)
    )
    table = f'[scheme.all]\nmethod = "imatrix"\nrules = [{rules}]\n'
    cell = qbench.run(write_suite(project, table, SMALL, FIDELITY, schemes=["all"])).cells[1]
    assert (cell.status, cell.value("kl") > 0) == ("passed", True)
    assert sorted(cell.kernels) == sorted(types)
    assert all(kernel.startswith(("fused", "torch reference")) for kernel in cell.kernels.values())


@pytest.mark.slow
def test_calibration_is_in_the_keys_of_its_own_cells_only(project, measured):
    def run(text, tokens):
        (project / "own.txt").write_text(text)
        measured.clear()
        section = f'[calibration]\ntext = "own.txt"\ntokens = {tokens}\ncontext = 32'
        qbench.run(write_suite(project, STEERED, section, schemes=["int8", "steered"]))
        return {cell for cell, _ in measured}

    text = python_docs.calibration_text()
    assert len(run(text[:900], 64)) == 3
    assert run(text[:900], 64) == set()
    assert run(text[:900], 96) == run(text[9:900], 96) == {"tiny::steered"}


@pytest.mark.slow
def test_calibration_leaves_out_the_fidelity_text_and_a_tasks_items(project):
    items = "\n".join(f"{item['passage']} {item['word']}" for item in python_docs.cloze_items()[:8])
    scored = tiny_tokenizer().decode(tiny_tokenizer().encode(python_docs.evaluation_text())[:512])
    unseen = python_docs.calibration_text()[:1500]
    (project / "seen.txt").write_text(f"{scored}{unseen[:100]}\n\n{items}\n\n{unseen[100:]}")
    section = '[calibration]\ntext = "seen.txt"\ntokens = 512'
    suite = write_suite(project, STEERED, section, FIDELITY, CLOZE, schemes=["int8", "steered"])
    for _ in ("measured", "cached"):
        cells = qbench.run(suite).cells
        report = (project / "results/suite/report.html").read_text()
        assert "calibration text overlaps the fidelity text" in report
        assert "calibration text overlaps the task builtin_cloze" in report
        assert [any("overlaps" in notice for notice in cell.notices) for cell in cells] == [False, False, True]

    # A blank line takes the items' place.
    (project / "clean.txt").write_text(f"{unseen[:100]}\n\n\n\n\n\n{unseen[100:]}")
    clean = write_suite(project, STEERED, section.replace("seen", "clean"), schemes=["steered"], name="clean")
    assert (
        qbench.run(clean).cells[1].protocol["calibration"]["fingerprint"]
        == cells[2].protocol["calibration"]["fingerprint"]
    )


def test_a_data_set_calibrates_on_its_training_split(project):
    suite = load_suite(
        write_suite(project, STEERED, '[calibration]\ntext = { dataset = "a/b" }', schemes=["steered"]), Cache()
    )
    assert suite.document.calibration.text.split == "train"


def test_a_section_that_nothing_uses_is_pointed_out_and_not_read(project):
    suite = load_suite(write_suite(project, '[calibration]\ntext = "absent.txt"'), Cache())
    assert "[calibration] is not used" in suite.notices[0]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("token = 5", 'calibration.token: unknown key. Did you mean "tokens"?'),
        ('text = { dataset = "a/b", colum = "c" }', "calibration.text.colum: unknown key"),
        ('text = "absent.txt"', "calibration.text: no such file"),
        ('text = "short.txt"', "calibration.text: it gives"),
        ("context = 256", "calibration.context is 256, but the model holds 128"),
    ],
)
def test_mistakes_are_refused_before_any_work(project, cli, measured, keys, words):
    (project / "short.txt").write_text("a few words")
    refused = cli("run", write_suite(project, STEERED, f"[calibration]\n{keys}", schemes=["steered"]))
    assert (refused.code, words in refused.output, measured) == (4, True, []), refused.output
