"""Plots as SVG for a page, and as files."""

import re
from contextlib import suppress
from pathlib import Path

from markupsafe import Markup

from qbench.report.plots.data import Plot
from qbench.store.cache import Cache, digest, hash_file
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.atomic import write_files


def inline_svg(plot: Plot) -> Markup:
    """The plot's SVG element. It is kept in the cache, so that a run with nothing new never imports matplotlib."""
    cache, key = Cache(), digest("plot", repr(plot), hash_file(Path(__file__).with_name("drawing.py")))
    if (source := cache.get(key)) is None:
        from qbench.report.plots.drawing import render

        source = render(plot, "svg", salt=key).decode()
        with suppress(QbenchError):  # a report needs no cache
            cache.put(key, source)
    return Markup(source)


def write_figures(plots: list[tuple[str, Plot]], folder: Path, kind: str) -> list[Path]:
    """Writes a file for each plot, named after its model and its title."""
    from qbench.report.plots.drawing import render

    files: dict[Path, bytes] = {}
    for model, plot in plots:
        stem = "-".join(re.findall(r"\w+", f"{model[:80]} {plot.title[:80]}".lower(), re.ASCII))
        names = (folder / f"{stem}{f'-{n}' if n > 1 else ''}.{kind}" for n in range(1, len(plots) + 1))
        files[next(path for path in names if path not in files)] = render(plot, kind)
    write_files(files)
    return list(files)
