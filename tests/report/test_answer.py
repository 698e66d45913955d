"""What to ship. Each scheme's true size and KL are set here, so the right answer is known."""

import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from qbench.gates.judge import judge_cell
from qbench.report.content.answer import find_answer
from qbench.report.content.fronts import FILE_SIZE
from qbench.report.views.terminal import print_comparison
from qbench.stats import metrics
from qbench.store.results import Cell, Metric
from qbench.store.samples import TaskSamples, TaskScore
from qbench.store.suite_schema import Gate
from sample_results import RECIPES, REMEDY, Recipe, results_of, sample_cells, troubled_results
from suite_files import FIDELITY, write_fake_suite

# Megabytes and KL.
LADDER = {"two": (20, 0.5), "three": (30, 0.1), "plain": (40, 0.06), "tuned": (40, 0.02), "five": (50, 0.005)}
LADDER |= {"eight": (80, 0.001)}


def cells_of(schemes=LADDER, *gates, **options):
    recipes = [Recipe(name, kl=kl) for name, (_, kl) in schemes.items()]
    cells = sample_cells(recipes, **{"tasks": (), "batches": ()} | options)
    for cell in cells:
        cell.metrics["weight_bytes"] = Metric(value=int(1e6 * schemes.get(cell.scheme, [160])[0]))
        cell.checkpoint_bytes = 160_000_000
    return [judge_cell(cell, cells[0], [Gate(**gate) for gate in gates], None, None) for cell in cells]


def said(cells):
    answer = find_answer(cells)
    return " ".join([answer.headline, *answer.details])


def test_without_gates_it_is_the_smallest_within_the_default_kl():
    answer = find_answer(cells := cells_of())
    kl = {cell.scheme: f"{cell.value('kl'):#.3g}" for cell in cells}
    assert answer.headline.startswith(f"Ship tuned: 40.0 MB (25.0% of the checkpoint), KL {kl['tuned']}, top token")
    assert answer.details == [
        "It is the smallest within KL 0.03, the default limit. "
        f"Its lead over plain (40.0 MB, KL {kl['plain']}) is beyond noise.",
        f"Step up: five (50.0 MB, KL {kl['five']}). The gap in KL is beyond noise.",
        f"Step down: three (30.0 MB, KL {kl['three']}), which is not within KL 0.03. The gap in KL is beyond noise.",
        "Measured on 4,088 tokens of builtin:python-docs.",
    ]


def test_a_lead_within_noise_is_called_so():
    assert "is within noise" in find_answer(cells_of({"a": (40, 0.01), "b": (40, 0.01)})).details[0]


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 5), st.floats(0.005, 0.08)), min_size=1, max_size=5), st.floats(0.01, 0.06))
def test_the_pick_is_what_a_plain_search_finds_in_any_order(schemes, limit):
    schemes = {f"s{index}": pair for index, pair in enumerate(schemes)}
    for cells, most in ((cells_of(schemes), 0.03), (cells_of(schemes, {"metric": "kl", "max": limit}), limit)):
        inside = [cell for cell in cells[1:] if cell.metrics["kl"].high <= most]
        inside.sort(key=lambda cell: (cell.value("weight_bytes"), cell.value("kl")))
        expected = inside[0].scheme if inside else None
        assert [find_answer(own).scheme for own in (cells, cells[::-1])] == [expected] * 2


@pytest.mark.parametrize(
    ("gates", "scheme", "words"),
    [
        ([{"metric": "kl", "max": 0.2}], "three", "the smallest that passes the suite's gates"),
        ([{"metric": "kl", "max": 0.01}], "five", "which fails a gate"),
        ([{"metric": "kl", "max": 0.2, "schemes": "eight"}], "eight", "no gate limits their quality: two, three"),
        ([{"metric": "weight_bytes", "max": 45e6}], "tuned", "the best by KL within 45.0 MB"),
        ([{"metric": "weight_bytes", "max": 45e6, "min": 1}], "tuned", "limit size and not quality"),
        ([{"metric": "weight_bytes", "max": 35e6}], "three", "above the default limit of 0.03"),
        ([{"metric": "kl", "max_regression": "5%"}], "tuned", "the smallest within KL 0.03"),
        ([{"metric": "coverage", "min": 0.1}], "tuned", "(the default limit) and passes the suite's gates"),
        ([{"metric": "coverage", "min": 2, "schemes": "tuned"}], "five", "which fails a gate"),
        ([{"metric": "kl", "max": 0.2, "schemes": "plain"}], "plain", "It has no lead over tuned"),
        ([{"metric": "kl", "max": 1, "schemes": "baseline"}], "tuned", "the default limit"),
        ([{"metric": "kl", "max": 1e-5}], None, "no scheme passes the suite's gates. The best by KL is eight"),
        ([{"metric": "weight_bytes", "max": 1}], None, "The smallest is two"),
    ],
)
def test_gates_set_the_rule(gates, scheme, words):
    cells = cells_of(LADDER, *gates)
    assert (find_answer(cells).scheme, words in said(cells)) == (scheme, True), said(cells)


def test_with_no_interval_only_a_scheme_within_the_limit_may_qualify():
    cells = cells_of()
    for cell in cells[1:]:
        cell.metrics["kl"] = Metric(value=cell.value("kl"), reason="too few samples")
    [line] = [line for line in find_answer(cells).details if "may qualify" in line]
    assert line.startswith("tuned (40.0 MB")


def test_a_scheme_on_the_limit_is_named_and_not_shipped_unless_the_gate_only_warns():
    limit = cells_of()[4].value("kl") * 1.05
    strict, lenient = (
        cells_of(LADDER, {"metric": "kl", "max": limit, "inconclusive": one}) for one in ("fail", "warn")
    )
    assert (find_answer(strict).scheme, find_answer(lenient).scheme) == ("five", "tuned")
    assert "may qualify" in said(strict)
    assert "Its gate on kl is inconclusive" in said(lenient)


def test_what_is_unknown_is_never_shipped():
    assert said(cells_of({"two": (20, 0.5)})).startswith("Nothing to ship: no scheme is within KL 0.03")
    assert said(cells_of(windows=2)).startswith("Nothing to ship yet")
    assert "no figure for the quality of the outputs. Add [fidelity]" in said(cells_of(windows=0))
    assert said(cells_of({})).startswith("No answer")
    cells = cells_of()
    cells[4].status, cells[4].failure = "failed", "the file's metadata are wrong"
    cells[5].samples.fidelity.fingerprint = "other text"
    assert find_answer(cells).scheme == "eight"
    assert "Not compared: tuned (failed) and five (no comparable figures)." in said(cells)
    cells[0].protocol["model"]["weights"] = "random"
    assert said(cells).startswith("No answer: the weights are random")


def test_it_names_records_the_worst_category_and_the_noise_floor():
    cells = cells_of()
    for cell in cells:
        cell.protocol["fidelity"] |= {"text": "chats.jsonl", "records": 8}
    cells[0].metrics["kl_noise_floor"] = Metric(value=0.002)
    windows = cells[0].samples.fidelity
    cells[0].samples.noise_floor = windows.model_copy(update={"kl": [0.002] * 4, "positions": windows.positions[:4]})
    figures = {"kl[code]": 0.04, "kl[chat]": 0.01, "kl[0:128]": 0.09}
    cells[4].metrics |= {name: Metric(value=value) for name, value in figures.items()}
    for words in (
        "4,088 scored tokens in 8 records of chats.jsonl",
        "highest on code: 0.0400",
        "KL of eight is within",
    ):
        assert words in said(cells)
    cells[-1].samples.fidelity.kl[:] = [0.003] * 4 + [0.0] * 4  # its mean is still below the floor
    assert "noise floor" not in said(cells)


def test_a_clear_loss_on_a_task_is_said_and_without_kl_decides():
    recipes = [Recipe("small", "mxfp4", kl=0.01, lost=0.3), Recipe("large", kl=0.001)]
    assert "clearly worse than the baseline on arc_easy acc" in said(sample_cells(recipes, tasks=("arc_easy",)))
    words = said(sample_cells(recipes, tasks=("arc_easy",), windows=0))
    assert words.startswith("Nothing to ship yet: the data do not show that any scheme is within 2% of the baseline")
    assert "items in all would decide it. Add [fidelity]" in words


def test_an_embedder_is_chosen_by_its_cosine():
    cells, spread = cells_of({"four": (40, 0), "six": (60, 0), "eight": (80, 0)}, windows=0), np.linspace(0.5, 1.5, 50)
    for cell, distance in zip(cells, (0, 0.03, 0.004, 0.0005), strict=True):
        cosines = TaskScore(value=1 - distance, higher_is_better=True, link="identity", items=1 - distance * spread)
        cell.samples.tasks["sts"] = task = TaskSamples(fingerprint="sts", scores={"cosine": cosines})
        cell.metrics |= metrics.task_metrics("sts", task, cells[0].samples.tasks["sts"])
        cell.protocol |= {"model": {"workload": "embeddings"}, "fidelity": {"text": "sts test", "items": 50}}
    assert find_answer(cells).scheme == "six"
    for words in ("sts cosine 0.996", "smallest at cosine 0.99 or more", "Measured on 50 items of sts test."):
        assert words in said(cells)
    assert "clearly worse" not in said(cells)


def printed(results, width):
    output = io.StringIO()
    print_comparison(results, Console(file=output, width=width, force_terminal=True, color_system=None, _environ={}))
    return output.getvalue()


@pytest.mark.parametrize("width", [80, 120])
def test_the_terminal_has_the_answer_and_then_one_table(width):
    lines = printed(results_of(sample_cells(RECIPES)), width).strip().splitlines()
    assert lines[1].startswith("Ship ")
    assert sum(line.startswith("scheme ") for line in lines) == 1
    assert len(lines) <= 25
    assert max(map(len, lines)) <= width


def test_no_trouble_is_hidden_from_the_short_view():
    results = troubled_results()
    results.cells.append(Cell(id="m::q", model="m", scheme="q", status="failed", failure="the logits hold NaN"))
    output = " ".join(printed(results, 100).split())
    troubles = "above the gate's 0.05", "killed for memory", "not run yet", "no compiled core", "fewer tokens than"
    assert [words for words in (*troubles, REMEDY, "the logits hold NaN") if words not in output] == []


def test_every_view_of_a_run_opens_with_the_same_answer(project, cli):
    (project / "tiny.fake").write_text(json.dumps({"noise": {"int8": 0.01, "int6": 0.1, "int4": 1}}))
    suite = write_fake_suite(project, FIDELITY, schemes=["int8", "int6", "int4", "fp8"])
    ran = cli("run", suite, "-k", "int").output
    answer = ran[ran.index("Ship int6: ") : ran.index("512 tokens of builtin:python-docs.")]
    assert "Not compared: fp8 (not run)." in answer
    assert "Pareto" not in ran
    assert answer in cli("report", "results/suite").output
    for command in (("run", suite, "-k", "int"), ("report", "results/suite")):
        verbose = cli(*command, "-v").output
        assert verbose.index(answer) < verbose.index("Pareto")
    for name in ("report.md", "report.html"):
        page = (project / "results/suite" / name).read_text()
        assert all(0 < page.index(line) < page.index("Pareto front") for line in answer.splitlines())


def test_a_ranking_goes_by_the_size_on_disk_and_marks_the_front_and_ties():
    # "padded" has the smallest weights, and the largest file.
    schemes = {"padded": (30, 0.02), "lean": (40, 0.01), "twin": (41, 0.01), "poor": (42, 0.3), "packed": (60, 0.001)}
    cells = cells_of(schemes)
    lean, twin = cells[2:4]
    noise = np.resize([1.3, 0.701], len(lean.samples.fidelity.kl))
    twin.samples.fidelity = lean.samples.fidelity.model_copy(update={"kl": list(noise * lean.samples.fidelity.kl)})
    twin.metrics["kl"] = lean.metrics["kl"].model_copy(update={"value": lean.value("kl") * 1.0005})
    for cell, megabytes in zip(cells[1:], (70, 45, 46, 47), strict=False):
        cell.metrics["file_bytes"] = Metric(value=megabytes * 10**6)
    console = Console(file=(printed := io.StringIO()), width=200)
    print_comparison(results_of(cells, resolved_suite={"rank_by": "file_bytes"}), console)
    rows = [line.split() for line in printed.getvalue().splitlines() if line.partition(" ")[0] in schemes]
    marks = [(row[0], row[1], *(word for word in row if word in ("yes", "tied", "no"))) for row in rows]
    assert marks == [
        ("lean", "45.0", "yes"),
        ("twin", "46.0", "tied"),
        ("poor", "47.0", "no"),
        ("packed", "60.0", "yes"),
        ("padded", "70.0", "no"),
    ]
    for words in ("Ship lean: 45.0 MB", "within noise between lean and twin", "(1) It has no file"):
        assert words in printed.getvalue()
    assert find_answer(cells).scheme == "padded"


def test_a_ranking_says_whose_kl_holds_the_error_of_a_kv_cache():
    baseline, plain, tuned = cells_of({name: LADDER[name] for name in ("plain", "tuned")})

    def lines():
        return [line for line in find_answer([baseline, plain, tuned], (), FILE_SIZE).details if "KV cache" in line]

    assert lines() == []
    plain.kv_cache = "q4_0"
    assert lines()[0].startswith("The KV caches differ: q4_0 for plain, floats for tuned.")
    tuned.kv_cache = "q4_0"
    assert lines() == ["Each KL includes the error of a q4_0 KV cache."]
