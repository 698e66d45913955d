"""What a worker does for the search of a classifier or an embedder."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from qbench.backends.onnxruntime import sizes
from qbench.backends.torch.loading.modules import WorkloadModule
from qbench.protocols.inputs import ItemsRequest, LoadOptions
from qbench.search.items import data, pricing
from qbench.search.items.formats import SEARCHED_ON, Contents, Dealt, Speed, Weight
from qbench.standalone.worker import guess_workload
from qbench.store.suite_schema import Data
from qbench.workers.calls import Progress
from qbench.workloads.datasets.loader import DataLoader
from qbench.workloads.items.division import Division, divide
from qbench.workloads.registry import get_workload
from qbench_quantizers.checkpoint.files import CONFIG, read_table
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.common.progress import listening
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.formats import get_format
from qbench_quantizers.layers.parameters import parameter_ref
from qbench_quantizers.onnx.quantizing.codes import opset_for
from qbench_quantizers.plan import PlanEntry
from qbench_quantizers.planning.methods import method_applies
from qbench_quantizers.planning.roles import Role
from qbench_quantizers.planning.scheme import KEEP, parse_scheme

_EMBEDDINGS = "embeddings"
_METHODS_SHARE = 0.6  # of the time that pricing takes
_OTHER_TABLES = (Role.POSITION_EMBEDDING, Role.LOOKUP)  # which only a rule packs


def find_workload(folder: Path, trust_remote_code: bool) -> str | None:
    """As `guess_workload`, but an encoder is not taken for an embedder if that would drop its head."""
    found = guess_workload(folder, trust_remote_code)
    if (folder / "modules.json").is_file():
        return found if found == "text-classification" else _EMBEDDINGS
    names = read_table(folder / CONFIG).get("architectures") or ()
    if found == _EMBEDDINGS and (name := next((one for one in names if "For" in one), None)):
        raise QbenchError(
            f"no workload scores a {name}. To leave its head out and take it for an embedder, add --workload {found}."
        )
    return found


class ItemsWorker:
    """Divides the data, sizes the ONNX file and prices its weights. `deal` and `formats` need no weights."""

    def __init__(self, options: LoadOptions) -> None:
        self._options, self._workload = options, get_workload(str(options.ref.workload))
        self._skeleton = WorkloadModule(options, weights=False)

    def deal(self, given: dict[str, Any], least_parts: int) -> Dealt:
        return data.deal(self._loader, self._skeleton, self._workload, given, least_parts)

    def formats(self, table: dict[str, Any]) -> dict[str, str]:
        """Returns each parameter's format under a scheme."""
        return {one.name: one.format or KEEP for one in plan_model(self._skeleton.module, parse_scheme(table)).entries}

    def contents(self, formats: Sequence[str], method: str | None, stock: Mapping[str, dict[str, Any]]) -> Contents:
        """`stock` holds the tables of the schemes to compare with."""
        with at("--formats"):
            for name in set(formats) - {KEEP}:
                opset_for(name)
        skeleton, planned = self._skeleton.module, dict[str, dict[str, str]]()
        plan = plan_model(skeleton, parse_scheme({"weights": "int8", "head": "int8"}))
        entries = [one for one in plan.entries if one.format or (one.role in _OTHER_TABLES and len(one.shape) == 2)]
        own = {one.name: _fitting(formats, parameter_ref(skeleton, one).shape[-1]) for one in entries}
        if not any(set(names) - {KEEP} for names in own.values()):
            raise QbenchError("--formats: none of them can hold a weight of this model. Add others.")
        for name, table in stock.items():
            with suppress(QbenchError):
                planned |= {} if (chosen := self.formats(table)) in planned.values() else {name: chosen}
        wanted = {name: sorted({*own[name], *(one[name] for one in planned.values())} - {KEEP}) for name in own}
        model = WorkloadModule(self._options._replace(device="cpu"), self._workload)
        file = sizes.predict(model, self._workload, wanted)
        weights = [
            Weight(one.name, one.role, one.numel, _is_methods(one, method), own[one.name], file.weights[one.name])
            for one in entries
            if one.name in file.weights
        ]
        if not weights:
            raise QbenchError("no operator of its ONNX export takes a weight that can be packed.")
        stocks = {name: {one.name: chosen[one.name] for one in weights} for name, chosen in planned.items()}
        return Contents(weights, file.rest, plan.numel, stocks, [])

    def estimates(
        self, formats: Mapping[str, Sequence[str]], method: str | None, dealt: Dealt, progress: Progress
    ) -> dict[str, dict[str, float]]:
        """Returns, by weight and format, the divergence that it alone would cause."""
        model, items, workload, rounded = self._float_model(), self._searched(dealt), self._workload, {}
        start = _METHODS_SHARE * (method is not None)
        if method is not None and items.calibrating:
            with listening(lambda step, done: progress(start * done) if step == "rounding" else None):
                rounded = pricing.method_errors(model, method, items.calibrating.feeds(workload, model.processor))
        entries = plan_model(model.module, None).entries
        sites = {one.name: parameter_ref(model.module, one) for one in entries if one.name in formats}
        return pricing.estimates(
            model, workload, items.scored, sites, formats, rounded, lambda done: progress(start + (1 - start) * done)
        )

    def speed(self, dealt: Dealt) -> Speed:
        return pricing.timed(self._float_model(), self._workload, self._searched(dealt).scored)

    @cached_property
    def _loader(self) -> DataLoader:
        return DataLoader(self._options.access, self._options.cache)

    def _float_model(self) -> WorkloadModule:
        return WorkloadModule(self._options._replace(ref=replace(self._options.ref, dtype="float32")), self._workload)

    def _searched(self, dealt: Dealt) -> Division:
        table = Data.model_validate(dealt.table | {"part": SEARCHED_ON})
        items = divide(self._loader, ItemsRequest(table, self._workload.column, calibrates=True))
        if data.searched_fingerprints(items) != dealt.searched:
            raise QbenchError("its data changed during the search. Run it again.")
        return items


def _fitting(formats: Sequence[str], width: int) -> list[str]:
    """The formats that hold rows of this width. With none, the weight stays float."""
    return [name for name in formats if name == KEEP or not width % get_format(name).block] or [KEEP]


def _is_methods(entry: PlanEntry, method: str | None) -> bool:
    return method_applies(replace(entry, format="int8"), method, None)
