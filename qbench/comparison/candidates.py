"""Tells what kind of thing each candidate on the command line is."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from qbench.artifacts.gguf_listing import ListedFile, has_wildcard, list_gguf, split_repository
from qbench.artifacts.model_files import is_quantized_checkpoint
from qbench.artifacts.repositories import open_repository
from qbench.data.hub import Hub
from qbench.standalone.models import inline_table, is_inline_table
from qbench.store.cache import Cache
from qbench.store.results import BASELINE
from qbench_quantizers.checkpoint.files import CONFIG
from qbench_quantizers.common.errors import QbenchError, did_you_mean
from qbench_quantizers.common.files import user_path
from qbench_quantizers.common.options import family_of
from qbench_quantizers.formats import format_names
from qbench_quantizers.planning.endpoint import SERVER, is_url, parse_url
from qbench_quantizers.planning.methods import IMATRIX
from qbench_quantizers.planning.scheme import W8A8, is_mix, parse_scheme, scheme_names
from qbench_quantizers.saving.manifest import MANIFEST

FILES = "files"  # the label of the one table that lists every GGUF file
Table = dict[str, Any]
_HUB_PAGE = re.compile(r"\s*https?://(?:www\.)?(?:huggingface|hf)\.co/([\w.-]+/[\w.-]+)", re.IGNORECASE)


@dataclass
class Candidates:
    """The candidates as the tables of a suite in the working folder."""

    paths: list[str] = field(default_factory=list)  # of GGUF files, folders, globs and repositories
    files: list[ListedFile] = field(default_factory=list)  # what those list
    schemes: dict[str, Table] = field(default_factory=dict)
    checkpoints: dict[str, Table] = field(default_factory=dict)
    servers: dict[str, Table] = field(default_factory=dict)
    hub_bytes: dict[str, int] = field(default_factory=dict)  # of the weights of each checkpoint that is on the hub

    def add(self, given: str, cache: Cache, hub: Hub) -> None:
        if page := _HUB_PAGE.match(given):  # or it would be sent requests, and any key, as a server
            raise QbenchError(f'a candidate is a page of the hub, and no server. Write "{page[1]}" in its place.')
        if is_url(given):
            self._keep(self.servers, SERVER, {"url": parse_url(given)})
        elif is_inline_table(given):
            self._add_table(inline_table(given))
        elif (table := _named_scheme(name := given.strip().lower())) is not None:
            self._keep(self.schemes, name, table)
        elif (place := user_path(given)).is_dir() and is_quantized_checkpoint(place):
            self._keep(self.checkpoints, place.resolve().name, {"checkpoint": given})
        elif not (os.path.lexists(place) or "/" in given or has_wildcard(given) or name.endswith(".gguf")):
            hint = did_you_mean(given, [*scheme_names(), *map(str, Path().glob("[!.]*"))])
            raise QbenchError(
                f'"{given}" is no file, folder, scheme, repository ("org/repo") or URL.{hint} '
                "`qbench formats` lists the schemes."
            )
        elif listed := list_gguf(given, Path(), cache, hub):
            self.paths += [] if given in self.paths else [given]
            self.files += listed
        elif on_the_hub := split_repository(given, Path()):
            self._add_repository(*on_the_hub[:2], cache, hub)
        elif (place / CONFIG).is_file():
            raise QbenchError(f'"{given}" holds a checkpoint that is not quantized, and no GGUF file. Leave it out.')
        else:
            raise QbenchError(f'"{given}" holds no GGUF file and no checkpoint. Name a folder that does.')

    def _add_table(self, table: Table) -> None:
        scheme = parse_scheme(table)
        if scheme.file or scheme.endpoint or "checkpoint" in table:
            raise QbenchError("a file, a checkpoint or a server is named by itself, not in a table. Give it plainly.")
        self._keep(self.schemes, "custom", table)

    def _add_repository(self, name: str, revision: str | None, cache: Cache, hub: Hub) -> None:
        files = open_repository(name, revision, cache, hub).files
        if CONFIG not in files and MANIFEST not in files:
            raise QbenchError(f'"{name}" holds no GGUF file and no checkpoint. Name a repository that does.')
        short = name.partition("/")[2]
        table = {"checkpoint": name} | ({"revision": revision} if revision else {})
        label = self._keep(self.checkpoints, name if self._is_taken(short) else short, table)
        own = {file: size for file, (size, _) in files.items() if "/" not in file}
        sizes = (sum(own[file] for file in own if file.endswith(kind)) for kind in (".safetensors", ".bin"))
        self.hub_bytes[label] = next(filter(None, sizes), 0)

    def _keep(self, tables: dict[str, Table], name: str, table: Table) -> str:
        """Adds a table under a free name, unless it is there already. Returns its name."""
        if label := next((label for label, other in tables.items() if other == table), None):
            return label
        choices = (f"{name}-{number}" if number > 1 else name for number in count(1))
        tables[label := next(choice for choice in choices if not self._is_taken(choice))] = table
        return label

    def _is_taken(self, name: str) -> bool:
        return name.lower() in map(str.lower, (BASELINE, FILES, *self.schemes, *self.checkpoints, *self.servers))


def read_candidates(given: Sequence[str], cache: Cache) -> Candidates:
    if not given:
        raise QbenchError('there is no candidate. Name a GGUF file, a folder of them, or a scheme such as "int8".')
    candidates, hub = Candidates(), Hub()
    for one in given:
        if not one.strip():
            raise QbenchError("a candidate is empty. Remove it, or check the variable that it came from.")
        candidates.add(one, cache, hub)
    return candidates


def _named_scheme(name: str) -> Table | None:
    """The table of "int8" or "int4+gptq". A type that cannot do without an importance matrix gets one."""
    base, _, method = name.partition("+")
    if "/" in name or name.endswith(".gguf") or not (is_mix(base) or base in W8A8 or family_of(base) in format_names()):
        return None
    method = method or (IMATRIX if family_of(base) not in scheme_names() else "")
    table = parse_scheme(base).to_dict() if base in W8A8 else {"mix" if is_mix(base) else "weights": base}
    parse_scheme(table := table | ({"method": method} if method else {}))
    return table
