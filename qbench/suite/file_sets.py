"""Turns each scheme whose `file` is a folder, a glob, a repository or a list into one scheme for each GGUF file."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from qbench.artifacts.gguf_listing import ListedFile, has_wildcard, list_gguf, split_repository
from qbench.artifacts.model_files import is_quantized_checkpoint
from qbench.artifacts.models import ModelRef
from qbench.data.hub import Hub
from qbench.gates.targets import is_for, literal
from qbench.report import text
from qbench.stats.metrics import FILE_METRIC
from qbench.store.cache import Cache
from qbench.store.results import BASELINE
from qbench.store.suite_schema import Document, Gate
from qbench.suite.schemes import check_owners, parse_table
from qbench_quantizers.checkpoint.files import CONFIG
from qbench_quantizers.common.errors import QbenchError, at, described
from qbench_quantizers.common.files import user_path
from qbench_quantizers.gguf.quantizing.request import parse_size
from qbench_quantizers.planning.third_party import parse_text

_SWITCHES = ("drop_downloads", "any_pre_tokenizer")
_OWN_KEYS = ("max_size", *_SWITCHES)
_MOST_NAMED = 12
_REFERENCE = "the reference itself"


class Member(NamedTuple):
    """A file that a table lists."""

    file: ListedFile
    table: str  # its label
    drop: bool  # whether its download is removed once it is scored
    any_pre_tokenizer: bool  # whether one that is not the model's is only a notice
    left_out: str | None  # why it has no cell


@dataclass(frozen=True)
class FileSets:
    scored: dict[str, Member] = field(default_factory=dict)  # by the name of its scheme
    left_out: list[Member] = field(default_factory=list)
    notices: dict[str, list[str]] = field(default_factory=dict)  # on what is left out, by the model's name

    @property
    def on_the_hub(self) -> bool:
        return any(one.file.repository for one in (*self.scored.values(), *self.left_out))

    def rows(self) -> list[tuple[str, str, str]]:
        """Each file's name, its size, and why it is left out."""
        scored = [(name, text.size(one.file.nbytes), "") for name, one in self.scored.items()]
        return scored + [
            (one.file.stem, text.size(one.file.nbytes), f"left out: {one.left_out}") for one in self.left_out
        ]


def expand_files(document: Document, models: list[ModelRef], folder: Path, cache: Cache) -> tuple[Document, FileSets]:
    """Returns the suite with a table for each file, in place of those that list several. It downloads nothing."""
    wanted, hub = {name.lower() for name in document.schemes}, Hub()
    tables, members = dict(document.scheme), {}
    notices: dict[str, list[str]] = defaultdict(list)
    for label, table in document.scheme.items():
        with at(f"scheme.{label}"):
            if not _lists_files(table, folder):
                continue
            tables[label] = {key: value for key, value in table.items() if key not in _OWN_KEYS}
            parse_table(tables[label] | {"file": "any.gguf"}, label, folder)  # its other keys, before the hub is asked
            if isinstance(table["file"], list):
                tables[label]["file"] = next(iter(table["file"]), "")
            if label.lower() in wanted:
                check_owners(table, [model.name for model in models], "file")
                owners = [model for model in models if is_for(table, model.name)]
                members[label] = _members(label, table, owners, folder, cache, hub)
                for model in owners:
                    notices[model.name] += _notices(members[label])
    if not members:
        return document.model_copy(update={"scheme": tables}), FileSets()
    every = [one for own in members.values() for one in own]
    scored = _named([one for one in every if not one.left_out], document)
    names = {label.lower(): [name for name, one in scored.items() if one.table == label] for label in members}
    own = {name: tables[one.table] | {"file": one.file.path} for name, one in scored.items()}
    changes = {
        "schemes": _replaced(document.schemes, names),
        "scheme": {label: table for label, table in tables.items() if label not in members} | own,
        "gates": [_for_each_file(gate, names) for gate in document.gates],
        "rank_by": document.rank_by or FILE_METRIC,
    }
    return document.model_copy(update=changes), FileSets(scored, [one for one in every if one.left_out], dict(notices))


def size_limit(given: object) -> int:
    """The bytes in a size such as "8GB", or in a whole number."""
    if not isinstance(given, str | int) or isinstance(given, bool):
        raise QbenchError(f'expected a size such as "8GB", not {described(given)}.')
    return parse_size(str(given), 1000)


def _lists_files(table: dict[str, Any], folder: Path) -> bool:
    """One local file is a scheme as it stands, and so is the folder of a quantized checkpoint."""
    path = table.get("file")
    if isinstance(path, list) or (path is not None and table.keys() & _OWN_KEYS):
        return True
    if not isinstance(path, str) or not path.strip():
        return False
    with at("file"):
        place = folder / user_path(path)
    if place.is_dir():
        has_files = any(one.suffix.lower() == ".gguf" for one in place.rglob("*"))
        return not (place / CONFIG).is_file() or (has_files and not is_quantized_checkpoint(place))
    return not os.path.lexists(place) and (has_wildcard(path) or split_repository(path, folder) is not None)


def _members(
    label: str, table: dict[str, Any], models: list[ModelRef], folder: Path, cache: Cache, hub: Hub
) -> list[Member]:
    """The table's files, each once, the smallest first."""
    with at("max_size"):
        limit = size_limit(table["max_size"]) if "max_size" in table else None
    for key in _SWITCHES:
        if not isinstance(table.get(key, False), bool):
            raise QbenchError(f"{key}: expected true or false, not {described(table[key])}.")
    drop, any_pre_tokenizer = (table.get(key, False) for key in _SWITCHES)
    found: dict[tuple[str, ...], ListedFile] = {}
    for given in table["file"] if isinstance(table["file"], list) else [table["file"]]:
        path = parse_text(given, "file", 'a GGUF file, a folder, a glob or "org/repo:*.gguf"')
        with at("file"):
            if not (listed := list_gguf(path, folder, cache, hub)):
                raise QbenchError(f'"{path}" holds no GGUF file. A quantized checkpoint is named with `checkpoint`.')
        found |= {one.place: one for one in listed if one.is_named or one.place not in found}
    files = sorted(found.values(), key=lambda one: one.nbytes)
    members = [Member(one, label, drop, any_pre_tokenizer, why_left_out(one, limit, models)) for one in files]
    if all(one.left_out for one in members):
        raise QbenchError(f"file: no file is left to score. {' '.join(_notices(members)) or 'Name one.'}")
    return members


def why_left_out(file: ListedFile, limit: int | None, models: list[ModelRef]) -> str | None:
    if file.other_kind is not None:
        return file.other_kind
    if not file.is_named and all(_is_model(file, model) for model in models):
        return _REFERENCE
    return f"over the size limit of {text.size(limit)}" if limit is not None and file.nbytes > limit else None


def _is_model(file: ListedFile, model: ModelRef) -> bool:
    if model.listed is not None:
        return model.listed.place == file.place
    return model.folder is not None and (*model.folder.resolve().parts, model.file) == file.place


def _notices(members: list[Member]) -> list[str]:
    by_reason = defaultdict(list)
    for one in members:
        if one.left_out:
            by_reason[one.left_out].append(f"{one.file.stem} ({text.size(one.file.nbytes)})")
    return [f"Left out as {reason}: {text.listed(names, _MOST_NAMED)}." for reason, names in by_reason.items()]


def _named(members: list[Member], document: Document) -> dict[str, Member]:
    """A file's scheme is its stem. Where stems meet, each gets in front what tells them apart."""
    labels = {one.table.lower() for one in members}
    taken = {name.lower() for name in (*document.schemes, *document.scheme)} - labels | {BASELINE}
    names, by_stem = {}, defaultdict(list)
    for one in members:
        if one.file.is_named and isinstance(document.scheme[one.table]["file"], str):
            names[one] = one.table  # as for any table that names one file
        else:
            by_stem[one.file.stem.lower()].append(one)
    taken |= {name.lower() for name in names.values()}
    for stem, namesakes in by_stem.items():
        is_free = len(namesakes) == 1 and stem not in taken and stem.strip()
        for one, prefix in zip(namesakes, [""] if is_free else _prefixes(namesakes), strict=True):
            name = re.sub(":+", ":", prefix + one.file.stem)  # two would end a model's name in an id
            choices = (f"{name}-{number}" if number > 1 else name for number in count(1))
            names[one] = next(choice for choice in choices if choice.lower() not in taken)
            taken.add(names[one].lower())
    return {names[one]: one for one in members}


def _prefixes(namesakes: list[Member]) -> list[str]:
    """The nearest folders, or the uploaders, that differ; or else the tables."""

    def origins(file: ListedFile) -> list[str]:
        if file.repository is None:
            return list(reversed(file.place[1:-1]))
        return [*file.place[1:-1], file.repository.commit[:7]]

    def distinct(choice: tuple[str, ...]) -> int:
        return len({word.lower() for word in choice})

    choices = list(zip(*(origins(one.file) for one in namesakes), strict=False))
    places, tables = max(choices or [("file",) * len(namesakes)], key=distinct), tuple(one.table for one in namesakes)
    both = tuple(map("{}/{}".format, tables, places))
    return [f"{word}/" for word in max((places, tables, both), key=distinct)]


def _replaced(names: list[str], by_label: dict[str, list[str]]) -> list[str]:
    return [one for name in names for one in by_label.get(name.lower(), [name])]


def _for_each_file(gate: Gate, by_label: dict[str, list[str]]) -> Gate:
    globs = {label: list(map(literal, names)) for label, names in by_label.items()}
    return gate.model_copy(update={"schemes": _replaced(gate.schemes, globs)}) if gate.schemes else gate
