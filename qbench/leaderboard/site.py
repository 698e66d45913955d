"""Writes the leaderboard's files, all or none."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from qbench.leaderboard import exports
from qbench.leaderboard.board import Board, build_board
from qbench.leaderboard.page import GENERATOR, render_html
from qbench.leaderboard.reading import KIND
from qbench.store.results import results_file
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.atomic import write_files
from qbench_quantizers.common.files import same_file

PAGE = "index.html"
_FILES = (PAGE, "leaderboard.json", "leaderboard.csv", "leaderboard.md", ".nojekyll")
# A file of one of these names could be somebody's own page or results. Ours say so near their start.
_MARKS = {PAGE: f'content="{GENERATOR}"', "leaderboard.json": f'"{KIND}"'}


def write_leaderboard(paths: Sequence[Path], folder: Path) -> Board:
    try:
        _check_targets([results_file(path) for path in paths], folder)
    except OSError as error:
        raise QbenchError(f"{error.filename}: {error.strerror}. Check the path and its permissions.") from None
    with _collector_paused():
        board = build_board(paths)
        records = exports.row_records(board)
        contents = (
            render_html(board, records),
            exports.render_json(board, records),
            exports.render_csv(board).encode(),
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
