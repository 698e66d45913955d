"""explain.html and explain.json."""

import json
import re
from dataclasses import asdict
from pathlib import Path

from qbench.explain import tables
from qbench.explain.findings import Explanation
from qbench.report import text
from qbench.report.plots.data import HeatMap, Square
from qbench.report.views.page import render
from qbench.store.cache import digest
from qbench.store.files import check_writable, discard_previous, set_aside
from qbench_quantizers.common.atomic import write_text
from qbench_quantizers.common.files import user_path
from qbench_quantizers.planning.scheme import Scheme

PAGE, DATA = "explain.html", "explain.json"
_ON_TOP = 15
_SPAN = 1000  # a parameter with a thousandth of the worst one's KL is as harmless as any


def default_folder(model: str, scheme: Scheme, spelling: str) -> Path:
    """Returns where an explanation goes without --out. A hash tells apart tables and suites' schemes of one name."""
    ending = f"-{digest(scheme.to_dict())[:6]}" if re.search("[{]|::", spelling) else ""
    return Path("results", "explain", re.sub(r"[^\w.+]+", "-", f"{model}-{scheme.name}") + ending)


def claim_folder(given: Path) -> Path:
    """Returns the folder, after setting an earlier explanation aside so that it cannot pass for this one."""
    folder = user_path(given)
    set_aside([folder / PAGE, folder / DATA])
    check_writable(folder / PAGE)
    return folder


def write_explanation(found: Explanation, folder: Path) -> None:
    squares = [
        Square(one.layer, one.role, one.kl, text.significant(one.kl, 2), f"{tables.label(one)}, {one.format}")
        for one in found.parameters
    ]
    caption = "Each square is one parameter, and names it when pointed at. What stays float has none."
    heat = HeatMap("KL by layer and role", caption, squares, "KL, nats", _SPAN)
    everything = tables.parameters(found) if len(found.parameters) > _ON_TOP else None
    page = render(
        "explain.html",
        subject=f"{found.model}::{found.scheme}",
        summary=tables.summary(found),
        notices=found.notices,
        worst=tables.parameters(found, _ON_TOP),
        heat=heat,
        examples=[tables.tokens(found), tables.items(found)],
        everything=everything,
        glossary=tables.TERMS,
    )
    document = asdict(found) | {"kl": found.kl._asdict()}
    write_text(folder / DATA, json.dumps(document, indent=1, allow_nan=False) + "\n")
    write_text(folder / PAGE, page)
    discard_previous([folder / PAGE, folder / DATA])
