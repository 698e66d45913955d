"""What follows a gate that did not pass: what changed since the baseline run, and the command to run next."""

import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qbench.gates.targets import subject_of
from qbench.store.files import as_argument
from qbench.store.results import BASELINE, GGUF_FILE, Cell, GateOutcome, Results
from qbench_quantizers.common.files import user_path

INDENT = "  "
_PLAIN_ID = re.compile(r"\w[\w:.+-]*")  # which -k reads as one word
_OF_COMMAND = {
    "plan": ("trust-remote-code",),
    "explain": ("data-dir", "device", "trust-remote-code"),
    "run": ("data-dir", "device", "trust-remote-code", "precision", "executor"),
}


@dataclass(frozen=True)
class NextSteps:
    """Writes the advice for the cells of one run. Where its suite's path is unknown, commands are for that folder."""

    name: str  # the suite's
    models: list[dict[str, Any]]  # its entries, as results store them
    suite: Path | None = None
    baseline: Path | None = None
    options: dict[str, str | bool] = field(default_factory=dict)  # as results store them
    out: Path | None = None  # the folder of the results

    @classmethod
    def of(
        cls, results: Results, suite: Path | None = None, baseline: Path | None = None, out: Path | None = None
    ) -> "NextSteps":
        models = results.resolved_suite.get("models")
        entries = [entry for entry in models if isinstance(entry, dict)] if isinstance(models, list) else []
        return cls(results.suite, entries, suite, baseline, results.options, out if suite else None)

    def lines(self, cell: Cell) -> list[str]:
        """Each change and each command is an indented line of its own."""
        lines = []
        if cell.changes:
            lines += ["Changed since the baseline run:", *(f"{INDENT}- {change}" for change in cell.changes)]
        elif cell.changes is not None:
            lines.append("Nothing that the results record has changed since the baseline run.")
        for purpose, command in self.commands(cell).items():
            lines += [f"Next, {purpose}:", INDENT + command]
        return lines

    def commands(self, cell: Cell) -> dict[str, str]:
        """The commands for a POSIX shell, by their purpose."""
        failed = [gate for gate in cell.gates if gate.status == "failed" and cell.status == "failed"]
        place = "" if self.suite else " (in the suite's folder)"
        steps = filter(None, (self._step(cell, gate) for gate in failed))
        return {purpose + place: shlex.join(["qbench", *words, *self._flags(words[0])]) for purpose, words in steps}

    def _flags(self, command: str) -> list[str]:
        """Those of the run's options that the command takes."""
        words = []
        for name in filter(self.options.get, _OF_COMMAND[command]):
            words.append(f"--{name}")
            if isinstance(value := self.options[name], str):
                words.append(self._model(value) if name == "data-dir" else value)
        return words

    @property
    def _file(self) -> str:
        return as_argument(self.suite or Path(f"{self.name}.toml"))

    def _step(self, cell: Cell, gate: GateOutcome) -> tuple[str, list[str]] | None:
        subject, is_regression = subject_of(gate.metric), gate.kind == "max_regression"
        if cell.value(gate.metric) is None:  # the gate's message has the cause
            return None if cell.metrics else ("measure the missing cell", self._run(cell))
        if is_regression and (gate.observed.value is None or (cell.scheme == BASELINE and subject != "speed")):
            out = as_argument(Path("results", f"{self.name}-baseline"))
            return "if the change is meant, make a new baseline", ["run", self._file, "--first-baseline", "--out", out]
        if subject == "speed":
            return "time it again on an idle machine", [*self._run(cell), "--no-cache"]
        entry = next((entry for entry in self.models if entry.get("name") == cell.model), {})
        if not isinstance(path := entry.get("path"), str) or cell.scheme == BASELINE or cell.is_served:
            return None
        target = [self._model(path), f"{self._file}::{cell.scheme}"]
        if subject != "quality" or not _can_be_explained(cell):
            return "see each tensor's format and size", ["plan", *target]
        if sum(other.get("path") == path for other in self.models) > 1:  # the path alone would find the first
            target += [f"--{key}={entry[key]}" for key in ("revision", "dtype") if entry.get(key)]
        return "see which tensors cause the loss", ["explain", *target]

    def _run(self, cell: Cell) -> list[str]:
        words = ["run", self._file, *(["-k", cell.id] if _PLAIN_ID.fullmatch(cell.id) else [])]
        if any(gate.kind == "max_regression" and gate.status != "skipped" for gate in cell.gates):
            words += ["--baseline", as_argument(self.baseline or Path("RESULTS"))]
        if self.out and self.out != Path("results", self.name):
            words += ["--out", as_argument(self.out)]
        return words

    def _model(self, path: str) -> str:
        """A suite's paths are relative to it, and a command's to the working folder."""
        try:
            local = self.suite.parent / user_path(path) if self.suite else None
            if local is not None and local.exists():
                return str(local) if local.is_absolute() or local.parts[:1] in ((), ("..",)) else f"./{local}"
        except (OSError, ValueError):  # it is no path on this machine
            pass
        return f"./{path}" if path.startswith("-") else path


def _can_be_explained(cell: Cell) -> bool:
    """`qbench explain` takes a causal language model whose weights qbench or a GGUF file packs."""
    model, is_packed = cell.protocol.get("model", {}), any(row.format for row in cell.plan)
    is_checkpoint = "workload" not in model and model.get("form") != GGUF_FILE
    return is_packed and is_checkpoint and not {"checkpoint", "libraries"} & cell.protocol.keys()
