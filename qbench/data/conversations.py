"""Conversations and documents as data: reading them in their usual forms, and sampling them with a seed."""

import hashlib
import heapq
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from qbench.data.records import Record, matching_name, read_records
from qbench_quantizers.common.errors import QbenchError, at

RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
GENERATED = "generated_ids"  # the key of a reply's token ids, where the model itself wrote it
_TURN_COLUMNS = ("messages", "conversations", "conversation")
_PAIR_COLUMNS = {"prompt": ("completion", "response"), "instruction": ("output", "response"), "question": ("answer",)}
_ANSWER_COLUMNS = tuple(name for names in _PAIR_COLUMNS.values() for name in names)
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_FORMS = 'Write each record as {"messages": [...]}, {"prompt": "...", "completion": "..."} or {"text": "..."}.'

Message = dict[str, Any]


class TextRecord(NamedTuple):
    """A conversation in OpenAI's form, or else a document."""

    messages: list[Message]
    text: str = ""
    tools: list[Any] | None = None
    category: str | None = None
    is_pair: bool = False  # a prompt and its completion, which a model with no chat template reads as one text
    place: str = ""  # in its file, such as "line 3"

    @property
    def key(self) -> str:
        """A digest of its content, by which records are ordered. A generated reply leaves it as it was."""
        given = self.messages[:-1] if self.generated_ids else self.messages
        return hashlib.sha256(json.dumps([given, self.text, self.tools], sort_keys=True).encode()).hexdigest()

    @property
    def generated_ids(self) -> list[int]:
        """The tokens of its last turn, if the model itself wrote that."""
        return self.messages[-1].get(GENERATED, []) if self.messages else []

    @property
    def scored_text(self) -> str:
        """The document, or what the assistant says."""
        turns = (turn for turn in self.messages if turn["role"] == "assistant")
        said = (turn.get(part) for turn in turns for part in ("reasoning_content", "content"))
        return self.text or "\n\n".join(filter(None, said))

    @property
    def is_answered(self) -> bool:
        return not self.messages or any(turn["role"] == "assistant" for turn in self.messages)


Corpus = str | list[TextRecord]  # plain text, which is cut into windows; or records, each of which is one sequence


def file_rows(path: Path) -> Iterator[Record]:
    """The rows of a file that has one of `RECORD_SUFFIXES`."""
    if path.suffix.lower() != ".parquet":
        yield from read_records(path, "text", *_TURN_COLUMNS, *_PAIR_COLUMNS, *_ANSWER_COLUMNS)
        return
    import pyarrow.parquet  # slow to import

    try:
        rows = (row for batch in pyarrow.parquet.ParquetFile(path).iter_batches(256) for row in batch.to_pylist())
        yield from (Record(f"{path}: row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise QbenchError(f"{path} is not a whole Parquet file: {error}. Write it again.") from None


def holds_records(row: Record, column: str | None) -> bool:
    """Whether a data set with this row is of conversations or categories, and not of lines of one running text."""
    if column is not None:
        return isinstance(row.get(column), list)
    if matching_name("text", row.values) is None:
        return any(matching_name(name, row.values) for name in (*_TURN_COLUMNS, *_PAIR_COLUMNS))
    return any(map(row.get, _TURN_COLUMNS)) or matching_name("category", row.values) is not None


def sample(
    rows: Iterable[Record], characters: int | None, column: str | None, *, calibration: bool
) -> list[TextRecord]:
    """Distinct records in a seeded order, as many as hold so many scored characters.

    The order follows from each record's content alone, so it survives shuffling the file or adding to it. Calibration
    goes through it from the other end, and so meets the scored records last.
    """
    kept: list[tuple[int, int, TextRecord]] = []  # a heap whose top is the last in the order
    seen, total = set[int](), 0
    for record in filter(None, (parse_record(row, column) for row in rows)):
        if (rank := int(record.key, 16) * (1 if calibration else -1)) not in seen:
            seen.add(rank)
            heapq.heappush(
                kept, (rank, size := max(len(record.scored_text), 256 * (not record.is_answered), 1), record)
            )
            total += size
            while characters is not None and total - kept[0][1] >= characters:
                rank, size, _ = heapq.heappop(kept)
                seen.remove(rank)
                total -= size
    records = [record for *_, record in sorted(kept, reverse=True)]
    # Categories that differ only in letter case are one, under the commonest spelling.
    counted = Counter(record.category for record in records if record.category)
    spelling = {name.casefold(): name for name in sorted(counted, key=lambda name: (counted[name], name))}
    return [record._replace(category=record.category and spelling[record.category.casefold()]) for record in records]


def as_file(corpus: Corpus) -> tuple[str, str]:
    """The suffix and the content of a file that reads back as the same text or records."""

    def row(record: TextRecord) -> dict[str, Any]:
        if record.is_pair:
            pair = dict(zip(("prompt", "completion"), (turn["content"] for turn in record.messages), strict=False))
            return pair | ({GENERATED: record.generated_ids} if record.generated_ids else {})
        return {"messages": record.messages, "tools": record.tools} if record.messages else {"text": record.text}

    if isinstance(corpus, str):
        return ".txt", corpus
    return ".jsonl", "".join(json.dumps(row(one) | {"category": one.category}) + "\n" for one in corpus)


def parse_record(row: Record, column: str | None = None) -> TextRecord | None:
    """The row as a conversation or a document. None for an empty one. `column` overrides where its content is."""
    with at(row.place):
        category = "" if row.get("category") is None else " ".join(str(row.get("category")).split())
        record = TextRecord([], category=category or None, place=row.place.rpartition(": ")[2])
        named = row.get(column) if column else None
        turns = named if column else next(filter(None, (_decoded(row.get(name)) for name in _TURN_COLUMNS)), None)
        prompt = next((name for name in _PAIR_COLUMNS if row.get(name)), None)
        if column and not isinstance(named, list):
            return _document(record, named)
        if turns is None and (prompt is None or (row.get("text") and not any(map(row.get, _PAIR_COLUMNS[prompt])))):
            if not any(matching_name(name, row.values) for name in ("text", *_TURN_COLUMNS, *_PAIR_COLUMNS)):
                raise QbenchError(f"it has only {', '.join(row.values)[:200] or 'no keys'}. {_FORMS}")
            if not row.get("text") and (answer := next(filter(row.get, _ANSWER_COLUMNS), None)):
                raise QbenchError(f"its `{answer}` has no prompt. Fill that in, or remove the record.")
            return _document(record, row.get("text"))
        is_pair = turns is None and isinstance(row.get(str(prompt)), str)
        turns = _pair(row, str(prompt)) if turns is None else turns
        if not isinstance(turns, list):
            raise QbenchError(f"its conversation is no list of turns. {_FORMS}")
        messages = [_message(number, turn) for number, turn in enumerate(turns, 1)]
        if (system := row.get("system")) and isinstance(system, str) and messages[0]["role"] != "system":
            messages, is_pair = [{"role": "system", "content": system}, *messages], False
        tools = _without_nulls(_decoded(row.get("tools"))) or None
        if tools is not None and not (isinstance(tools, list) and all(isinstance(one, dict) for one in tools)):
            raise QbenchError("`tools` is no list of objects. Give each tool's JSON schema.")
        return record._replace(messages=messages, tools=tools, is_pair=is_pair and not tools) if messages else None


def _document(record: TextRecord, text: Any) -> TextRecord | None:
    if text is not None and not isinstance(text, str):
        raise QbenchError(f"its text is no string. {_FORMS}")
    return record._replace(text=text) if text and text.strip() else None


def _pair(row: Record, name: str) -> list[Any]:
    """The turns of a prompt and its completion. Either may itself be a list of turns."""
    prompt, answer = row.get(name), next(filter(None, map(row.get, _PAIR_COLUMNS[name])), None)
    if name == "instruction" and isinstance(prompt, str) and isinstance(more := row.get("input"), str) and more:
        prompt += f"\n\n{more}"  # as in Alpaca
    if row.get(GENERATED) and not isinstance(answer, list):
        answer = [{"role": "assistant", "content": answer, GENERATED: row.get(GENERATED)}]
    parts = [("user", prompt), *([("assistant", answer)] if answer else [])]
    listed = (part if isinstance(part, list) else [{"role": role, "content": str(part)}] for role, part in parts)
    return [turn for turns in listed for turn in turns]


def _message(number: int, given: Any) -> Message:
    """One turn with the keys that chat templates read."""
    with at(f"turn {number}"):
        if not isinstance(given, Mapping):
            raise QbenchError('it is no object. Write it as {"role": "user", "content": "..."}.')
        turn = {str(key).strip().lower(): value for key, value in given.items() if value is not None}
        speaker = str(turn.get("role", turn.get("from", ""))).strip().lower()
        if speaker not in _ROLES:
            raise QbenchError(f'unknown role "{speaker}". Use system, user, assistant or tool.')
        content, thought = _content(turn.get("content", turn.get("value", turn.get("refusal", ""))))
        message: Message = {"role": _ROLES[speaker], "content": content}
        calls = _decoded(turn.get("tool_calls")) or [one for one in [turn.get("function_call")] if one]
        if speaker == "function_call":  # ShareGPT writes the call as the turn's text
            calls, message["content"] = _decoded(content), ""
        if calls:
            message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
        if reasoning := next(filter(None, (*map(turn.get, _REASONING), thought)), None):
            message["reasoning_content"] = _content(reasoning)[0]
        if (ids := _decoded(turn.get(GENERATED))) and message["role"] == "assistant":
            if not (isinstance(ids, list) and all(type(one) is int and 0 <= one < 1 << 31 for one in ids)):
                raise QbenchError(f"`{GENERATED}` is no list of token ids. Remove it.")
            message[GENERATED] = ids
        return message | {key: str(turn[key]) for key in ("name", "tool_call_id") if key in turn}


def _content(given: Any) -> tuple[str, str]:
    """A turn's text and its reasoning, from a string or a list of content parts."""
    if not isinstance(given, list):
        return json.dumps(given, ensure_ascii=False) if isinstance(given, dict) else str(given), ""
    texts, thoughts = list[str](), list[str]()
    for part in (one if isinstance(one, Mapping) else {"text": one} for one in given):
        kind = part.get("type") or "text"
        text = part.get("text") if part.get("text") is not None else part.get(kind)
        if kind not in ("text", "input_text", "output_text", "refusal", *_REASONING) or not isinstance(text, str):
            raise QbenchError(f'it holds a part of type "{kind}", and only text is scored. Remove the record or part.')
        (thoughts if kind in _REASONING else texts).append(text)
    return "".join(texts), "".join(thoughts)


def _tool_call(call: Any) -> dict[str, Any]:
    """OpenAI gives the arguments as JSON in a string, and templates expect an object."""
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise QbenchError('a tool call has no name. Write {"function": {"name": "...", "arguments": {...}}}.')
    called = {"name": function["name"], "arguments": _without_nulls(_decoded(function.get("arguments") or {}))}
    return {"type": "function", "function": called} | ({"id": call["id"]} if call.get("id") else {})


def _decoded(value: Any) -> Any:
    """A list or object that a CSV cell or an API holds as JSON in a string. Any other value is returned as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        try:
            return json.loads(value, strict=False)
        except (ValueError, RecursionError):
            return value
    return value


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object the keys of all the others, as nulls."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(one) for key, one in value.items() if one is not None}
    return [_without_nulls(one) for one in value] if isinstance(value, list) else value
