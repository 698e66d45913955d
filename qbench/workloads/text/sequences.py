"""Turns conversations and documents into sequences of token ids, one for each record."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from qbench.data.conversations import TextRecord
from qbench.store.suite_schema import USUAL_CONTEXT
from qbench.workloads.text.chat import Chat
from qbench.workloads.text.tokens import first_tokens, without_prefix
from qbench_quantizers.common.errors import QbenchError, at


@dataclass
class Sequences:
    """The records that were taken, with their ids and the positions whose predictions are scored."""

    records: list[TextRecord] = field(default_factory=list)
    ids: list[Sequence[int]] = field(default_factory=list)
    scored: list[Sequence[int]] = field(default_factory=list)
    tokens: int = 0  # towards the number that was asked for
    notices: list[str] = field(default_factory=list)


def take_sequences(
    tokenizer: Any,
    records: Sequence[TextRecord],
    tokens: int,
    context: int | None,
    longest: int,
    prefix: Sequence[int],
    arguments: Mapping[str, Any] | None,
    section: str,
) -> Sequences:
    """The first records, up to `tokens`: for fidelity those that are scored, and for calibration all that are read.

    With no `context`, a conversation may be as long as `longest`, and a document as long as a usual window.
    """
    found, chat, cut, empty = Sequences(), Chat(tokenizer, arguments), 0, 0
    for record in records:
        if found.tokens >= tokens:
            break
        with at(f"{section}.text", record.place):
            ids, scored, is_cut = encode_record(tokenizer, chat, record, context, longest, prefix)
        left = tokens - found.tokens
        cut, scored = cut + is_cut, scored[:left]
        if section == "calibration":
            ids = ids[:left]
        elif scored:
            ids = ids[: scored[-1] + 2]
        else:
            empty += 1
            continue
        found.tokens += len(ids) if section == "calibration" else len(scored)
        found.records.append(record)
        found.ids.append(array("i", ids))
        found.scored.append(array("i", scored))
    if not found.ids:
        raise QbenchError(f"{section}.text: no record has a token to score within its context. Raise `context`.")
    found.notices = list(_notices(section, cut, empty, chat))
    if found.tokens < tokens:
        found.notices.append(f"The {section} text gives only {found.tokens} of the {tokens} tokens asked for.")
    return found


def encode_record(
    tokenizer: Any, chat: Chat, record: TextRecord, context: int | None, longest: int, prefix: Sequence[int]
) -> tuple[list[int], list[int], bool]:
    """A record's ids within the context, the positions whose predictions are scored, and whether it lost its end."""
    room = context or (longest if record.messages else min(longest, USUAL_CONTEXT))
    ids, written = chat.encode(record) if record.messages else _document(tokenizer, record.text, room, prefix)
    return ids[:room], [index - 1 for index in written if 0 < index < room], len(ids) > room


def _document(tokenizer: Any, text: str, room: int, prefix: Sequence[int]) -> tuple[list[int], Sequence[int]]:
    ids = [*prefix, *without_prefix(first_tokens(tokenizer, text, room + 1 + len(prefix)), prefix)]
    return ids, range(len(prefix), len(ids))


def _notices(section: str, cut: int, empty: int, chat: Chat) -> Iterator[str]:
    if cut:
        yield f"{cut} of the {section} records are longer than the context, and lost their ends. `context` sets it."
    if empty:
        yield f"{empty} of the {section} records have no token to score within the context, and were left out."
    if chat.dropped_calls:
        yield "The chat template does not write tool calls, so the model saw none of those in the records."
    if chat.joined_system:
        yield "The chat template takes no system turn, so each was put before the user's first message."
