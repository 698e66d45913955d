"""The text that a suite names for fidelity or calibration."""

from pathlib import Path
from typing import Any

from qbench.data import conversations, prompts, python_docs, records
from qbench.data.conversations import RECORD_SUFFIXES, Corpus, TextRecord
from qbench.store.cache import Cache, digest, hash_file
from qbench.store.files import read_text
from qbench.store.suite_schema import BUILTIN_TEXT, NAMED_TEXTS, SELF_CHAT, Calibration, DatasetText, Fidelity
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.files import user_path

# Tokens average about four characters, and those of indented code under ten. The rest is for long runs of spaces.
_CHARACTERS_IN_A_TOKEN, _SPARE_CHARACTERS = 32, 1 << 20


class TextRequest(DatasetText):
    """The start of a data set's text: enough for `tokens`."""

    tokens: int
    calibration: bool = False
    has_column: bool = False  # whether the user named it


def text_request(section: Fidelity | Calibration) -> TextRequest:
    assert isinstance(section.text, DatasetText)
    how: dict[str, Any] = {
        "calibration": isinstance(section, Calibration),
        "has_column": "column" in section.text.model_fields_set,
    }
    return TextRequest(**section.text.model_dump(), **how, tokens=section.tokens)


def as_corpus(stored: Any) -> Corpus:
    """A text or its records, from the JSON that the cache holds."""
    return stored if isinstance(stored, str) else [TextRecord(*one) for one in stored]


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


def read_source(source: str, base: Path, *, tokens: int | None = None, calibration: bool = False) -> Corpus:
    """Returns enough of a file, or of the built-in text, for `tokens`, or else all of it."""
    if source.lower() == BUILTIN_TEXT:
        return python_docs.calibration_text() if calibration else python_docs.evaluation_text()
    if source.lower() == SELF_CHAT:
        return prompts.built_in_prompts(calibration=calibration)
    if source.lower().startswith(NAMED_TEXTS):
        raise QbenchError(f'unknown built-in text "{source}". Use "{BUILTIN_TEXT}" or "{SELF_CHAT}".')
    path = base / user_path(source)
    if not path.is_file():
        raise QbenchError(
            f"no such file: {path}. Name a text file relative to the suite, "
            f'"{BUILTIN_TEXT}", or a data set: {{ dataset = "org/name" }}.'
        )
    if path.suffix.lower() in RECORD_SUFFIXES:
        return _read_sample(path, tokens and characters_for(tokens), calibration)
    size = path.stat().st_size
    wanted = count = size if tokens is None else min(characters_for(tokens), size)
    while len(text := read_text(path, count)) < wanted and count < size:  # composing accents shortens a text
        count = min(2 * count, size)
    if not text.strip():
        raise QbenchError(f"{path} is empty. Name a file with text in it.")
    return text


def _read_sample(path: Path, characters: int | None, calibration: bool) -> Corpus:
    """Sampling reads every record, so a large file's sample is kept in the cache."""

    def read() -> list[TextRecord]:
        return conversations.sample(conversations.file_rows(path), characters, None, calibration=calibration)

    if characters is None or path.stat().st_size < 2 * characters:
        found: Corpus = read()
    else:
        cache, code = Cache(), [hash_file(Path(str(module.__file__))) for module in (conversations, records)]
        key = digest("records", cache.file_digest(path), path.suffix.lower(), characters, calibration, code)
        found = as_corpus(cache.remember(key, read))
    if not found:
        raise QbenchError(f"{path} has only empty records. Name a file with text in it.")
    return found
