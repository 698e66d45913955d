"""The shell command that measures a row again."""

import re
import shlex
from functools import cache
from typing import Any, NamedTuple

from qbench.leaderboard.rows import SECTIONS, WITHHELD, Row, is_built_in
from qbench.store.results import Cell
from qbench.suite.writing import toml_key, toml_table, toml_value

_DEVICE = re.compile(r"cpu|mps|cuda")
_DTYPES = ("float32", "bfloat16", "float16")


class Command(NamedTuple):
    text: str | None
    note: str


class StoredSuite:
    """The parts of a stored suite that its rows share."""

    def __init__(self, stored: dict[str, Any]) -> None:
        models = stored.get("models")
        tables = [entry for entry in models if isinstance(entry, dict)] if isinstance(models, list) else []
        self.models = {str(entry.get("name")): entry for entry in tables}
        self.schemes = {name.lower(): table for name, table in _tables(stored.get("scheme")).items()}
        sections = {name: table for name, table in _tables(stored).items() if name in SECTIONS}
        self.sections = [line for name, table in sections.items() for line in toml_table(name, table)]
        paths = sections.get("fidelity", {}).get("text"), sections.get("tasks", {}).get("include_path")
        self.files = _local_paths(*paths)
        self.calibration, self.measurements = _tables(stored).get("calibration", {}), stored.get("measurements")


def reproduce(row: Row, suite: StoredSuite) -> Command:
    """The command writes a suite of one cell and runs it. Names are TOML strings in it, which no shell reads."""
    cell, environment = row.cell, row.source.results.environment
    if cell.model not in suite.models:
        return _by_name(row)
    model, file = _pinned(suite.models[cell.model], cell), f"reproduce-{row.digest[:8]}.toml"
    lines = [f"models = [{toml_value(model)}]", f"schemes = [{toml_value(cell.scheme)}]"]
    lines += [f"measurements = {toml_value(suite.measurements)}"] if suite.measurements else []
    commit = cell.protocol.get("checkpoint", {}).get("revision")
    if table := suite.schemes.get(cell.scheme.lower(), {}):
        pin = {"revision": commit} if commit else {}
        if (gguf := cell.protocol.get("file", {})).get("repository"):
            pin["file"] = f"{gguf['repository']}@{gguf.get('revision')}:{str(table.get('file')).partition(':')[2]}"
        lines += toml_table(f"scheme.{toml_key(cell.scheme)}", table | {"models": None} | pin)
    calibrated = "calibration" in cell.protocol or "method" in cell.protocol.get("scheme", {})
    calibration = suite.calibration if calibrated else {}
    lines += toml_table("calibration", calibration) if calibration else []
    threads, device = environment.get("threads"), _DEVICE.match(str(environment.get("device")))
    run = f"qbench run {file} --no-cache" + (f" --device {device[0]}" if device else "")
    if type(threads) is int:
        run = f"OMP_NUM_THREADS={threads} {run}"
    # No line of the suite can be the closing word: each holds "=" or "[", or is empty.
    command = "\n".join([f"cat > {file} <<'SUITE'", *lines, *suite.sections, "SUITE", run])
    local = [*([str(model.get("path"))] if "revision" not in model and "config" not in model else []), *suite.files]
    own_file = None if cell.protocol.get("file", {}).get("repository") else table.get("file")
    local += _local_paths(own_file, None if commit else table.get("checkpoint"), calibration.get("text"))
    note = f"Run it in the original suite's folder, or wherever these are found: {', '.join(local)}."
    build = cell.protocol.get("runtime", {}).get("version", cell.runtime)
    needs = f" It needs {build}." if cell.other_runtime else ""
    if cell.is_served:
        needs = " Set `url` to a server that runs this quantization: the original's address is not published."
    if libraries := [f"{name} {version}" for name, version in cell.protocol.get("libraries", {}).items()]:
        needs += f" It was measured with {', '.join(libraries)}."
    if WITHHELD in command:
        needs += f' Put the original suite\'s text in place of "{WITHHELD}".'
    if row.rules:
        needs += f" It was measured under {row.rules}, so this qbench may give other figures."
    return Command(command, (note if local else "Paste it into a shell, in any folder.") + needs)


def _local_paths(*paths: Any) -> list[str]:
    return [path for path in paths if isinstance(path, str) and not is_built_in(path)]


def _tables(node: Any) -> dict[str, dict[str, Any]]:
    return {name: table for name, table in node.items() if isinstance(table, dict)} if isinstance(node, dict) else {}


def _pinned(entry: dict[str, Any], cell: Cell) -> dict[str, Any]:
    """A branch moves, and the default dtype depends on the device."""
    model = cell.protocol.get("model", {})
    # No `dtype` gives float32 sums on narrower weights: leaving it out does.
    settable = cell.dtypes in _DTYPES and "form" not in model
    pins = {"revision": model.get("revision"), "dtype": cell.dtype if settable else None}
    return entry | {key: value for key, value in pins.items() if value}


def _by_name(row: Row) -> Command:
    suite, cell_id = row.source.results.suite, row.cell.id
    note = "The results do not hold their suite"
    if not suite.isprintable():
        return Command(None, f"{note}.")
    # A word of -k ends at a space or a parenthesis, so the id's other parts are all required.
    words = [word for word in re.split(r"[\s()]+", cell_id) if word not in ("", "and", "or", "not")]
    selection = " and ".join(word for word in words if word.isprintable())
    file = suite if suite in _shipped() else f"./{suite}.toml"
    command = shlex.join(["qbench", "run", file, *(["-k", selection] if selection else []), "--no-cache"])
    return Command(command, f"{note}, so this needs the original one, and pins no revision.")


@cache
def _shipped() -> set[str]:
    from qbench.suite.load import shipped_suites

    return set(shipped_suites())
