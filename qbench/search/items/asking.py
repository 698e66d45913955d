"""Reads what a command says of a classifier or an embedder: which it is, and what its data is."""

import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from qbench.artifacts.models import ModelRef, fetcher
from qbench.data.records import is_readable
from qbench.standalone.models import inline_table, is_inline_table, start_worker
from qbench.store.suite_schema import Data
from qbench.workers.calls import LazyModule
from qbench.workloads.registry import GENERATION, workload_name
from qbench_quantizers.checkpoint.files import CONFIG, read_table
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.common.files import user_path

if TYPE_CHECKING:
    from qbench.search.items import worker as in_worker
else:
    in_worker = LazyModule("qbench.search.items.worker")

_WITH_CONFIG = re.compile(r"(?P<dataset>[\w./-]+):(?P<config>[\w.-]+)")
_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_SIZES = "To set how many items calibrate and are scored, give --data a table with calibration_items and limit."


def with_item_workload(model: ModelRef, workload: str | None, for_onnx: bool, trust: bool) -> ModelRef | None:
    """Returns the model with its workload, or None if it generates text. That is refused `for_onnx`."""
    if workload is not None:
        with at("--workload"):
            found = workload_name(workload)
    else:
        folder = fetcher(model, trust)(False)
        if not for_onnx and _seems_to_generate(folder):  # which is told without a worker
            return None
        with start_worker(model) as worker:
            found = worker.call(in_worker.find_workload, folder, trust)
    if found is not None and found not in GENERATION:
        return replace(model, workload=found)
    if for_onnx:
        raise QbenchError(
            f"{model.path}: ONNX is a target for classifiers and embedders, and this model generates text. Make a GGUF "
            "file of it, or name what else it does with --workload."
        )
    return None


def _seems_to_generate(folder: Path) -> bool:
    config = read_table(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    names = config.get("architectures")
    if not names or not isinstance(names, list):
        return "pretrained_cfg" not in config  # timm's
    return any(str(name).endswith(_GENERATORS) for name in names)


def refuse_text_options(given: dict[str, object]) -> None:
    """Refuses those of the options, by flag, that have a value."""
    if flag := next((flag for flag, value in given.items() if value), None):
        raise QbenchError(f"{flag} is for language models, and a part of --data is held out. {_SIZES}")


def data_table(data: str | None, unit: str) -> tuple[dict[str, Any], Path | None]:
    """Returns --data as a suite's table, and its place if it is a local file or folder."""
    with at("--data"):
        if data is None or not data.strip():
            raise QbenchError(f"name a file, a folder or a data set of {unit} like those that the model will get.")
        table = inline_table(data) if is_inline_table(data) else {"dataset": data}
        if (named := _WITH_CONFIG.fullmatch(data)) and not user_path(data).exists():
            table = named.groupdict()
        if key := next((key for key in ("part", "calibration_split") if key in table), None):
            raise QbenchError(f"{key}: the search divides one split by itself. Remove this key.")
        try:
            checked = Data.model_validate(table)
        except ValidationError as error:
            fault = error.errors()[0]
            raise QbenchError(
                f"{fault['loc'][0]}: {fault['msg'].lower()}. The keys are those of a model's `data` in a suite."
            ) from None
        if not (place := user_path(checked.dataset)).exists():
            if (
                place.is_absolute()
                or checked.dataset.startswith(".")
                or is_readable(place)
                or place.suffix == ".parquet"
            ):
                raise QbenchError(f"no such file or folder: {checked.dataset}. Name one, or a data set.")
            return table, None
        table |= {"dataset": str(place := place.resolve())}
        return table | {"name": Data.model_validate(table).task}, place
