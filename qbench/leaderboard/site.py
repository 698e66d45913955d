"""Writes the leaderboard's files, all or none.

index.html has its data, style and script inline, so it needs no server and makes no request.
"""

import base64
import gc
import hashlib
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from markupsafe import Markup
from pydantic_core import to_json

from qbench.leaderboard import exports
from qbench.leaderboard.board import INSTALL, RULES, Board, build_board
from qbench.leaderboard.rows import KIND, Row
from qbench.report.views.page import TEMPLATES, fill
from qbench.store.results import results_file
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.atomic import write_files
from qbench_quantizers.common.files import same_file

PAGE, GENERATOR = "index.html", "qbench leaderboard"
_FILES = (PAGE, "leaderboard.json", "leaderboard.csv", "leaderboard.md", ".nojekyll")
# A file of one of these names could be somebody's own page or results. Ours say so near their start.
_MARKS = {PAGE: f'content="{GENERATOR}"', "leaderboard.json": f'"{KIND}"'}
_TEMPLATES = Path(__file__).with_name("templates")
_SCRIPTS = ("details.js", "plot.js", "download.js", "board.js")
# Details and plans follow the script in blocks, and a block is parsed only when one of its rows is opened.
_BLOCK = 100
# Beyond this many, blocks are compressed. Below it, the page stays text that can be searched and diffed.
_PLAIN_ENTRIES = 1000


def write_leaderboard(paths: Sequence[Path], folder: Path) -> Board:
    try:
        _check_targets([results_file(path) for path in paths], folder)
    except OSError as error:
        raise QbenchError(f"{error.filename}: {error.strerror}. Check the path and its permissions.") from None
    with _collector_paused():
        board = build_board(paths)
        records, spreadsheet = exports.row_records(board), exports.render_csv(board)
        contents = (
            render_html(board, records, spreadsheet),
            exports.render_json(board, records),
            spreadsheet.encode(),
            exports.render_markdown(board).encode(),
            b"",
        )
    write_files({folder / name: content for name, content in zip(_FILES, contents, strict=True)})
    return board


def _check_targets(inputs: list[Path], folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise QbenchError(f"--out {folder}: this is a file. Name a folder.")
    for target in (folder / name for name in _FILES):
        if not target.exists():
            continue
        if target.is_dir():
            raise QbenchError(f"--out {folder}: {target.name} is a folder there. Choose another --out.")
        if same_file(target, inputs):
            raise QbenchError(f"--out {folder}: its {target.name} is one of the inputs. Choose another --out.")
        with target.open("rb") as file:
            start = file.read(1024)
        if start and _MARKS.get(target.name, "").encode() not in start:
            raise QbenchError(
                f"--out {folder}: its {target.name} is not a leaderboard's. Remove it, or choose another --out."
            )


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Large results are millions of containers without cycles, and tracing them would double the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def render_html(board: Board, records: list[bytes], spreadsheet: str) -> bytes:
    """The page also holds the CSV file's lines, one for each row, so that it can save those that a filter leaves."""
    titles, *lines = spreadsheet.removesuffix("\n").split("\n")
    style = "".join(file.read_text(encoding="utf-8") for file in (TEMPLATES / "report.css", _TEMPLATES / "board.css"))
    script = "".join((_TEMPLATES / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    page = fill(
        _TEMPLATES / "index.html",
        generator=GENERATOR,
        byline=board.byline,
        rules=RULES,
        install=INSTALL.split("`"),
        policy=f"default-src 'none'; img-src data:; style-src {_allowed(style)}; script-src {_allowed(script)}",
        style=Markup(style),
    )
    parts = [page.encode(), _data("board", to_json(_overview(board) | {"csv": titles}, inf_nan_mode="null"))]
    parts.append(f"<script>{script}</script>\n".encode())
    stored = {"rows": records, "plans": list(map(to_json, board.plans)), "lines": list(map(to_json, lines))}
    for name, entries in stored.items():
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
        "format": {"format_version": exports.FORMAT_VERSION, "kind": KIND},
        "measures": [
            {
                "key": m.key,
                "name": m.name,
                "higher": m.higher_is_better,
                "log": m.kind in ("kl", "weights") or m.key == "kl_topk",
            }
            for m in board.measures
        ],
        "columns": [measure.key for measure in board.columns],
        "groups": [
            [group.measure.key, group.model, group.conditions, [indices[row] for row in group.rows]]
            for group in board.groups
        ],
        "runs": exports.run_records(board),
        "rows": [_row(row, board) for row in board.rows],
    }


def _row(row: Row, board: Board) -> list[Any]:
    cell = row.cell
    figures = [
        (
            *exports.figure(row, measure),
            standing.rank or standing.reason,
            int(standing.tied),
            *_extent(row, measure.key),
        )
        if (standing := row.standings.get(measure.key))
        else 0
        for measure in board.measures
    ]
    names = [cell.model, cell.scheme, cell.runtime, row.hardware, cell.head or "", row.tag, cell.status, row.problem]
    more = [f"{title} {size}" for title, size in exports.footprint(row).items()]
    return [*names, cell.value("weight_bytes"), *exports.size_and_bits(row), figures, more, row.digest[:8]]


def _extent(row: Row, key: str) -> list[float | None]:
    """The figure and its interval, as exactly as a plot needs them."""
    metric = row.cell.metrics[key]
    return [None if one is None else float(f"{one:.8g}") for one in (metric.value, metric.low, metric.high)]
