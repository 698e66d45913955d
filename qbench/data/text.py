"""The text that a suite names for fidelity or calibration."""

from pathlib import Path

from qbench.data import python_docs
from qbench.store.files import read_text
from qbench.store.suite_schema import BUILTIN_TEXT, Calibration, DatasetText, Fidelity
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.files import user_path

# Tokens average about four characters, and those of indented code under ten. The rest is for long runs of spaces.
_CHARACTERS_IN_A_TOKEN, _SPARE_CHARACTERS = 32, 1 << 20


class TextRequest(DatasetText):
    """The start of a data set's text: enough for `tokens`."""

    tokens: int


def text_request(section: Fidelity | Calibration) -> TextRequest:
    assert isinstance(section.text, DatasetText)
    return TextRequest(**section.text.model_dump(), tokens=section.tokens)


def characters_for(tokens: int) -> int:
    """How much of a text is read to take so many tokens from it. A text that was cut is at least this long."""
    return _CHARACTERS_IN_A_TOKEN * tokens + _SPARE_CHARACTERS


def check_read_whole(text: str, tokens: int, section: str) -> None:
    """Refuses a text that gave fewer than `tokens` although more of it was left unread."""
    if len(text) >= characters_for(tokens):
        raise QbenchError(
            f"{section}.text: its first {len(text):,} characters give fewer than {tokens} tokens that can be used. "
            "Remove any padding or scored passages from its start, or lower `tokens`."
        )


def read_source(source: str, base: Path, *, tokens: int | None = None, calibration: bool = False) -> str:
    """Returns enough of a text file, or of the built-in text, for `tokens`, or else all of it."""
    if source.lower() == BUILTIN_TEXT:
        return python_docs.calibration_text() if calibration else python_docs.evaluation_text()
    if source.lower().startswith("builtin:"):
        raise QbenchError(f'unknown built-in text "{source}". The only one is "{BUILTIN_TEXT}".')
    path = base / user_path(source)
    if not path.is_file():
        raise QbenchError(
            f"no such file: {path}. Name a text file relative to the suite, "
            f'"{BUILTIN_TEXT}", or a data set: {{ dataset = "org/name" }}.'
        )
    size = path.stat().st_size
    wanted = count = size if tokens is None else min(characters_for(tokens), size)
    while len(text := read_text(path, count)) < wanted and count < size:  # composing accents shortens a text
        count = min(2 * count, size)
    if not text.strip():
        raise QbenchError(f"{path} is empty. Name a file with text in it.")
    return text
