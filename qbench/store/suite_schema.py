"""The keys of a suite file, with their types and defaults, and errors in them worded to name the key and the remedy."""

import json
import re
from pathlib import PurePath
from typing import Annotated, Any, Final, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from qbench_quantizers.common.errors import did_you_mean

BUILTIN_TEXT = "builtin:python-docs"
SELF_CHAT = "self:chat"  # the float model's own replies to built-in prompts
NAMED_TEXTS = ("builtin:", "self:")  # a text that starts so is no file
USUAL_CONTEXT = 512
_TOKENS_WITH_PRECISION = 65536
_PERCENTAGE = re.compile(r"\s*([0-9]{1,9}(\.[0-9]{1,9})?)\s*%\s*")
PREFIXED: Final = "prefixed-windows"
CONSECUTIVE: Final = "consecutive-windows"
LLAMA_PERPLEXITY: Final = "llama-perplexity"
RECORDS: Final = "records"  # the protocol that results name where each record is one sequence
# The parameters of transformers' `apply_chat_template`, which no variable of a template can share a name with.
_TEMPLATE_OPTIONS = (
    *("conversation", "messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("tokenize", "padding", "truncation", "max_length", "tokenizer_kwargs"),
)
_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
_UNION_TAGS = ("constrained-str", "str", "float", "int", "DatasetText", "CalibrationDataset")
_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a finite number",
    "string_type": "text in quotes",
    "list_type": "a list",
    "dict_type": "a table",
    "model_type": "a table",
}


def lower_keys(table: Any) -> Any:
    if not isinstance(table, dict):
        return table
    lowered = {str(key).lower(): value for key, value in table.items()}
    if len(lowered) < len(table):
        raise ValueError("a key is given twice, in different letter case. Remove one")
    return lowered


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | dict) else [value]


Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=1)]
Names = Annotated[list[Text], BeforeValidator(_listed), Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _keys_in_any_case(cls, table: Any) -> Any:
        return lower_keys(table)


class Data(Section):
    """The items that a model with a workload is scored on."""

    dataset: Text
    config: Text | None = None
    split: Text = "test"
    column: Text | None = None  # the workload's usual one
    label: Text | Literal[False] | None = None  # "label", where there is one. False: no labels are read
    limit: Count | None = None
    name: Annotated[str, Field(pattern=r"^[\w-]+$")] | None = None
    calibration_split: Text | None = None
    calibration_items: Count = 64
    part: Count | None = None  # of the shuffled split: after the items that calibrate, which run of `limit` is scored

    @model_validator(mode="after")
    def _a_part_has_a_size(self) -> Self:
        if self.part is not None and (self.limit is None or self.calibration_split is not None):
            raise ValueError("`part` needs a `limit`, which is a part's size, and takes no `calibration_split`")
        return self

    @property
    def task(self) -> str:
        """What its scores' names start with."""
        return self.name or re.sub(r"[^\w-]", "_", self.config or PurePath(self.dataset).name) or "data"

    def source(self, split: str) -> str:
        return " ".join(filter(None, (self.dataset, self.config, split)))


class Model(Section):
    path: Text | None = None
    name: Text | None = None
    revision: Text | None = None
    dtype: Annotated[Literal["float32", "bfloat16", "float16"] | None, BeforeValidator(_lower)] = None
    weights: Annotated[Literal["checkpoint", "random"] | None, BeforeValidator(_lower)] = None
    config: Annotated[dict[str, Any] | None, BeforeValidator(lower_keys)] = None
    device_map: Annotated[Any, BeforeValidator(_lower)] = None
    workload: Text | None = None
    data: Data | None = None
    processor: Text | None = None

    @field_validator("data", mode="before")
    @classmethod
    def _a_name_as_a_table(cls, data: Any) -> Any:
        return {"dataset": data} if isinstance(data, str) else data

    @field_validator("device_map")
    @classmethod
    def _names_devices(cls, given: Any) -> Any:
        if isinstance(given, dict) and given:
            given = {name: _lower(place) for name, place in given.items()}
            for name, place in given.items():
                if isinstance(place, dict):
                    raise ValueError(f'a dotted name needs quotes, as in "{name}.{next(iter(place), "layers")}" = 0')
                if not re.fullmatch(r"\d{1,4}" if type(place) is int else r"cpu|mps|cuda(:\d{1,4})?", str(place)):
                    raise ValueError(f'"{name}" is put on {place!r}. Give a GPU\'s number, "cuda:N" or "cpu"')
        elif given is not None and given not in _STRATEGIES:
            raise ValueError(f"expected {', '.join(map(json.dumps, _STRATEGIES))}, or a table of modules and devices")
        return given

    @field_validator("config")
    @classmethod
    def _as_in_a_file(cls, config: dict[str, Any] | None) -> dict[str, Any] | None:
        if config is None:
            return None
        if not isinstance(config.get("model_type"), str) or not config["model_type"].strip():
            raise ValueError('it needs the architecture\'s name. Add one, as in model_type = "llama"')
        try:
            json.dumps(config, allow_nan=False)
        except (TypeError, ValueError):
            raise ValueError("it holds a date, nan or inf, which no config.json can. Remove that") from None
        return config | {"model_type": config["model_type"].strip().lower()}

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.config is None and self.path is None:
            raise ValueError('path: this key is required. Add it, or give weights = "random" and a `config` table')
        if self.config is not None and self.weights != "random":
            raise ValueError('a `config` has no weights. Add weights = "random", or give a `path` instead')
        if self.device_map is not None and self.weights == "random":
            raise ValueError("random weights are made on one device. Remove `device_map`")
        if self.config is not None and (self.path or self.revision):
            raise ValueError(f"`config` is the whole model. Remove it, or `{'path' if self.path else 'revision'}`")
        return self


class DatasetText(Section):
    dataset: Text
    config: Text | None = None
    split: Text = "test"
    column: Text = "text"
    records: bool | None = None  # whether each row is a sequence of its own. By default, conversations are


def _free_names(arguments: dict[str, Any]) -> dict[str, Any]:
    if taken := next((name for name in arguments if name in _TEMPLATE_OPTIONS or name.startswith("return_")), None):
        raise ValueError(f"qbench sets `{taken}` itself. Remove it")
    try:
        json.dumps(arguments, allow_nan=False)
    except (TypeError, ValueError):
        raise ValueError("it holds a date, nan or inf. Write that as text") from None
    return arguments


class Templated(Section):
    """A section that renders conversations."""

    chat_template_kwargs: Annotated[dict[str, Any], AfterValidator(_free_names)] | None = None
    enable_thinking: bool | None = None  # the most usual of them

    @property
    def template_arguments(self) -> dict[str, Any]:
        """The variables that the chat template is given."""
        thinking = {} if self.enable_thinking is None else {"enable_thinking": self.enable_thinking}
        return (self.chat_template_kwargs or {}) | thinking


class _OfText(Templated):
    text: Text | DatasetText = BUILTIN_TEXT

    @property
    def text_name(self) -> str:
        text = self.text
        return text if isinstance(text, str) else " ".join(filter(None, (text.dataset, text.config, text.split)))


class Fidelity(_OfText):
    tokens: Annotated[int, Field(ge=2)] = 4096
    context: Annotated[int, Field(ge=2)] = USUAL_CONTEXT
    protocol: Annotated[
        Literal["prefixed-windows", "consecutive-windows", "llama-perplexity"], BeforeValidator(_lower)
    ] = PREFIXED
    precision: str | None = None  # such as "5%": a cell stops once its KL is known that closely
    noise_floor: bool | None = None  # by default, where the text is records

    @property
    def precision_share(self) -> float | None:
        return float(self.precision.removesuffix("%")) / 100 if self.precision else None

    @field_validator("precision", mode="before")
    @classmethod
    def _a_percentage(cls, given: Any) -> str | None:
        found = _PERCENTAGE.fullmatch(given) if isinstance(given, str) else None
        if given is not None and not (found and 0 < float(found[1]) < 100):
            shown = json.dumps(given, default=str, ensure_ascii=False)[:60]
            raise ValueError(f'write a percentage between 0 and 100, as in "5%"; not {shown}')
        return f"{found[1]}%" if found else None

    @model_validator(mode="before")
    @classmethod
    def _room_to_stop_early(cls, table: Any) -> Any:
        table = lower_keys(table)
        has_precision = isinstance(table, dict) and table.get("precision")
        return {"tokens": _TOKENS_WITH_PRECISION} | table if has_precision else table

    @property
    def given_context(self) -> int | None:
        """The context, if the user set it. Otherwise a conversation is scored whole."""
        return self.context if "context" in self.model_fields_set else None

    @model_validator(mode="after")
    def _scores_something(self) -> Self:
        if self.protocol == LLAMA_PERPLEXITY and self.context < 3:
            raise ValueError(f"{self.protocol} scores nothing in a window of {self.context} tokens. Raise `context`")
        if self.protocol == LLAMA_PERPLEXITY and self.tokens < self.context:
            raise ValueError(f"{self.protocol} takes whole windows only. Raise `tokens` to {self.context} or more")
        return self


class CalibrationDataset(DatasetText):
    split: Text = "train"


class Calibration(_OfText):
    text: Text | CalibrationDataset = BUILTIN_TEXT
    tokens: Annotated[int, Field(ge=2)] = 8192
    context: Annotated[int, Field(ge=2)] | None = None  # 512, or all that the model holds if that is less
    parse_special: bool | None = None  # whether chat markers in plain text are read as tokens


class Tasks(Templated):
    names: Names = ["builtin_cloze"]
    limit: Count | None = None
    fewshot: Annotated[int, Field(ge=0)] | None = None
    chat_template: bool = False
    include_path: Text | None = None

    @model_validator(mode="after")
    def _arguments_are_used(self) -> Self:
        if self.template_arguments and not self.chat_template:
            names = ", ".join(self.template_arguments)
            raise ValueError(f"only a chat template reads {names}. Add `chat_template = true`")
        return self


class Speed(Section):
    batch: Annotated[list[Count], BeforeValidator(_listed), Field(min_length=1)] = [1]
    prompt: Count = 128
    generate: Count = 32
    rounds: Count = 6
    max_seconds: Annotated[float, Field(gt=0)] = 120.0
    compile: bool = False
    cuda_graph: bool = True
    fused_step: bool = True

    @field_validator("batch")
    @classmethod
    def _distinct(cls, batch: list[int]) -> list[int]:
        if len(set(batch)) < len(batch):
            raise ValueError("a batch size is listed twice. Remove one")
        return batch


class Gate(Section):
    metric: Text
    models: Names | None = None
    schemes: Names | None = None
    max: float | None = None
    min: float | None = None
    max_regression: float | str | None = None
    inconclusive: Annotated[Literal["fail", "warn"], BeforeValidator(_lower)] = "fail"

    @property
    def regression_limit(self) -> tuple[float, bool]:
        """The limit, and whether it is a share of the earlier value."""
        if isinstance(self.max_regression, str):
            return float(self.max_regression.strip().removesuffix("%")) / 100, True
        return self.max_regression or 0.0, False

    @field_validator("max_regression")
    @classmethod
    def _an_allowance(cls, limit: float | str | None) -> float | str | None:
        if isinstance(limit, str) and not _PERCENTAGE.fullmatch(limit):
            raise ValueError(
                f'write a percentage as "10%", or an absolute amount as 0.01 with no quotes; not "{limit}"'
            )
        if isinstance(limit, float) and limit < 0:
            raise ValueError("it is how much worse the metric may become, so it cannot be negative")
        return limit

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        if self.max is None and self.min is None and self.max_regression is None:
            raise ValueError("a gate needs a limit. Add max, min or max_regression")
        if self.max is not None and self.min is not None and self.min > self.max:
            raise ValueError("min is above max, so nothing can pass. Swap them")
        return self


class Document(Section):
    models: Annotated[list[Model], Field(min_length=1)]
    schemes: Names
    scheme: dict[str, dict[str, Any]] = {}
    fidelity: Fidelity | None = None
    calibration: Calibration | None = None
    tasks: Tasks | None = None
    speed: Speed | None = None
    measurements: Annotated[list[Annotated[Text, BeforeValidator(_lower)]], BeforeValidator(_listed)] | None = None
    examples: Annotated[int, Field(ge=0)] | None = None  # how many replies are compared. 0 stores no example at all
    # With it, reports list the schemes by that size, and mark the front and the ties.
    rank_by: Annotated[Literal["file_bytes", "weight_bytes"] | None, BeforeValidator(_lower)] = None
    gates: list[Gate] = []

    @field_validator("models", mode="before")
    @classmethod
    def _paths_as_tables(cls, models: Any) -> Any:
        entries = models if isinstance(models, list) else [models]
        return [{"path": entry} if isinstance(entry, str) else entry for entry in entries]

    @field_validator("scheme")
    @classmethod
    def _scheme_keys_in_any_case(cls, schemes: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        lowered = {name: lower_keys(table) for name, table in schemes.items()}
        for table in lowered.values():
            if isinstance(table.get("rules"), list):
                table["rules"] = [lower_keys(rule) for rule in table["rules"]]
        return lowered

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if len(self.models) * (len(self.schemes) + 1) > 10_000:
            raise ValueError("the suite declares more than 10,000 cells. Split it")
        if len(self.gates) > 1000:
            raise ValueError("the suite declares more than 1,000 gates. Let each cover several cells")
        return self


SECTIONS: dict[str, type[Section]] = {
    "": Document,
    "models": Model,
    "data": Data,
    "fidelity": Fidelity,
    "calibration": Calibration,
    "text": DatasetText,
    "tasks": Tasks,
    "speed": Speed,
    "gates": Gate,
}


def explain(error: ValidationError) -> str:
    # A misspelt key also makes the right one "missing", and a table that is wrong inside is also "not text".
    problem = min(error.errors(), key=lambda found: (found["type"] != "extra_forbidden", -len(_path(found))))
    path = _path(problem)
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")
    return f"{place}: {_cause(problem, path)}" if place else _cause(problem, path)


def _path(problem: ErrorDetails) -> list[str | int]:
    *above, last = problem["loc"] or ("",)
    parts = [part for part in above if not _is_tag(part)]
    return [*parts, last] if last != "" and (problem["type"] == "extra_forbidden" or not _is_tag(last)) else parts


def _is_tag(part: str | int) -> bool:
    return isinstance(part, str) and (part in _UNION_TAGS or part.startswith("function-"))


def _cause(problem: ErrorDetails, path: list[str | int]) -> str:
    kind, given = problem["type"], json.dumps(problem["input"], default=str, ensure_ascii=False)[:60]
    if kind == "extra_forbidden":
        section = next((part for part in reversed(path[:-1]) if isinstance(part, str)), "")
        known = list(SECTIONS[section].model_fields)
        return f"unknown key.{did_you_mean(str(path[-1]), known)} The keys here are {', '.join(known)}."
    if kind == "missing":
        return "this key is required. Add it."
    if kind in ("too_short", "string_too_short"):
        return "must not be empty."
    if kind == "value_error":
        return f"{problem['ctx']['error']}."
    if kind == "list_type" and path == ["gates"]:
        return "write each gate under [[gates]], with two brackets."
    if kind in _EXPECTED:
        return f"must be {_EXPECTED[kind]}, not {given}."
    return f"{problem['msg'].replace('Input should', 'must')}, not {given}."
