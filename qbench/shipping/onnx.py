"""The target for a classifier or an embedder: one ONNX file."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from qbench.artifacts.models import ModelSource
from qbench.execute.listener import Listener
from qbench.export import Output
from qbench.export.run import export_onnx
from qbench.search.choosing import Chooser
from qbench.search.items import asking
from qbench.search.items.formats import STOCK, Contents, Speed
from qbench.search.items.subject import RUNTIME, ItemsModel, check_settings, least_memory
from qbench.search.run import Search
from qbench.search.space import Settings, Space, parse_settings
from qbench.search.subject import Schemes
from qbench.shipping.order import Order
from qbench.shipping.outputs import Outputs
from qbench.shipping.plan import ROUNDING, SCORING, SEARCHING, Plan
from qbench.shipping.target import SHIPPED, Description, Stock, Table, Target
from qbench.standalone.models import find_model, find_quantizing
from qbench.standalone.request import make_request
from qbench.store.cache import Cache
from qbench.system.machine import library_versions
from qbench.system.memory import free_bytes
from qbench.workloads.built_in import Embeddings, Texts
from qbench_quantizers.common.files import check_output
from qbench_quantizers.common.options import family_of
from qbench_quantizers.formats.base import ONNX
from qbench_quantizers.planning.methods import NEAREST, Qronos, steps_of

_FILLED = 0.88  # of the time
_FEWEST_ITEMS = 32
_EXPORT_SECONDS, _PARAMETER_SECONDS = 3, 1e-7  # to load, trace and write a model


class _Cost(NamedTuple):
    """A method's time, in multiples of `Speed`'s figures."""

    passes: float
    squares: float
    rounding: float


# The best comes first.
_METHODS = {"yaqa": _Cost(4, 3, 3), "qronos": _Cost(2.5, 2, 2), "gptq": _Cost(1.5, 1, 1), NEAREST: _Cost(0, 0, 0)}
_PRICED_BY = "gptq"


class Onnx(Target):
    """The search counts the bytes of the whole file, and the suites name the parts of the user's own data."""

    _contents: Contents

    def __init__(self, order: Order, source: ModelSource, cache: Cache, listener: Listener) -> None:
        super().__init__(order, source, cache, listener)
        counts = {"--tokens": order.tokens, "--held-out-tokens": order.held_out_tokens, "--context": order.context}
        model = asking.with_item_workload(order.model, order.workload, True, order.options.trust_remote_code)
        assert model is not None
        asking.refuse_text_options({"--held-out": order.held_out, **counts})
        self._subject = self.enter_context(ItemsModel(model, order.data, self.files, order.options, listener))
        self.divergence, self.unit = self._subject.divergence, self._subject.workload.unit

    def check(self) -> Any:
        outputs = self.order.outputs
        check_output(outputs.path, outputs.inputs)
        outputs.check_beside([])
        check_settings(parse_settings(None, self.order.method, None, ONNX))
        return self._subject.model.workload, self._subject.dealt

    def space(self) -> Space:
        return self._subject.space(self._settings(self.order.method or _PRICED_BY))

    def overhead(self, space: Space) -> int:
        return 0

    def plan(self, seconds: float) -> Plan:
        """Takes the first plan that fits, or else the quickest. The best methods are worth half of the items."""
        self.listener.activity("timing this machine")
        dealt = self._subject.dealt
        speed, plans = self._subject.worker.made().speed(dealt), []
        methods = [self.order.method] if self.order.method else list(_METHODS)
        for method in methods:
            shares = (1, 2, 4, 8, 32) if method in methods[-2:] else (1, 2)
            plans += [self._timed(method, share, speed) for share in shares]
        room = free_bytes(self.order.memory) - least_memory(dealt)
        held = [one for one in plans if self._kept_bytes(one, speed) <= max(room, 0)] or plans[-1:]
        best = next((one for one in held if one.total <= _FILLED * seconds), min(held, key=lambda one: one.total))
        short = f"With more memory the plan could round by {plans[0].method} on {plans[0].tokens:,} {self.unit}"
        return replace(best, notices=(short,) * (held[0] is not plans[0]))

    def chooser(self, plan: Plan) -> Chooser:
        self._subject.use_fewer(plan.tokens, plan.scored)
        search = Search(self._subject, self._settings(plan.method), self.order.options, self.listener)
        self._contents = self._subject.contents(search.settings)
        return search.chooser(self.order.budget)

    def file_bytes(self, scheme: Table) -> int:
        with self._subject.worker as worker:
            formats = worker.answer(
                dict[str, str], ["formats", self._subject.model.workload, scheme], lambda one: one.formats(scheme)
            )
        return self._contents.nbytes(formats, scheme.get("method"))

    def stock(self, overhead: int) -> list[Stock]:
        sizes = {name: self._contents.nbytes(formats, None) for name, formats in self._contents.stock.items()}
        return [Stock(name, RUNTIME | STOCK[name], nbytes, nbytes) for name, nbytes in sizes.items()]

    def data_files(self, outputs: Outputs, plan: Plan, part: int) -> dict[Path, str]:
        self._subject.use_held_out(part)
        return {}

    def suite_lines(self, folder: Path, outputs: Outputs, schemes: Schemes, plan: Plan, *, is_stock: bool) -> list[str]:
        return self._subject.suite_lines(folder, schemes)

    def write(self, recipe: Path, out: Path, resume: Path) -> list[str]:
        order, options, trust = self.order, self.order.options, self.order.options.trust_remote_code
        self._subject.worker.close()
        scheme, suite = find_quantizing(f"{recipe}::{SHIPPED}", None, trust)
        model = find_model(order.model.name, suite, any_workload=True)
        request = make_request(model, scheme, suite, options.device, options.data_dir, trust)
        output = Output(str(order.outputs.path), out, ONNX, True, False, True, None, resume)
        return list(export_onnx(request, None, output, self.listener.activity).notices)

    def loading(self, path: str) -> Table:
        return {"file": path} | RUNTIME

    def describe(self, plan: Plan) -> Description:
        subject, versions = self._subject, library_versions(("onnxruntime", "onnxruntime-gpu"))
        data = "the given data" if subject.local_data else subject.dealt.table["dataset"]
        task = (
            "feature-extraction" if isinstance(subject.workload, Embeddings) else family_of(str(subject.model.workload))
        )
        return Description(
            " ".join(["an ONNX file, which was scored in ONNX Runtime", *list(versions.values())[:1]]),
            f"{plan.tokens:,} {self.unit} of {data}",
            f"{subject.held_out_words()} of {data}",
            "A stock scheme rounds to nearest: to 8 bits by channel, or to 4 bits in groups of 32.",
            self._usage(),
            {"library_name": ONNX, "pipeline_tag": task, "tags": [ONNX]},
        )

    def _usage(self) -> list[str]:
        model, workload = self._subject.model, self._subject.workload
        base = repr(f"./{model.name}" if model.folder else model.path)
        lines = ["import onnxruntime", "", f"session = onnxruntime.InferenceSession({self.order.outputs.path.name!r})"]
        if isinstance(workload, Texts):
            lines.insert(1, "from transformers import AutoTokenizer")
            lines.append(
                f'inputs = AutoTokenizer.from_pretrained({base})(["A text."], padding=True, return_tensors="np")'
            )
        else:
            lines.append("# `pixels` is float32 [batch, 3, height, width], prepared as for the base model.")
            lines.append('inputs = {"pixel_values": pixels}')
        lines.append("outputs = session.run(None, {one.name: inputs[one.name] for one in session.get_inputs()})")
        if not isinstance(workload, Embeddings):
            return [*lines, "logits = outputs[0]"]
        if "modules.json" in self.source.files:
            return [*lines, "embeddings = outputs[-1]"]
        return [
            *lines,
            f"states = outputs[0]  # one for each token. They were scored pooled by {workload.pooling or 'mean'}",
        ]

    def _settings(self, method: str) -> Settings:
        return parse_settings(None, _PRICED_BY if steps_of(method).rounds_with_data else method, None, ONNX)

    def _kept_bytes(self, plan: Plan, speed: Speed) -> int:
        """Returns at most how much the method holds of the float model's values."""
        is_matching = isinstance(steps_of(plan.method).rounder, Qronos)
        return min(plan.tokens * speed.input_bytes, speed.kept_bytes) * is_matching

    def _timed(self, method: str, share: int, speed: Speed) -> Plan:
        """Returns the plan that takes one in `share` of the items."""
        dealt = self._subject.dealt
        counts = (dealt.table[key] for key in ("calibration_items", "limit"))
        calibrating, scored = (max(count // share, min(count, _FEWEST_ITEMS)) for count in counts)
        export = _EXPORT_SECONDS + _PARAMETER_SECONDS * dealt.parameters

        def rounded(name: str) -> float:
            cost = _METHODS.get(family_of(name), next(iter(_METHODS.values())))
            return (
                calibrating * (cost.passes * speed.forward + cost.squares * speed.squares)
                + cost.rounding * speed.rounding
            )

        seconds = {
            SEARCHING: 2 * export + rounded(self._settings(method).method or NEAREST) + 5 * scored * speed.forward,
            ROUNDING: self.files * (2 * export + rounded(method)),
            SCORING: self.files * 4 * (export + 2 * scored * speed.forward),
        }
        return Plan(method, calibrating, scored, 0, scored, seconds)
