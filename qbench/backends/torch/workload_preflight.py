"""What can be asked about a workload's model before its weights are downloaded."""

from collections import deque
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from qbench.backends.onnxruntime.files import describe_file, plan_in_torch
from qbench.backends.torch import seq2seq
from qbench.backends.torch.loading import checkpoints as loading
from qbench.backends.torch.loading.modules import TorchModel
from qbench.backends.torch.weights import plan_rows
from qbench.data.held_out import CalibrationText
from qbench.protocols.inputs import CalibrationWindows, Setup
from qbench.store.results import SEQ2SEQ
from qbench.store.samples import PlanRow
from qbench.store.suite_schema import Calibration
from qbench.workloads import Feed
from qbench.workloads.classifiers import Classification, Texts
from qbench.workloads.items.classes import agree_on_classes
from qbench.workloads.items.feeds import load_items
from qbench.workloads.registry import get_workload
from qbench.workloads.text.tokens import render_chat
from qbench.workloads.text.windows import calibration_windows
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.onnx.graph.files import read_model
from qbench_quantizers.onnx.quantizing import packing
from qbench_quantizers.onnx.running.signature import port
from qbench_quantizers.plan import Plan
from qbench_quantizers.planning.scheme import Scheme
from qbench_quantizers.third_party.running import check_third_party, plan_third_party


class Inspector:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup

    def check_scheme(self, scheme: Scheme | None, _checkpoint: None) -> dict[str, Any]:
        """Some fields of the cell's job."""
        if scheme is not None and scheme.outside is not None:
            check_third_party(self._skeleton.module, scheme.outside)
            scheme = None
        return {"parameters": self._plan(scheme).numel}

    def explain(self, scheme: Scheme | None, _checkpoint: None) -> tuple[list[PlanRow], list[str], list[str]]:
        plan = (
            plan_third_party(self._skeleton.module, scheme.outside) if scheme and scheme.outside else self._plan(scheme)
        )
        return plan_rows(plan), [], list(plan.notices)

    def check_items(self) -> None:
        """That the items can be prepared, and that their labels are the model's classes."""
        setup, workload = self._setup, get_workload(str(self._setup.ref.workload))
        if setup.ref.file:
            _, processor, classes = describe_file(setup, workload, setup.onnx_file)
        else:
            processor, classes = self._skeleton.processor, self._skeleton.classes
        items = load_items(setup, workload)
        feeds = items.scored.feeds(workload, processor)
        first = next(feeds)
        if isinstance(workload, Texts):  # to decode every image once more would take long
            deque(feeds, maxlen=0)
        if isinstance(workload, Classification):
            classes = agree_on_classes(workload, classes)
            if (count := self._class_count(first)) is not None:
                items.labels.numbered(workload.vectors(np.zeros((1, count), np.float32), first).shape[1], classes)

    def _class_count(self, feed: Feed) -> int | None:
        """None where only the cell can find it out."""
        if self._setup.ref.file:
            outputs = read_model(self._setup.onnx_file).proto.graph.output
            shape = port(next((one for one in outputs if one.name == "logits"), outputs[0])).shape or ()
            return shape[1] if len(shape) == 2 and isinstance(shape[1], int) else None
        if self._setup.ref.function:  # it came with its weights
            with suppress(Exception):  # it may run only on the cell's device
                return int(self._skeleton.run(feed)[0].size)
            return None
        return int(self._skeleton.module.config.num_labels)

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
        if self._setup.ref.file is not None:
            return packing.plan_model(read_model(self._setup.onnx_file), scheme)
        module = self._skeleton.module
        return plan_in_torch(module, scheme) if scheme and scheme.runtime else plan_model(module, scheme)

    @cached_property
    def _skeleton(self) -> TorchModel:
        if self._setup.ref.workload == SEQ2SEQ:
            return TorchModel(self._setup, seq2seq.MODEL_CLASS, "logits", weights=False)
        workload = get_workload(str(self._setup.ref.workload))
        return TorchModel(self._setup, workload.model_class, workload.output, weights=False)
