"""What can be asked about a workload's model before its weights are downloaded."""

from functools import cached_property
from typing import Any

from qbench.data.held_out import CalibrationText
from qbench.measure import loading
from qbench.measure.inputs import CalibrationWindows, Setup
from qbench.measure.tokens import render_chat
from qbench.measure.weights import plan_rows
from qbench.measure.windows import calibration_windows
from qbench.measure.workloads import seq2seq
from qbench.measure.workloads.data import load_items
from qbench.measure.workloads.models import TorchModel
from qbench.measure.workloads.onnx_cells import describe_file, plan_in_torch
from qbench.store.results import SEQ2SEQ
from qbench.store.samples import PlanRow
from qbench.suite.schema import Calibration
from qbench.workloads.registry import get_workload
from qbench_quantizers.foreign.running import check_outside, plan_outside
from qbench_quantizers.model import plan_model
from qbench_quantizers.onnx import packing
from qbench_quantizers.onnx.files import read_model
from qbench_quantizers.plan import Plan
from qbench_quantizers.scheme import Scheme


class Inspector:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup

    def check_scheme(self, scheme: Scheme | None, _checkpoint: None) -> dict[str, Any]:
        """Some fields of the cell's job."""
        if scheme is not None and scheme.outside is not None:
            check_outside(self._skeleton.module, scheme.outside)
            scheme = None
        return {"parameters": self._plan(scheme).numel}

    def explain(self, scheme: Scheme | None, _checkpoint: None) -> tuple[list[PlanRow], list[str], list[str]]:
        plan = plan_outside(self._skeleton.module, scheme.outside) if scheme and scheme.outside else self._plan(scheme)
        return plan_rows(plan), [], list(plan.notices)

    def check_items(self) -> None:
        """That the first can be prepared."""
        setup, workload = self._setup, get_workload(str(self._setup.ref.workload))
        processor = describe_file(setup, workload, setup.onnx_file)[1] if setup.ref.onnx else self._skeleton.processor
        next(load_items(setup, workload).scored.feeds(workload, processor))

    def max_positions(self) -> int | None:
        return loading.max_positions(self._skeleton.module.config)

    def check_tokenizer(self, chat_template: bool) -> None:
        tokenizer = loading.load_tokenizer(self._setup.folder, self._setup.trust_remote_code)
        if chat_template:
            render_chat(tokenizer, [{"role": "user", "content": "Hello"}])

    def calibration(self, text: CalibrationText, section: Calibration) -> CalibrationWindows:
        setup = self._setup
        tokenizer = loading.load_tokenizer(setup.folder, setup.trust_remote_code, "the schemes that calibrate on text")
        return calibration_windows(tokenizer, text, section, self._skeleton.module)

    def _plan(self, scheme: Scheme | None) -> Plan:
        if self._setup.ref.onnx is not None:
            return packing.plan_model(read_model(self._setup.onnx_file), scheme)
        module = self._skeleton.module
        return plan_in_torch(module, scheme) if scheme and scheme.runtime else plan_model(module, scheme)

    @cached_property
    def _skeleton(self) -> TorchModel:
        if self._setup.ref.workload == SEQ2SEQ:
            return TorchModel(self._setup, seq2seq.MODEL_CLASS, "logits", weights=False)
        workload = get_workload(str(self._setup.ref.workload))
        return TorchModel(self._setup, workload.model_class, workload.output, weights=False)
