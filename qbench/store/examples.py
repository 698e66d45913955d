"""What changed in a cell, in words: replies and task items. They quote the user's data, so results.json has none."""

import json
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from qbench.store.files import read_text
from qbench.store.results import Results
from qbench.store.samples import Record
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.atomic import write_text

EXAMPLES_FILE = "results.examples.json"
_GAP = " [...] "


class ReplyText(Record):
    """One side's reply, from where it parts from the other's."""

    token: str  # the first that differs. Empty where none does
    rest: str
    is_cut: bool  # whether it reached the limit on its length


class ChangedReply(Record):
    """The two models' greedy replies to one question, or their continuations of one text."""

    place: str  # in the data, such as "line 3"
    kl: float | None  # of that record or window. None for a server, whose replies are chosen by how soon they part
    is_conversation: bool
    question: str
    shared: str  # what both replies start with
    shared_tokens: int
    parts: bool  # whether they differ
    baseline: ReplyText
    quantized: ReplyText


class FlippedItem(Record):
    """A task item that one of the two models gets right, and the other wrong."""

    task: str
    number: int
    question: str
    expected: str
    baseline: str
    quantized: str
    was_right: bool


class CellExamples(Record):
    key: str | None  # the cell's, so that these are never shown beside other figures
    replies: list[ChangedReply] = []  # the highest KL first
    no_replies: str | None = None  # why there are none, though some were wanted
    flips: list[FlippedItem] = []
    flipped: int = 0  # how many items flipped in all

    def head(self, count: int | None) -> "CellExamples":
        """The first `count` replies and items."""
        return self.model_copy(update={"replies": self.replies[:count], "flips": self.flips[:count]})


Examples = dict[str, CellExamples]  # by the cell's id


class _File(Record):
    kind: Literal["qbench-examples"]
    cells: Examples


def shortened(text: str, characters: int) -> str:
    """The text without its middle, if it is too long: a question or an answer may come at either end."""
    text = text.encode(errors="backslashreplace").decode()  # JSON can hold half of a surrogate pair
    half = (characters - len(_GAP)) // 2
    return text if len(text) <= characters else text[:half] + _GAP + text[-half:]


def load_examples(folder: Path, results: Results) -> Examples:
    """Those in the folder that belong to these results."""
    if not (path := folder / EXAMPLES_FILE).exists():
        return {}
    try:
        stored = _File.model_validate_json(read_text(path)).cells
    except ValidationError:
        raise QbenchError(f"{path}: not a file of qbench's examples. Delete it, or run the suite again.") from None
    return {one.id: stored[one.id] for one in results.cells if one.id in stored and stored[one.id].key == one.key}


def save_examples(examples: Examples, folder: Path) -> None:
    """With none, no file is left."""
    if examples:
        document = _File(kind="qbench-examples", cells=examples).model_dump()
        write_text(folder / EXAMPLES_FILE, json.dumps(document, indent=1, ensure_ascii=False) + "\n")
    else:
        (folder / EXAMPLES_FILE).unlink(missing_ok=True)
