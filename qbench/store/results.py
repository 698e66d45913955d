"""results.json: the stored format that every report derives from."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import ValidationError, model_validator

from qbench.store.files import previous, read_text
from qbench.store.samples import PlanRow, Record, Samples
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.atomic import write_text
from qbench_quantizers.planning.endpoint import SERVER

if TYPE_CHECKING:
    import pandas

FORMAT_VERSION = 1
# The version of the measuring rules. Raise it when the same suite, model and data come to give other figures by design.
RULES = 2
FILE_NAME = "results.json"
BASELINE = "baseline"
TORCH, ONNX_RUNTIME, LLAMA_CPP = "torch", "onnxruntime", "llama.cpp"
ONNX_FILE, GGUF_FILE, FUNCTION = "onnx", "gguf", "function"  # a model's `form`, where it is no checkpoint
RANDOM = "random"
SEQ2SEQ = "seq2seq"
DECODED = "decoded on loading"  # in the kernel path of a checkpoint whose library keeps no packed weights
_MAX_BYTES = 1 << 30

Status = Literal["passed", "failed", "inconclusive", "error", "skipped"]


class NewerFormatError(QbenchError):
    """The file was written by a later release."""


class UnfinishedError(QbenchError):
    """A run started in the folder, and has stored nothing."""


class Metric(Record):
    """A figure with its 95% interval. `reason` says why the value, or else the interval, is missing."""

    value: int | float | None
    low: float | None = None
    high: float | None = None
    reason: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _not_finite_is_null(cls, fields: Any) -> Any:
        """Other programs write NaN and Infinity into JSON."""
        parts = [fields.get(key) for key in ("value", "low", "high")] if isinstance(fields, dict) else []
        if any(isinstance(part, float) and not math.isfinite(part) for part in parts):
            return {"value": None, "reason": "the stored figure is not finite"}
        return fields


class GateOutcome(Record):
    """One limit of one gate, applied to one cell."""

    metric: str
    kind: Literal["max", "min", "max_regression"]
    limit: float
    relative: bool = False  # whether `limit` and `observed` are shares of the earlier value
    status: Literal["passed", "failed", "inconclusive", "skipped"]
    observed: Metric  # the metric, or for `max_regression` how much worse it became
    baseline: float | None = None  # the float model's value, or for `max_regression` the earlier run's
    needed: int | None = None  # about how many samples would decide an inconclusive gate
    unit: str | None = None  # what those samples are: "windows", "records", "items" or "rounds"
    needed_tokens: int | None = None  # the `fidelity.tokens` that would give that many windows or records
    warn_only: bool = False
    message: str


class Cell(Record):
    """One model under one scheme."""

    id: str
    model: str
    scheme: str
    status: Status
    reason: str | None = None  # why it did not pass
    failure: str | None = None  # what fails it whatever its gates say: a figure that is not finite, wrong metadata
    rules: int = 1  # the version of the measuring rules. Figures under different ones are never compared
    metrics: dict[str, Metric] = {}
    gates: list[GateOutcome] = []
    changes: list[str] | None = None  # since the baseline run, where there is one and a gate did not pass
    notices: list[str] = []
    unconfirmed: list[str] = []  # inputs from an earlier download, since the hub did not say which commit is the latest
    dtype: str | None = None  # of activations
    float_dtype: str | None = None  # of the parameters that stay unquantized; None where it is `dtype`
    checkpoint_dtype: str | None = None
    checkpoint_bytes: int | None = None  # the same parameters, as the checkpoint stores them
    checkpoint_format: str | None = None  # such as "fp8", where the model was released quantized and has no floats
    head: str | None = None  # the output head's format, or its dtype where it stays float
    activations: str | None = None  # the formats of what flows between the layers; None where it stays float
    kv_cache: str | None = None  # likewise
    kernels: dict[str, str] = {}  # format -> the path that ran
    protocol: dict[str, dict[str, Any]] = {}  # "model", "scheme", the suite's sections, and others where they apply
    key: str | None = None  # digest of everything that the figures depend on
    plan: list[PlanRow] = []
    samples: Samples = Samples()

    @property
    def accepted(self) -> bool:
        """It passed, or is inconclusive only on gates that ask for a warning."""
        undecided = [gate.warn_only for gate in self.gates if gate.status == "inconclusive"]
        return self.status == "passed" or (self.status == "inconclusive" and bool(undecided) and all(undecided))

    @property
    def sound(self) -> bool:
        """Whether its figures can be ranked. A gate's verdict on them does not make them less true."""
        judged = any(gate.status == self.status for gate in self.gates)
        return self.status == "passed" or (judged and self.status != "skipped" and self.failure is None)

    @property
    def other_rules(self) -> str | None:
        """The name of its measuring rules, unless they are those of this release."""
        return None if self.rules == RULES else f"{'earlier' if self.rules < RULES else 'later'} rules (v{self.rules})"

    @property
    def dtypes(self) -> str | None:
        """Its dtype, with that of the unquantized weights where they have another."""
        same = self.float_dtype in (None, self.dtype)
        return self.dtype if same else f"{self.dtype} on {self.float_dtype} weights"

    @property
    def runtime(self) -> str:
        """The name of the backend that ran it."""
        own = {ONNX_FILE: ONNX_RUNTIME, GGUF_FILE: LLAMA_CPP}.get(
            str(self.protocol.get("model", {}).get("form")), TORCH
        )
        named = self.protocol.get("runtime", {}).get("name") or self.protocol.get("scheme", {}).get("runtime")
        return str(named or own)

    @property
    def reference_type(self) -> str | None:
        """Where the model is a GGUF file, the type of its weights, such as "BF16" or "Q8_0"."""
        type, is_file = self.checkpoint_dtype, self.protocol.get("model", {}).get("form") == GGUF_FILE
        return type.replace("float", "f").upper() if type and is_file else None

    @property
    def release(self) -> str | None:
        """Where the model was released quantized, that release in words, such as "FP8 release"."""
        names = (name.upper() for name in (self.checkpoint_format or "").split(" and "))
        return f"{' and '.join(names)} release" if self.checkpoint_format else None

    @property
    def cache_format(self) -> str | None:
        """The format of its KV cache, or else the float type that its runtime keeps that in."""
        return self.kv_cache or ("float16" if self.runtime == LLAMA_CPP else self.dtype)

    @property
    def other_runtime(self) -> str | None:
        """The name of its runtime, unless that is the default one."""
        return None if self.runtime == TORCH else self.runtime

    @property
    def has_own_backend(self) -> bool:
        """Whether it ran in another runtime than its baseline."""
        return self.protocol.get("scheme", {}).get("runtime") not in (None, "", TORCH)

    @property
    def is_served(self) -> bool:
        """Whether a server ran it."""
        return self.protocol.get("scheme", {}).get("runtime") == SERVER

    @property
    def generates(self) -> bool:
        """False for a model that answers an item in one forward pass."""
        return self.protocol.get("model", {}).get("workload") in (None, SEQ2SEQ)

    @property
    def random_weights(self) -> bool:
        """Whether the model was built from its config alone, so that no figure says anything of its quality."""
        return self.protocol.get("model", {}).get("weights") == RANDOM

    @property
    def timed_against(self) -> str:
        """What its speed-ups are multiples of."""
        own = self.protocol.get("speed", {}).get("against") or f"{self.runtime}'s float model"
        return own if self.has_own_backend else "the baseline"

    def value(self, metric: str) -> float | None:
        found = self.metrics.get(metric)
        return None if found is None else found.value


class Results(Record):
    """A run of a suite."""

    format_version: int = FORMAT_VERSION
    suite: str
    created: str | None = None  # UTC, ISO 8601
    environment: dict[str, Any] = {}
    resolved_suite: dict[str, Any] = {}
    options: dict[str, str | bool] = {}  # of the command line, where a later command needs them too
    pending: list[str] = []  # ids of selected cells that the run did not reach
    cells: list[Cell]

    @property
    def passed(self) -> bool:
        """Whether there are cells, none is still to run, and every one passed."""
        return bool(self.cells) and not self.pending and all(cell.accepted for cell in self.cells)

    def to_pandas(self) -> pandas.DataFrame:
        """One row for each cell, and one column for each metric; `<metric>.low` and `.high` hold its interval."""
        import pandas

        rows = []
        for cell in self.cells:
            row = cell.model_dump(include={"id", "model", "scheme", "status", "dtype", "head"})
            if any(other.float_dtype for other in self.cells):
                row["float_dtype"] = cell.float_dtype or cell.dtype
            if any(other.checkpoint_format for other in self.cells):
                row["checkpoint_format"] = cell.checkpoint_format
            row["rules"] = cell.rules
            if any(other.random_weights for other in self.cells):
                row["random_weights"] = cell.random_weights
            for name, shown in {"activations": cell.activations or cell.dtype, "kv_cache": cell.cache_format}.items():
                if any(getattr(other, name) for other in self.cells):
                    row[name] = shown
            for name, metric in cell.metrics.items():
                row[name] = float("nan") if metric.value is None else metric.value
                if metric.low is not None:
                    row[f"{name}.low"], row[f"{name}.high"] = metric.low, metric.high
            rows.append(row)
        return pandas.DataFrame(rows)

    def __repr__(self) -> str:
        return f"Results(suite={self.suite!r}, cells={len(self.cells)}, passed={self.passed})"

    __str__ = __repr__


def results_file(path: Path) -> Path:
    """Commands take a results.json or its folder."""
    return path / FILE_NAME if path.is_dir() else path


def save_results(results: Results, folder: Path) -> None:
    document = results.model_dump(mode="json")
    for cell in document["cells"]:
        cell["metrics"] = {
            name: {key: part for key, part in metric.items() if part is not None or key == "value"}
            for name, metric in cell["metrics"].items()
        }
    write_text(folder / FILE_NAME, _lay_out(document, depth=4) + "\n")


def _lay_out(node: Any, depth: int, indent: str = "") -> str:
    """JSON with one line for each metric and each parameter: readable, and a third the size of full indentation."""
    if depth == 0 or not node or not isinstance(node, dict | list):
        return json.dumps(node, ensure_ascii=False, allow_nan=False)
    inner, brackets = indent + " ", "[]" if isinstance(node, list) else "{}"
    if isinstance(node, list):
        lines = [_lay_out(item, depth - 1, inner) for item in node]
    else:
        lines = [f"{_lay_out(key, 0)}: {_lay_out(item, depth - 1, inner)}" for key, item in node.items()]
    return f"{brackets[0]}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{brackets[1]}"


def _number(digits: str) -> int | float:
    """No count is this long, and an integer beyond a float's range would overflow whatever computes with it."""
    return int(digits) if len(digits) <= 20 else float(digits)


def check_file(path: Path) -> None:
    """Refuses what cannot be a results file, without reading it."""
    if not path.exists() and previous(path).exists():
        raise UnfinishedError(
            f"{path.parent}: the last run here did not finish, and stored no results. Run the suite again. Those of "
            f"the run before it are in {previous(path).name}."
        )
    if not path.exists():
        raise QbenchError(f"{path}: no such file. Name a results.json, or the folder that `qbench run` wrote it to.")
    if path.suffix.lower() == ".toml":
        raise QbenchError(f"{path} is a suite. Name the results that `qbench run` wrote, such as results/{path.stem}.")
    if path.stat().st_size > _MAX_BYTES:
        raise QbenchError(
            f"{path}: the file is over {_MAX_BYTES >> 30} GiB, which is more than qbench reads. Split the suite."
        )


def load_results(path: Path) -> Results:
    path = results_file(path)
    check_file(path)
    try:
        document = json.loads(read_text(path), parse_int=_number)
    except (ValueError, RecursionError) as error:
        raise QbenchError(f"{path}: not valid JSON ({error}). Run the suite again to rewrite it.") from None
    version = document.get("format_version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise QbenchError(f"{path}: not a qbench results file: it has no valid format_version.")
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path}: format_version {version} is newer than this qbench reads ({FORMAT_VERSION}). Upgrade qbench."
        )
    try:
        return Results.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(str(part) for part in first["loc"])
        raise QbenchError(f"{path}: {place}: {first['msg']}. Run the suite again to rewrite the file.") from None
