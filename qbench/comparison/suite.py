"""Writes the suite of a comparison."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from qbench.artifacts.gguf_listing import has_wildcard, split_repository
from qbench.artifacts.gguf_models import gguf_ref
from qbench.artifacts.models import ModelRef, fetcher, has_chat_template
from qbench.comparison.candidates import FILES, Candidates, Table, read_candidates
from qbench.comparison.runtime import choose_runtime
from qbench.data.conversations import RECORD_SUFFIXES
from qbench.execute.engine import Options, checked_memory, results_folder
from qbench.execute.listener import Listener
from qbench.gates.targets import literal
from qbench.report import text
from qbench.standalone.request import read_option
from qbench.stats.metrics import FILE_METRIC
from qbench.store.cache import Cache, digest
from qbench.store.files import read_text, relative_to
from qbench.store.results import BASELINE, LLAMA_CPP
from qbench.store.suite_schema import BUILTIN_TEXT, SELF_CHAT, USUAL_CONTEXT, Document, Fidelity, Speed, explain
from qbench.suite.file_sets import size_limit, why_left_out
from qbench.suite.load import Suite, read_suite
from qbench.suite.writing import toml_key, toml_table, toml_value
from qbench_quantizers.checkpoint.files import CONFIG, is_hub_id, read_table
from qbench_quantizers.common.atomic import write_text
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.common.files import user_path
from qbench_quantizers.gguf.container.header import open_model
from qbench_quantizers.planning.endpoint import is_url, parse_endpoint

DEFAULT_OUT, SUITE = Path("results", "compare"), "suite.toml"
_HEADER = "# Written by `qbench compare`, which will replace it. To repeat the comparison:"
_TEXT_SUFFIXES = (*RECORD_SUFFIXES, ".txt", ".md", ".raw", ".text")
_FLAGS = {
    r"fidelity\.text": "--data",
    r"fidelity\.(?=tokens|context|precision)": "--",
    r"tasks\.names(\[\d+\])?": "--tasks",
    r"\bkv_cache:": "--kv-cache:",
    r"\bserved_model\b( = )?": "--served-model ",
    r"\bapi_key_env\b( = )?": "--api-key-env ",
}


@dataclass(frozen=True)
class Comparison:
    """What `qbench compare` is asked. The options that do not change a figure are the run's `Options`."""

    reference: str
    candidates: Sequence[str]
    revision: str | None = None
    data: str | None = None
    tokens: int | None = None
    context: int | None = None
    precision: str | None = None
    tasks: Sequence[str] = ()
    speed: bool = False
    runtime: str | None = None
    kv_cache: str | None = None
    max_size: str | int | None = None
    drop_downloads: bool = False
    served_model: str | None = None
    api_key_env: str | None = None


def write_suite(asked: Comparison, options: Options, listener: Listener) -> Path | None:
    """Lists the candidates, writes the suite into `options.out`, and returns its path. Earlier results are withdrawn.

    With `options.collect_only` it only lists them, and returns None.
    """
    out, cache = options.out or DEFAULT_OUT, Cache()
    folder = results_folder(path := out / SUITE, options, listener.notice)
    with at("--max-size"):
        limit = None if asked.max_size is None else size_limit(asked.max_size)
    checked_memory(options.memory)
    fidelity = _fidelity(asked, out)
    if not options.collect_only:
        _check_ours(path)
        folder.withdraw()
    asked = _with_reference(asked, listener)
    model = _read(asked, {}, cache, options.trust_remote_code).cells[0].model
    found = read_candidates(asked.candidates, cache)
    tables = _tables(asked, found, model, limit, options, listener)
    listed = _read(asked, tables, cache, options.trust_remote_code)
    others = [(cell.scheme_name, "", "") for cell in listed.cells if cell.scheme and not cell.scheme.file]
    if listed.files.on_the_hub or options.collect_only:
        listener.files([*listed.files.rows(), *others])
    if options.collect_only:
        return None

    with at("the reference"):
        is_chat, held = _facts(model, cache, options.trust_remote_code)
    fidelity = {"text": SELF_CHAT if is_chat else BUILTIN_TEXT} | fidelity
    if held < USUAL_CONTEXT and isinstance(fidelity["text"], str) and not _has_records(fidelity["text"]):
        fidelity.setdefault("context", held)
    tasks = [name for given in asked.tasks for name in re.findall(r"[^,\s]+", given)]
    lines = [*_opening(asked, tables, options, out), *toml_table("fidelity", fidelity)]
    lines += toml_table("tasks", {"names": tasks}) if tasks else []
    lines += toml_table("speed", _speed(held)) if asked.speed else []
    lines += _size_gates(found, tables, limit, model) if limit is not None else []
    folder.create()
    write_text(path, "\n".join(lines) + "\n")
    return path


@contextmanager
def naming_flags(out: Path | None) -> Iterator[None]:
    """Errors inside it name the command's options, and not the keys of the suite that it wrote."""
    try:
        yield
    except QbenchError as error:
        suite = re.escape(str((out or DEFAULT_OUT) / SUITE))
        message = re.sub(rf"^({suite}: )?(models\[0\]: |scheme\.{FILES}: (file: )?)?", "", str(error))
        for key, flag in _FLAGS.items():
            message = re.sub(key, flag, message)
        error.args = (message.replace(" :", ":"),)
        raise


def _check_ours(path: Path) -> None:
    if os.path.lexists(path) and not read_text(path, len(_HEADER)).startswith(_HEADER):
        raise QbenchError(
            f"{path} was not written by `qbench compare`, and is left as it is. Give --out another folder."
        )


def _read(asked: Comparison, tables: dict[str, Table], cache: Cache, trust_remote_code: bool) -> Suite:
    """Checks the reference and the candidates as a suite in the working folder, which downloads nothing."""
    document = {
        "models": [{"path": asked.reference, "revision": asked.revision}],
        "schemes": list(tables) or [BASELINE],
        "scheme": {label: table for label, table in tables.items() if table},
    }
    try:
        return read_suite(Path(SUITE), Document.model_validate(document), cache, trust_remote_code)
    except QbenchError as error:
        message = str(error).removeprefix(f"{SUITE}: ")
        raise QbenchError(re.sub(r"^models\[0\]", "the reference", message)) from None


def _with_reference(asked: Comparison, listener: Listener) -> Comparison:
    """Where the reference is one among several GGUF files, the comparison with that file named."""
    if not asked.reference.strip() or asked.revision == "":
        raise QbenchError(
            "the reference or its revision is empty. Name a hub id, a checkpoint's folder or a GGUF file."
        )
    if is_url(asked.reference):
        raise QbenchError("the reference cannot be a server. Name the float model first, and the URL after it.")
    with at("the reference"):
        if (found := gguf_ref(asked.reference, Path(), asked.revision, ask_hub=True)) is None:
            return asked
    path = found.listed.path if found.listed else str(Path(found.folder or "", str(found.file)))
    if user_path(path) == user_path(asked.reference):
        return asked
    listener.announce(f"The reference is {path}" + (f" ({text.size(found.listed.nbytes)})." if found.listed else "."))
    return replace(asked, reference=path, revision=None)


def _opening(asked: Comparison, tables: dict[str, Table], options: Options, out: Path) -> list[str]:
    """The lines that name the model and the schemes."""
    command = ["qbench", "run", SUITE, "--out", "."] + ["--trust-remote-code"] * options.trust_remote_code
    command += ["--memory", str(options.memory)] if options.memory else []
    command += ["--data-dir", str(user_path(options.data_dir).absolute())] if options.data_dir else []
    path = _in_suite(asked.reference, out)
    keys: Table = {
        "models": [{"path": path, "revision": asked.revision} if asked.revision else path],
        "schemes": list(tables),
    }
    keys |= {"rank_by": FILE_METRIC} | ({} if options.show is None else {"examples": options.show})
    lines = [_HEADER, f"#   {text.visible(shlex.join(command))}", ""]
    lines += [f"{key} = {toml_value(value)}" for key, value in keys.items()]
    for label, table in tables.items():
        moved: Table = {"file": [_in_suite(one, out) for one in table["file"]]} if "file" in table else {}
        moved |= {"checkpoint": _in_suite(table["checkpoint"], out)} if "checkpoint" in table else {}
        lines += toml_table(f"scheme.{toml_key(label)}", table | moved) if table else []
    return lines


def _in_suite(path: str, out: Path) -> str:
    """A path on the command line as a suite in `out` names it. A name on the hub stays as it is."""
    place = user_path(path)
    is_local = os.path.lexists(place) or (has_wildcard(path) and not split_repository(path, Path()))
    return relative_to(out, place) if is_local and not place.is_absolute() else path


def _tables(
    asked: Comparison, found: Candidates, model: ModelRef, limit: int | None, options: Options, listener: Listener
) -> dict[str, Table]:
    """Each candidate's table by its label. That of a built-in scheme is empty."""
    files = [one for one in found.files if not (one.problem or why_left_out(one, limit, [model]))]
    choice = choose_runtime(asked.runtime, model, files, asked.kv_cache, options.trust_remote_code)
    served = {"runtime": None if choice.runtime == model.backend else choice.runtime, "kv_cache": asked.kv_cache}
    served = {key: value for key, value in served.items() if value}
    tables: dict[str, Table] = {}
    if found.paths:
        listener.announce(f"GGUF files are scored in {choice.runtime}, {choice.why}.")
        own = {"max_size": asked.max_size, "drop_downloads": asked.drop_downloads, "any_pre_tokenizer": True}
        tables[FILES] = {"file": found.paths} | served | {key: value for key, value in own.items() if value}
    apart = list(found.checkpoints)
    for label, table in found.schemes.items():
        if choice.runtime != LLAMA_CPP or _is_whole_mix(table):
            table = served | table
        else:
            apart.append(label)
        tables[label] = {} if list(table.values()) == [label] else table
    if apart and model.is_gguf:
        raise QbenchError(
            f"{text.listed(apart)} can be scored only against the float checkpoint, and the reference is a GGUF file. "
            "Name the checkpoint as the reference, or keep to GGUF files, mixes such as q4_k_m, and servers."
        )
    for label, table in found.checkpoints.items():
        if limit is not None and (nbytes := found.hub_bytes.get(label, 0)) > limit:
            listener.notice(f"Left out as over the size limit of {text.size(limit)}: {label} ({text.size(nbytes)}).")
        else:
            tables[label] = table
    server = {"served_model": asked.served_model, "api_key_env": asked.api_key_env}
    for label, table in found.servers.items():
        tables[label] = table | {key: value for key, value in server.items() if value is not None}
        parse_endpoint(tables[label])  # before a key that was given by mistake is written down
    if not found.servers and (unused := next((key for key in server if server[key] is not None), None)):
        raise QbenchError(f"{unused}: it is for a server, and no candidate is a URL. Add one, or drop this.")
    if asked.kv_cache and not any("kv_cache" in table for table in tables.values()):
        raise QbenchError(
            f"--kv-cache: no candidate runs in {choice.runtime}. Name a GGUF file or a mix, or drop this."
        )
    if served and (apart := [label for label in (*apart, *found.servers) if label in tables]):
        flags = text.listed([choice.runtime] * ("runtime" in served) + ["--kv-cache"] * ("kv_cache" in served))
        listener.notice(f"Scored without {flags}, which only GGUF files and mixes take: {text.listed(apart)}.")
    if not tables:
        raise QbenchError("--max-size: no candidate is within it. Raise it.")
    return tables


def _is_whole_mix(table: Table) -> bool:
    """Whether llama-quantize could write it."""
    return (
        "mix" in table and table.get("method", "imatrix") == "imatrix" and table.keys() <= {"mix", "method", "effort"}
    )


def _size_gates(found: Candidates, tables: dict[str, Table], limit: int, model: ModelRef) -> list[str]:
    """With a limit on size, the answer is the best that fits. A scheme's size is known only once it is measured."""
    sized = [label for label in tables if label not in found.servers]
    stored = [label for label in sized if model.is_gguf or tables[label].keys() & {"file", "checkpoint", "runtime"}]
    packed = [label for label in sized if label not in stored]
    gates = (
        {"metric": key, "schemes": list(map(literal, own)), "max": limit}
        for key, own in ((FILE_METRIC, stored), ("weight_bytes", packed))
    )
    return [line for gate in gates if gate["schemes"] for line in toml_table("[gates]", gate)]


def _fidelity(asked: Comparison, out: Path) -> dict[str, Any]:
    given = {"tokens": asked.tokens, "context": asked.context, "precision": asked.precision}
    section: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    try:
        tokens = Fidelity.model_validate(section).tokens
    except ValidationError as error:
        raise QbenchError(f"--{explain(error)}") from None
    if (data := asked.data) is None:
        return section
    if dataset := named_dataset(data):
        return {"text": dataset | {"dataset": _in_suite(dataset["dataset"], out)}} | section
    read_option("--data", data, tokens)
    return {"text": _in_suite(data, out)} | section


def named_dataset(data: str) -> dict[str, Any] | None:
    """Returns the keys of the data set that --data names, as a folder or as org/name:config. None for a text."""
    name, _, config = data.partition(":")
    if user_path(data).is_dir():
        return {"dataset": data}
    if "/" in name and is_hub_id(name) and not (user_path(data).exists() or name.lower().endswith(_TEXT_SUFFIXES)):
        return {"dataset": name, "config": config or None}
    return None


def _has_records(source: str) -> bool:
    return source.lower() == SELF_CHAT or source.lower().endswith(RECORD_SUFFIXES)


def _facts(model: ModelRef, cache: Cache, trust_remote_code: bool) -> tuple[bool, int]:
    """Whether the model has a chat template, and how many tokens it holds, up to the usual context."""

    def find() -> tuple[bool, int]:
        folder, stated = fetcher(model, trust_remote_code)(False), []
        if model.is_gguf:
            metadata = open_model(folder / str(model.file), any_type=True).metadata
            stated = [metadata.get(f"{metadata.get('general.architecture')}.context_length")]
        elif model.file is None:
            stated = list(map(read_table(folder / CONFIG).get, ("max_position_embeddings", "n_positions")))
        return has_chat_template(model), min([USUAL_CONTEXT, *(one for one in stated if type(one) is int and one > 1)])

    # Only its download shows them for a GGUF file, so they are kept.
    is_chat, held = cache.remember(digest("facts", model.listed.fingerprint(cache)), find) if model.listed else find()
    return is_chat, held


def _speed(held: int) -> dict[str, int]:
    usual = Speed()
    return (
        {}
        if held >= usual.prompt + usual.generate
        else {"prompt": held // 2, "generate": min(held // 2, usual.generate)}
    )
