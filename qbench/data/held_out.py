"""Keeps the text that a model is scored on out of the text that calibrates it, or that a search learns from."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice, takewhile
from typing import Any, NamedTuple

from qbench.data.conversations import Corpus, TextRecord
from qbench.store.suite_schema import Calibration, Fidelity
from qbench_kernels.errors import QbenchError

_RUN = 13  # words; two texts seldom share so long a run unless one was copied
_SHORTEST_RUN = 8  # words; an item that is shorter than a run, such as a question, is looked for whole
_SAME_START = 16  # characters
_READ_START = 2048  # characters; about as much of a long document as is read
_WORD = re.compile(r"\w{1,20}")  # bounded, since some scripts put no spaces between words


class ScoredText(NamedTuple):
    """A fidelity text and how many of its tokens are taken. Only a tokenizer can tell how far those reach."""

    content: Corpus
    tokens: int
    context: int | None = None  # this and the template's arguments decide how far records reach
    arguments: Mapping[str, Any] | None = None


class CalibrationText(NamedTuple):
    """A calibration text, and the scored texts that overlap it. Together they decide the calibration windows."""

    content: Corpus
    fidelity: ScoredText | None
    task_passages: Mapping[str, list[str]]  # by task


def calibration_reach(calibration: Calibration, fidelity: Fidelity | None) -> int:
    """Returns how many tokens of a calibration text to read, allowing for scored ones being left out."""
    return calibration.tokens + (fidelity.tokens if fidelity else 0)


def read_calibration(
    calibration: Calibration,
    fidelity: Fidelity | None,
    read: Callable[[Calibration | Fidelity], Corpus],
    task_passages: Callable[[str], Mapping[str, list[str]]],
    answer: Callable[[Corpus, Calibration | Fidelity], Corpus] = lambda corpus, _: corpus,
) -> CalibrationText:
    """Returns a calibration text, with the fidelity text and the task items that must be held out of it.

    `read` gives enough of a section's text for its tokens. `task_passages` finds each task's items in a text.
    `answer` adds the model's replies to a text's prompts.
    """
    content = read(calibration.model_copy(update={"tokens": calibration_reach(calibration, fidelity)}))
    scored = None
    if fidelity is not None:
        text = answer(read(fidelity), fidelity)
        content = _without_prompts_of(content, text)
        how = () if isinstance(text, str) else (fidelity.given_context, fidelity.template_arguments)
        scored = ScoredText(text, fidelity.tokens, *how)
    content = answer(content, calibration)
    return hold_out(content, scored, task_passages(_whole_text(content)))


def _without_prompts_of(corpus: Corpus, scored: Corpus) -> Corpus:
    """Returns the corpus less the prompts whose generated replies are scored, so that others are answered instead."""
    if isinstance(corpus, str) or isinstance(scored, str):
        return corpus
    taken = {one.key for one in scored if one.generated_ids}
    if left := [one for one in corpus if one.is_answered or one.key not in taken]:
        return left
    raise QbenchError(
        "calibration.text: [fidelity] scores the replies to all of its prompts. Add prompts, lower fidelity.tokens, or "
        "give [calibration] another text."
    )


def hold_out(content: Corpus, fidelity: ScoredText | None, task_passages: Mapping[str, list[str]]) -> CalibrationText:
    """Records only what overlaps `content`, so that a change to anything else keeps calibrated results cached."""
    repeated = fidelity if fidelity is not None and _overlap(content, fidelity.content) else None
    return CalibrationText(content, repeated, {task: found for task, found in task_passages.items() if found})


def shared_passages(text: str, others: Iterable[str]) -> list[str]:
    """Returns the passages of `text` that one of the others holds too, whatever their case, spacing and punctuation."""
    return [text[start:stop] for start, stop in _shared_spans(text, others)]


def without_passages(text: str, scored: Iterable[str]) -> str:
    """Returns `text` with a blank line in place of each passage that is scored."""
    scored, kept, taken = list(scored), [], 0
    # One file that serves twice starts with what is scored, though that be too short to hold a run of words.
    for passage in scored:
        text = text.removeprefix(passage)
    for start, stop in _shared_spans(text, scored):
        kept.append(text[taken:start])
        taken = stop
    # Between two passages there may be only the punctuation that joined them.
    return "\n\n".join(filter(_WORD.search, [*kept, text[taken:]])) if kept else text


def without_scored(corpus: Corpus, scored: Corpus) -> Corpus:
    """Returns the corpus less what is scored: a text loses those passages, and a list the records that repeat them.

    Only a record's own words count, and most of them must be repeated: many share a system turn or a stock phrase.
    """
    passages = [scored] if isinstance(scored, str) else [one.scored_text for one in scored]
    if isinstance(corpus, str):
        return without_passages(corpus, passages)
    known = _known_runs(passages)
    taken = set() if isinstance(scored, str) else {_opening(one) for one in scored}

    def is_repeated(text: str) -> bool:
        return 2 * sum(stop - start for start, stop in _spans_of(text, known)) > len(text)

    def is_scored(one: TextRecord) -> bool:
        return _opening(one) in taken or any(map(is_repeated, {one.scored_text, one.text[:_READ_START]}))

    return [one for one in corpus if not is_scored(one)]


def without_items(corpus: Corpus, passages: list[str]) -> Corpus:
    """Returns the corpus less the passages that a task's items share with it, or less the records that hold one."""
    if isinstance(corpus, str):
        return without_passages(corpus, passages)
    known = _known_runs(passages)
    return [one for one in corpus if not _spans_of(_whole_text([one]), known)]


def _opening(record: TextRecord) -> str:
    """A record up to its first reply. A prompt that the model answers itself is the same record with any answer."""
    return record._replace(messages=list(takewhile(lambda turn: turn["role"] != "assistant", record.messages))).key


def _whole_text(corpus: Corpus) -> str:
    if isinstance(corpus, str):
        return corpus
    return "\n\n".join(part for one in corpus for part in (one.text, *(turn["content"] for turn in one.messages)))


def _overlap(text: Corpus, scored: Corpus) -> bool:
    if isinstance(text, str) and isinstance(scored, str):
        return text.startswith(scored[:_SAME_START]) or bool(_shared_spans(text, [scored]))
    return without_scored(text, scored) != text


def _shared_spans(text: str, others: Iterable[str]) -> list[tuple[int, int]]:
    return _spans_of(text, _known_runs(others))


def _known_runs(others: Iterable[str]) -> dict[int, set[int]]:
    """The hashes of the texts' runs of words, by the length of the run."""
    known: dict[int, set[int]] = defaultdict(set)
    for other in others:
        if (length := len(list(islice(_WORD.finditer(other), _RUN)))) >= _SHORTEST_RUN:
            known[length].update(run for run, _, _ in _runs(other, length))
    return known


def _spans_of(text: str, known: dict[int, set[int]]) -> list[tuple[int, int]]:
    found = [(start, stop) for length in known for run, start, stop in _runs(text, length) if run in known[length]]
    spans: list[tuple[int, int]] = []
    for start, stop in sorted(found):
        if spans and start <= spans[-1][1]:
            spans[-1] = spans[-1][0], max(stop, spans[-1][1])
        else:
            spans.append((start, stop))
    return spans


def _runs(text: str, length: int) -> Iterator[tuple[int, int, int]]:
    """The hash, start and end of each run of so many words."""
    words: deque[str] = deque(maxlen=length)
    starts: deque[int] = deque(maxlen=length)
    for word in _WORD.finditer(text):
        words.append(word[0].casefold())
        starts.append(word.start())
        if len(words) == length:
            yield hash(tuple(words)), starts[0], word.end()
