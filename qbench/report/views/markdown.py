"""report.md, in GitHub's dialect."""

import re
from collections.abc import Iterable
from functools import lru_cache

from qbench.report import text
from qbench.report.content.document import GLOSSARY, ModelReport, Report
from qbench.report.content.examples import TITLE, Passage
from qbench.report.content.tables import Comparison, Entry, Table, row_label
from qbench.store.results import Cell

# An underscore between letters or digits is never emphasis, so q4_k_m stays readable in the source.
# The last three alternatives stop bare addresses and :emoji: codes from being rewritten.
_INLINE = re.compile(r"[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|(?<![\w:]):(?=[\w+-]+:)")
_LIST_MARKER = re.compile(r"^(\d+(?=[.)](?: |$))|(?=[-+=]))")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


@lru_cache(maxsize=1 << 16)
def escape(words: str) -> str:
    return _INLINE.sub(r"\\\g<0>", text.visible(words)).translate(_ENTITIES)


def render_markdown(report: Report) -> str:
    blocks = [f"# qbench report: {escape(report.suite)}", _block(report.byline)]
    for model in report.models:
        blocks += [f"## What to ship: {escape(model.name)}", f"**{escape(model.answer.headline)}**"]
        blocks.append("\n".join(f"- {_block(line)}" for line in model.answer.details))
    blocks += ["## Summary", report.outcome]
    blocks += [f"> {_block(caution)}" for caution in report.cautions]
    for model in report.models:
        blocks.append(f"### {escape(model.name)}")
        for finding in model.findings:
            blocks += [f"**{escape(finding.topic.strip())}**", "\n".join(f"- {_block(s)}" for s in finding.sentences)]
    if report.notes:
        blocks += ["## Notes", _terms([(note.kind.capitalize(), note.text) for note in report.notes])]
    for model in report.models:
        blocks += _model(model)
    if report.gates:
        blocks += ["## Gates", _terms([(gate.kind.capitalize(), gate.text) for gate in report.gates])]
    if report.environment:
        blocks += ["## Environment", _terms(report.environment)]
    blocks += ["## Terms", _terms(list(GLOSSARY))]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _model(model: ModelReport) -> list[str]:
    comparison = Comparison(model.cells, model.ranking)
    blocks = [f"## {escape(model.name)}", _block(model.conditions), _table(comparison.overview(), model.cells)]
    for table in comparison.tables():
        blocks += [f"### {escape(table.title)}", _table(table, model.cells)]
    blocks += [f"({number}) {escape(note)}" for number, note in enumerate(comparison.footnotes, 1)]
    for scheme, changes in model.changes.items():
        blocks += [f"### {TITLE}: {escape(scheme)}", _block(changes.summary)]
        for example in changes.examples:
            blocks += [_block(example.heading), "\n".join(map(_passage, [*example.asked, *example.answers]))]
    return [*blocks, "### Protocol", _terms(model.protocol)] if model.protocol else blocks


def _passage(one: Passage) -> str:
    """Asterisks cannot mark a token that starts with a space or inside a word, and an element can."""
    marked = one.marked and f"<b>{escape(f'[[{one.marked}]]')}</b>"
    return f"- **{escape(one.label.strip())}:** {escape(one.before)}{marked}{escape(one.after)}"


def _block(words: str) -> str:
    """Text that starts a block, where a leading digit or dash would open a list."""
    return _LIST_MARKER.sub(r"\1\\", escape(words.lstrip()))


def _terms(terms: list[tuple[str, str]]) -> str:
    return "\n".join(f"- **{escape(term.strip())}:** {escape(words)}" for term, words in terms)


def _table(table: Table, cells: list[Cell]) -> str:
    columns = [(False, ["scheme", *(escape(row_label(cell)) for cell in cells)])]
    columns += [(column.numeric, [escape(column.title), *map(_entry, column.entries)]) for column in table.columns]
    padded = []
    for numeric, fields in columns:
        width = max(3, *map(len, fields))
        title, *body = (field.rjust(width) if numeric else field.ljust(width) for field in fields)
        padded.append([title, "-" * (width - 1) + (":" if numeric else "-"), *body])
    return table_text(zip(*padded, strict=True))


def table_text(rows: Iterable[Iterable[str]]) -> str:
    """The second row is the rule under the titles."""
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _entry(entry: Entry) -> str:
    return f"{escape(entry.marked)} {entry.interval.translate(_ENTITIES)}".rstrip()
