"""Pages: each is one file, with its style and plots inline and no script."""

from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from qbench.report import text
from qbench.report.content.document import GLOSSARY, Report
from qbench.report.content.tables import Comparison
from qbench.report.local_paths import shorten_paths
from qbench.report.plots.data import model_plots
from qbench.report.plots.output import inline_svg

TEMPLATES = Path(__file__).parents[1] / "templates"
_SENTENCES = ("summary", "notices", "commands")  # they may quote paths


def fill(template: Path, **values: Any) -> str:
    """Fills a template in. Every value is escaped, and its control characters are made visible."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(template.parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=lambda value: (
            text.visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value
        ),
    )
    environment.filters["svg"] = inline_svg
    return environment.get_template(template.name).render(values)


def render(template: str, subject: str, **values: Any) -> str:
    """The page of the command after which the template is named."""
    values |= {name: list(map(shorten_paths, values[name])) for name in _SENTENCES if name in values}
    return fill(TEMPLATES / template, command=Path(template).stem, subject=subject, **values)


def render_html(report: Report, *, plots: bool = True) -> str:
    sections = [
        (model, Comparison(model.cells), model_plots(model.cells, model.fronts) if plots else None)
        for model in report.models
    ]
    return render("report.html", report.suite, report=report, sections=sections, glossary=GLOSSARY)
