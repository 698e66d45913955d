"""index.html: one file with its data, style and script inline, so it needs no server and makes no request."""

import base64
import hashlib
import zlib
from pathlib import Path
from typing import Any

from markupsafe import Markup
from pydantic_core import to_json

from qbench.leaderboard.board import RULES, Board
from qbench.leaderboard.exports import figure, footprint, run_records, size_and_bits
from qbench.leaderboard.rows import Row
from qbench.report.views.page import TEMPLATES, fill

GENERATOR = "qbench leaderboard"

_TEMPLATES = Path(__file__).with_name("templates")
# Details and plans follow the script in blocks, and a block is parsed only when one of its rows is opened.
_BLOCK = 100
# Beyond this many, blocks are compressed. Below it, the page stays text that can be searched and diffed.
_PLAIN_ENTRIES = 1000


def render_html(board: Board, records: list[bytes]) -> bytes:
    style = "".join(file.read_text(encoding="utf-8") for file in (TEMPLATES / "report.css", _TEMPLATES / "board.css"))
    script = "".join((_TEMPLATES / name).read_text(encoding="utf-8") for name in ("details.js", "board.js"))
    page = fill(
        _TEMPLATES / "index.html",
        generator=GENERATOR,
        byline=board.byline,
        rules=RULES,
        policy=f"default-src 'none'; img-src data:; style-src {_allowed(style)}; script-src {_allowed(script)}",
        style=Markup(style),
    )
    parts = [page.encode(), _data("board", to_json(_overview(board), inf_nan_mode="null"))]
    parts.append(f"<script>{script}</script>\n".encode())
    for name, entries in {"rows": records, "plans": [to_json(plan) for plan in board.plans]}.items():
        for start in range(0, len(entries), _BLOCK):
            block = b"[%s]" % b",\n".join(entries[start : start + _BLOCK])
            if len(entries) > _PLAIN_ENTRIES:
                block = b'"%s"' % base64.b64encode(zlib.compress(block, level=1))
            parts.append(_data(f"{name}-{start // _BLOCK}", block))
    return b"".join([*parts, b"</body>\n</html>\n"])


def _allowed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _data(name: str, encoded: bytes) -> bytes:
    # Without a "<", no text can close the element or open a comment in it.
    inert = encoded.replace(b"<", b"\\u003c")
    return b'<script type="application/json" id="%s">%s</script>\n' % (name.encode(), inert)


def _overview(board: Board) -> dict[str, Any]:
    """What the table needs at once."""
    indices = {row: index for index, row in enumerate(board.rows)}
    return {
        "block": _BLOCK,
        "measures": [{"key": m.key, "name": m.name, "higher": m.higher_is_better} for m in board.measures],
        "columns": [measure.key for measure in board.columns],
        "groups": [
            [group.measure.key, group.model, group.conditions, [indices[row] for row in group.rows]]
            for group in board.groups
        ],
        "runs": run_records(board),
        "rows": [_row(row, board) for row in board.rows],
    }


def _row(row: Row, board: Board) -> list[Any]:
    cell = row.cell
    figures = [
        (*figure(row, measure), standing.rank or standing.reason, int(standing.tied))
        if (standing := row.standings.get(measure.key))
        else 0
        for measure in board.measures
    ]
    names = [cell.model, cell.scheme, row.runtime, row.hardware, cell.head or "", row.tag, cell.status, row.problem]
    more = [f"{title} {size}" for title, size in footprint(row).items()]
    return [*names, cell.value("weight_bytes"), *size_and_bits(row), figures, more]
