from qbench.gates.judge import judge_cell
from qbench.report.content.document import Report
from qbench.report.views.markdown import render_markdown
from qbench.store.suite_schema import Gate
from sample_results import RECIPES, Recipe, results_of, sample_cells


def test_a_gates_verdict_marks_a_scheme_but_does_not_move_the_front():
    cells = sample_cells(RECIPES)
    judged = [judge_cell(cell, cells[0], [Gate(metric="bits_per_weight", max=1)], None, None) for cell in cells]
    before, after = (Report(results_of(group)) for group in (cells, judged))
    members = [[[cell.id for cell in front.members] for front in one.models[0].fronts] for one in (before, after)]
    assert members[0] == members[1]
    assert "failed a gate" in render_markdown(after)
    assert "the limit is max 1" in render_markdown(after).partition("## Gates")[2]


def test_no_scheme_is_said_to_rival_the_baselines_kl_of_zero():
    report = Report(results_of(sample_cells([Recipe("x", "int8", 0.05)], windows=3, batches=())))
    assert "may beat baseline" not in render_markdown(report)
