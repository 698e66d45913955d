"""The target for a classifier or an embedder: one ONNX file."""

from pathlib import Path
from typing import Any

from qbench.artifacts.models import ModelSource
from qbench.execute.listener import Listener
from qbench.export import Output
from qbench.export.run import export_onnx
from qbench.search.choosing import Chooser
from qbench.search.items import asking
from qbench.search.items.formats import STOCK, Contents
from qbench.search.items.subject import RUNTIME, ItemsModel, check_settings, least_memory
from qbench.search.run import Search
from qbench.search.space import Settings, Space, parse_settings
from qbench.search.subject import Schemes
from qbench.shipping.onnx_plan import ItemsPlanner, pricing_method
from qbench.shipping.order import Order
from qbench.shipping.outputs import Outputs
from qbench.shipping.plan import Plan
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
        return self._subject.space(self._settings(self.order.method or "gptq"))

    def overhead(self, space: Space) -> int:
        return 0

    def plan(self, seconds: float) -> Plan:
        self.listener.activity("timing this machine")
        dealt = self._subject.dealt
        planner = ItemsPlanner(dealt, self._subject.worker.made().speed(dealt), self.files)
        return planner.best(seconds, free_bytes(self.order.memory) - least_memory(dealt), self.order.method)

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
        return parse_settings(None, pricing_method(method), None, ONNX)
