"""qbench.json, which says what a saved folder holds. It imports no torch. docs/files.md defines the format."""

import hashlib
import json
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError, model_validator

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.plan import Plan, PlanEntry, PlannedQuantizer

MANIFEST = "qbench.json"
FORMAT_VERSION = 1
AGAIN = "Copy or save the folder again."

_FORMAT = "qbench-model"

# A name in the folder itself: a manifest decides what is read, and what a later save removes.
FileName = Annotated[str, Field(pattern=r"^\w[\w.+-]*$")]
# Or in a folder just below it, where a tokenizer keeps its named chat templates.
FilePath = Annotated[str, Field(pattern=r"^(\w[\w.+-]*/)?\w[\w .+-]*$")]
Shape = list[NonNegativeInt]
Slot = Literal["parameter", "buffer", "non-persistent buffer", "attribute"]


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, protected_namespaces=())


class FileRecord(_Record):
    bytes: NonNegativeInt
    sha256: str


class TensorRecord(_Record):
    """A tensor that is not packed. The first of its names is its key in a weights file."""

    names: list[str] = Field(min_length=1)
    slot: Slot
    dtype: str
    shape: Shape
    axes: list[int] | None = None  # from the slowest in memory to the fastest, where that is not their own order
    requires_grad: bool = False


class PackedRecord(_Record):
    names: list[str] = Field(min_length=1)  # of the float parameter
    float_shape: Shape
    dtype: str
    format: str
    shape: Shape  # [..., out, in]
    swap: Annotated[list[int], Field(min_length=2, max_length=2)] | None = None  # axes, exchanged first
    planes: list[str]  # their keys are "<name>/<plane>"
    transform: dict[str, Any] | None = None  # its tensors' keys start with "<name>/transform/"


class Architecture(_Record):
    """What transformers needs to build the model."""

    model_class: str | None  # None: a user's own subclass
    config_class: str | None = None  # given with the checkpoint's own code, and then both are "<file's stem>.<class>"
    config: dict[str, Any]
    generation_config: dict[str, Any] | None = None
    attention: dict[str, str] = Field(default_factory=dict)  # by sub-config, with "" for the config itself
    experts: dict[str, str] = Field(default_factory=dict)
    use_kernels: bool = False
    edited: str | None = None  # why the config does not build the saved model


class PlanRecord(_Record):
    entries: list[dict[str, Any]]
    notices: list[str]
    quantizers: list[list[str]]


class Manifest(_Record):
    content: Literal["model", "calibration"]
    transformers: Architecture | None = None
    scheme: dict[str, Any] | None = None
    plan: PlanRecord | None = None
    packed: list[PackedRecord] = Field(default_factory=list)
    tensors: list[TensorRecord] = Field(default_factory=list)
    quantizers: list[dict[str, Any]] = Field(default_factory=list)  # their tensors' keys start with "/quantizers/"
    state: dict[str, Any] = Field(default_factory=dict)  # by dotted name
    ranges_of: str | None = None  # of calibration alone: a digest of the weights, where a method chose their scales
    training: list[str] = Field(default_factory=list)
    weights: dict[FileName, FileRecord] = Field(default_factory=dict)
    other_files: list[FilePath] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check_plan(self) -> Self:
        if self.content == "calibration":
            return self
        stored = [one.names for one in self.packed] + [one.names for one in self.tensors if one.slot == "parameter"]
        try:
            entries = () if self.plan is None else self.model_plan().entries
            fits = sorted(map(sorted, stored)) == sorted(sorted((one.name, *one.aliases)) for one in entries)
        except TypeError:
            fits = False
        if self.plan is None or not fits:
            raise ValueError("the plan does not list the stored parameters")
        return self

    def model_plan(self) -> Plan:
        """Return a saved model's plan, less the columns that a later qbench adds, which no layer depends on."""
        assert self.plan is not None
        known = {field.name for field in fields(PlanEntry)}
        rows: list[dict[str, Any]] = [
            {key: tuple(value) if isinstance(value, list) else value for key, value in row.items() if key in known}
            for row in self.plan.entries
        ]
        quantizers = tuple(PlannedQuantizer(*one) for one in self.plan.quantizers)
        return Plan(tuple(PlanEntry(**row) for row in rows), tuple(self.plan.notices), quantizers)

    def text(self) -> str:
        body = {"format": _FORMAT, "format_version": FORMAT_VERSION, **self.model_dump(exclude_defaults=True)}
        return json.dumps({**body, "checksum": checksum(body)}, indent=1) + "\n"


def checksum(body: object) -> str:
    """Hash JSON by its content, so that line ends, indentation and the order of keys may change."""
    return hashlib.sha256(json.dumps(body, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def is_saved(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise QbenchError(f"{path}: cannot read the file: {error.strerror}. {AGAIN}") from None
    except (ValueError, RecursionError) as error:
        raise QbenchError(f"{path}: it is cut short or is not JSON ({error}). {AGAIN}") from None


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    body = read_json(path)
    if not isinstance(body, dict) or body.get("format") != _FORMAT:
        raise QbenchError(f"{path}: qbench.save did not write this file. Name a folder that it wrote.")
    version = body.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise QbenchError(
            f"{path}: it has format_version {version}, and this qbench reads up to {FORMAT_VERSION}. Upgrade qbench."
        )
    if body.pop("checksum", None) != checksum(body) or version != FORMAT_VERSION:
        raise QbenchError(f"{path}: it was edited or damaged after it was saved, as its checksum differs. {AGAIN}")
    try:
        return Manifest.model_validate({key: value for key, value in body.items() if not key.startswith("format")})
    except ValidationError as error:
        first = error.errors()[0]
        parts = path, ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        raise QbenchError(f"{': '.join(str(part) for part in parts if part)}. {AGAIN}") from None


def plan_record(plan: Plan) -> PlanRecord:
    rows = [{field.name: getattr(entry, field.name) for field in fields(PlanEntry)} for entry in plan.entries]
    quantizers = [list(one) for one in plan.quantizers]
    return PlanRecord(entries=json.loads(json.dumps(rows)), notices=list(plan.notices), quantizers=quantizers)


def saved_plan(folder: Path) -> Plan:
    manifest = read_manifest(folder)
    if manifest.plan is None:
        raise QbenchError(f"{folder}: it holds calibration alone, and no weights. Save the whole model.")
    return manifest.model_plan()
