"""Pages: each is one file, with its style and plots inline and no script."""

from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from qbench.report import text
from qbench.report.content.document import GLOSSARY, Report
from qbench.report.content.tables import Comparison
from qbench.report.local_paths import shorten_paths
from qbench.report.plots import front_plot, layer_plot
from qbench.stats.spec import Detail

_SENTENCES = ("summary", "notices", "commands")  # they may quote paths


def templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parents[1] / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=_printable,
    )


def render(template: str, subject: str, **values: Any) -> str:
    """The template is named after the command that writes it."""
    values |= {name: list(map(shorten_paths, values[name])) for name in _SENTENCES if name in values}
    return templates().get_template(template).render(command=Path(template).stem, subject=subject, **values)


def render_html(report: Report) -> str:
    sections = []
    for model in report.models:
        comparison = Comparison(model.cells)
        sections.append(
            {
                "model": model,
                "overview": comparison.overview(),
                "tables": comparison.tables(Detail.FULL),
                "plots": [front_plot(front) for front in model.fronts],
                # The style sheet shows the one that suits the screen: scaling a wide plot down would shrink its text.
                "layers": {"wide": layer_plot(model.cells, wide=True), "narrow": layer_plot(model.cells, wide=False)},
                "footnotes": comparison.footnotes,
            }
        )
    return render("report.html", report.suite, report=report, sections=sections, glossary=GLOSSARY)


def _printable(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.1f}"  # only coordinates reach a template as numbers
    return text.visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value
