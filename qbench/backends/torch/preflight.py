"""Checks a model and its schemes from its config and tokenizer, before any weights are loaded."""

from collections import deque
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from qbench.backends.torch.loading import checkpoints, quantized, random_models
from qbench.backends.torch.loading.modules import WorkloadModule
from qbench.backends.torch.models.causal_lm import CausalLM
from qbench.backends.torch.scoring.generation import generate
from qbench.backends.torch.weights import plan_rows
from qbench.data.conversations import Corpus, TextRecord
from qbench.data.held_out import CalibrationText
from qbench.protocols.inputs import FLOAT, Artifact, CalibrationWindows, LoadOptions, Windows
from qbench.store.samples import PlanRow
from qbench.store.suite_schema import Calibration, Fidelity, Tasks
from qbench.system.errors import NotFiniteError
from qbench.workers.calls import Progress
from qbench.workloads import Feed
from qbench.workloads.built_in import Classification, Texts
from qbench.workloads.items.classes import Classes, agree_on_classes
from qbench.workloads.items.model import load_items
from qbench.workloads.items.processors import ModelProcessor
from qbench.workloads.registry import get_workload
from qbench.workloads.text.replies import Prompts
from qbench.workloads.text.tokens import max_positions, render_chat
from qbench.workloads.text.windows import calibration_windows, fidelity_windows, random_calibration_windows
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.gguf.conversion import architectures
from qbench_quantizers.gguf.conversion.hyperparameters import hyperparameters
from qbench_quantizers.plan import Plan
from qbench_quantizers.planning.scheme import Scheme
from qbench_quantizers.third_party.checkpoints import tied_as
from qbench_quantizers.third_party.running import check_third_party, plan_third_party

_PROMPT_TOKENS = 128  # for the estimate of memory: a longer prompt, too, has logits at its last position only


def inspector_for(options: LoadOptions) -> "TorchInspector":
    return (TorchInspector if options.ref.workload is None else WorkloadInspector)(options)


def why_no_gguf(options: LoadOptions) -> str | None:
    """Why torch can load no GGUF file into the model, whichever it is. None if it can."""
    model = TorchInspector(options).skeleton()
    try:
        architectures.tensor_mappings(model)
        hyperparameters(model.config)
    except QbenchError as error:
        return str(error)
    return None


class TorchInspector:
    """The inspector of a causal language model."""

    def __init__(self, options: LoadOptions) -> None:
        self.options, self._tokenizer = options, None
        # With a dtype, no file of weights is opened. A damaged one then fails its own model's cells, and others run.
        self._dtype: str | None = options.ref.dtype or "float32"

    def check_model(self, items: bool) -> int | None:
        if self.options.ref.config is not None:
            random_models.check_inline_config(self.options.folder, self._dtype)
        config = checkpoints.load_config(self.options.folder, self.options.trust_remote_code)
        checkpoints.check_causal_config(config)
        return max_positions(config)

    def check_tokenizer(self, section: Tasks) -> None:
        tokenizer = self.tokenizer("[fidelity] and [tasks]")
        if section.chat_template:
            render_chat(tokenizer, [{"role": "user", "content": "Hello"}], arguments=section.template_arguments)

    def windows(self, text: Corpus, section: Fidelity, needed_by: str) -> Windows:
        tokenizer = self.tokenizer(needed_by)
        return fidelity_windows(tokenizer, text, section, self.skeleton())

    def calibration(self, text: CalibrationText | None, section: Calibration) -> CalibrationWindows:
        if text is None:
            return random_calibration_windows(section, self.skeleton())
        return calibration_windows(self.tokenizer("the schemes that calibrate on text"), text, section, self.skeleton())

    def check_prompts(self, records: list[TextRecord], section: Fidelity | Calibration) -> None:
        self.check_model(False)
        self._prompts(records, section)

    def answer(
        self, records: list[TextRecord], section: Fidelity | Calibration, progress: Progress
    ) -> list[TextRecord]:
        prompts, model = self._prompts(records, section), self.float_model()
        try:
            return prompts.answered(partial(generate, model), model.generation_config.eos_token_id, progress)
        except NotFiniteError as error:
            raise QbenchError(f"the float model cannot answer prompts: {error}. Check its weights and dtype.") from None

    def _prompts(self, records: list[TextRecord], section: Fidelity | Calibration) -> Prompts:
        return Prompts(self.tokenizer("the text that has prompts"), records, section, self.skeleton())

    def float_model(self) -> Any:
        """The model with its weights, as the baseline's cell loads it."""
        options = self.options._replace(parameters=self.plan(None).numel, longest=_PROMPT_TOKENS)
        return CausalLM(Artifact(FLOAT, options.folder), options).module

    def check_scheme(self, scheme: Scheme | None, checkpoint: Path | None) -> dict[str, Any]:
        if checkpoint is not None:  # only its config need be there
            with at("checkpoint"):
                quantized.check_checkpoint(self.skeleton(), checkpoint, self.options.trust_remote_code)
        elif scheme is not None and scheme.outside is not None:
            check_third_party(self.skeleton(), scheme.outside)
        plan = self.plan(None if scheme is None or scheme.outside else scheme)
        if scheme is None or self.options.ref.workload is not None:
            return {"parameters": plan.numel}
        # A method may fold scales or a rotation into a head that it leaves float.
        own_head = plan.head_format or scheme.method or scheme.file or scheme.outside or scheme.activation_formats
        can_stream = not (scheme.outside or scheme.runtime or self.options.ref.device_map)
        return {"parameters": plan.numel, "own_head": bool(own_head), "can_stream": can_stream}

    def explain(
        self, scheme: Scheme | None, checkpoint: Path | None
    ) -> tuple[list[PlanRow], dict[str, Any], list[str]]:
        self._dtype, trust = self.options.ref.dtype, self.options.trust_remote_code
        if checkpoint is not None:
            with at("checkpoint"):
                quantized.check_checkpoint(self.skeleton(), checkpoint, trust)
                plan = tied_as(quantized.plan_of(checkpoint, self._dtype, trust), self.plan(None))[0]
        elif scheme is None and self.options.ref.workload is None and quantized.is_release(self.options):
            plan = tied_as(
                quantized.plan_of(self.options.folder, self._dtype, trust, is_reference=True), self.plan(None)
            )[0]
        else:
            plan = plan_third_party(self.skeleton(), scheme.outside) if scheme and scheme.outside else self.plan(scheme)
        modules: dict[str, list[str]] = {}
        for one in plan.quantizers:
            modules.setdefault(f"{one.kind} = {one.format}", []).append(one.module or "the model")
        return plan_rows(plan), modules, list(plan.notices)

    def plan(self, scheme: Scheme | None) -> Plan:
        return plan_model(self.skeleton(), scheme)

    def skeleton(self) -> Any:
        """The model's structure, with no weights."""
        return checkpoints.load_skeleton(self.options.folder, self._dtype, self.options.trust_remote_code)

    def config(self) -> Any:
        return self.skeleton().config

    def tokenizer(self, needed_by: str) -> Any:
        if self._tokenizer is None:
            self._tokenizer = checkpoints.load_tokenizer(self.options.folder, self.options.trust_remote_code, needed_by)
        return self._tokenizer


class WorkloadInspector(TorchInspector):
    """The inspector of a model that has a `workload`."""

    def check_model(self, items: bool) -> int | None:
        if items:
            self._check_items()
        return max_positions(self.skeleton().config) if self.options.ref.generates else None

    def skeleton(self) -> Any:
        return self.loaded.module

    @cached_property
    def loaded(self) -> WorkloadModule:
        return WorkloadModule(self.options, weights=False)

    def processor_and_classes(self) -> tuple[ModelProcessor, Classes]:
        return self.loaded.processor, self.loaded.classes

    def class_count(self, feed: Feed) -> int | None:
        """The number of classes, or None where only running the cell shows it."""
        if not self.options.ref.function:
            return int(self.skeleton().config.num_labels)
        with suppress(Exception):  # a function's model has its weights, but may run only on the cell's device
            return int(self.loaded.run(feed)[0].size)
        return None

    def _check_items(self) -> None:
        """Checks that the items can be prepared, and that their labels are the model's classes."""
        workload, (processor, classes) = get_workload(str(self.options.ref.workload)), self.processor_and_classes()
        items = load_items(self.options, workload)
        feeds = items.scored.feeds(workload, processor)
        first = next(feeds)
        if isinstance(workload, Texts):  # to decode every image once more would take long
            deque(feeds, maxlen=0)
        if isinstance(workload, Classification):
            classes = agree_on_classes(workload, classes)
            if (count := self.class_count(first)) is not None:
                items.labels.numbered(workload.vectors(np.zeros((1, count), np.float32), first).shape[1], classes)
