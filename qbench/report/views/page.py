"""Pages, each one file with its style and plots inline and no script, and plots as files of their own."""

import functools
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from qbench.report import text
from qbench.report.content.document import GLOSSARY, Report
from qbench.report.content.tables import Comparison
from qbench.report.local_paths import shorten_paths
from qbench.report.plots.data import Plot, model_plots
from qbench.report.views.layout import contents, table_parts
from qbench.store.cache import Cache, digest, hash_file
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.atomic import write_files

TEMPLATES = Path(__file__).parents[1] / "templates"
_DRAWING = [Path(__file__).parents[1] / "plots" / name for name in ("drawing.py", "labels.py")]
_SENTENCES = ("summary", "notices", "commands")  # they may quote paths


def fill(template: Path, **values: Any) -> str:
    """Fills a template in. Every value is escaped, and its control characters are made visible."""
    return _environment(template.parent).get_template(template.name).render(values)


@functools.cache  # It keeps the compiled templates, and compiling takes longer than rendering.
def _environment(folder: Path) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=lambda one: text.visible(one) if isinstance(one, str) and not isinstance(one, Markup) else one,
    )
    environment.filters |= {"svg": inline_svg, "contents": contents, "parts": table_parts}
    return environment


def render(template: str, subject: str, **values: Any) -> str:
    """The page of the command after which the template is named."""
    values |= {name: list(map(shorten_paths, values[name])) for name in _SENTENCES if name in values}
    return fill(TEMPLATES / template, command=Path(template).stem, subject=subject, **values)


def render_html(report: Report, *, plots: bool = True) -> str:
    sections = [
        (model, Comparison(model.cells, model.ranking), model_plots(model.cells, model.fronts) if plots else None)
        for model in report.models
    ]
    return render("report.html", report.suite, report=report, sections=sections, glossary=GLOSSARY)


def inline_svg(plot: Plot) -> Markup:
    """The plot's SVG element. It is kept in the cache, so that a run with nothing new never imports matplotlib."""
    cache, key = Cache(), digest("plot", repr(plot), *map(hash_file, _DRAWING))
    if (source := cache.get(key)) is None:
        from qbench.report.plots import drawing

        source = drawing.themed(plot, salt=key)
        with suppress(QbenchError):  # a report needs no cache
            cache.put(key, source)
    return Markup(source)


def write_figures(plots: list[tuple[str, Plot]], folder: Path, kind: str) -> list[Path]:
    """Writes a file for each plot, named after its model and its title."""
    from qbench.report.plots import drawing

    files: dict[Path, bytes] = {}
    for model, plot in plots:
        stem = "-".join(re.findall(r"\w+", f"{model[:80]} {plot.title[:80]}".lower(), re.ASCII))
        names = (folder / f"{stem}{f'-{n}' if n > 1 else ''}.{kind}" for n in range(1, len(plots) + 1))
        files[next(path for path in names if path not in files)] = drawing.render(plot, kind)
    write_files(files)
    return list(files)
