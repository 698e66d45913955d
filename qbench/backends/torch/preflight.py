"""What a worker checks and prepares before any weights are loaded."""

import importlib
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from qbench.backends.torch.loading import checkpoints as loading
from qbench.backends.torch.loading import quantized as outside
from qbench.backends.torch.loading import random_models
from qbench.backends.torch.loading.model_classes import check_causal_config
from qbench.backends.torch.weights import plan_rows
from qbench.data.held_out import CalibrationText
from qbench.data.text import TextRequest
from qbench.protocols.inputs import (
    CalibrationWindows,
    DataAccess,
    DataUnavailableError,
    ItemsRequest,
    TaskRequest,
    Windows,
)
from qbench.report.text import listed
from qbench.store.cache import Cache
from qbench.store.samples import PlanRow
from qbench.store.suite_schema import PREFIXED, Calibration
from qbench.suite.messages import at
from qbench.system.driver import driver_version
from qbench.workloads.text.tokens import render_chat
from qbench.workloads.text.windows import calibration_windows, random_calibration_windows, text_windows
from qbench_kernels import core, gpu
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.devices import resolve_device
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.plan import Plan
from qbench_quantizers.planning.scheme import Scheme
from qbench_quantizers.saving.streaming import can_stream
from qbench_quantizers.third_party.checkpoints import tied_as
from qbench_quantizers.third_party.running import check_third_party, plan_third_party


def describe_runtime(device: str) -> dict[str, Any]:
    resolved = resolve_device(device)
    return {
        "device": resolved.type,
        "device_name": None,
        "devices": torch.cuda.device_count() if resolved == torch.device("cuda") else 1,
        "threads": torch.get_num_threads(),
        "kernels": core.describe(),
    } | (_describe_gpu(resolved) if resolved.type == "cuda" else {})


def _describe_gpu(device: torch.device) -> dict[str, Any]:
    found = torch.cuda.get_device_properties(device)
    kernels = "torch reference (the GPU kernels need Triton, and compute capability 8.0 or later)"
    if gpu.serves(device):
        kernels = f"triton {importlib.import_module('triton').__version__}"
    return {
        "device_name": found.name,
        "device_memory_bytes": found.total_memory,
        "capability": f"{found.major}.{found.minor}",
        "driver": driver_version(),
        "cuda": torch.version.cuda,
        "kernels": kernels,
    }


@dataclass(frozen=True)
class Inspector:
    """Questions about a model that its config and tokenizer can answer."""

    folder: Path
    dtype: str | None
    trust_remote_code: bool

    def check_causal(self) -> None:
        check_causal_config(loading.load_config(self.folder, self.trust_remote_code))

    def check_scheme(self, scheme: Scheme | None, checkpoint: Path | None) -> dict[str, Any]:
        """Some fields of the cell's job. Of a scheme's `checkpoint`, only the config need be there."""
        skeleton = self._skeleton()
        if scheme is None or scheme.outside is None:
            plan = self._plan(scheme, None)
        else:
            plan = plan_model(skeleton, None)
            if checkpoint is None:
                check_third_party(skeleton, scheme.outside)
            else:
                with at("checkpoint"):
                    outside.check_checkpoint(skeleton, checkpoint, self.trust_remote_code)
        if scheme is None:
            return {"parameters": plan.numel}
        # A method may fold scales or a rotation into a head that it leaves float.
        own_head = plan.head_format or scheme.method or scheme.file or scheme.outside or scheme.activation_formats
        return {"parameters": plan.numel, "own_head": bool(own_head), "streams": can_stream(scheme)}

    def plan(self, scheme: Scheme | None) -> list[PlanRow]:
        return plan_rows(self._plan(scheme, None))

    def explain(self, scheme: Scheme | None, checkpoint: Path | None) -> tuple[list[PlanRow], list[str], list[str]]:
        """The plan's rows, a line for each kind of quantizer that belongs to no weight, and its notices."""
        plan = self._plan(scheme, checkpoint)
        modules = defaultdict(list)
        for one in plan.quantizers:
            modules[f"{one.kind} = {one.format}"].append(one.module or "the model")
        return plan_rows(plan), [f"{kind}: {listed(own, 3)}." for kind, own in modules.items()], list(plan.notices)

    def _plan(self, scheme: Scheme | None, checkpoint: Path | None) -> Plan:
        if checkpoint is not None:
            with at("checkpoint"):
                outside.check_checkpoint(self._skeleton(), checkpoint, self.trust_remote_code)
                plan = outside.plan_of(checkpoint, self.dtype, self.trust_remote_code)
                return tied_as(plan, plan_model(self._skeleton(), None))[0]
        if scheme is not None and scheme.outside is not None:
            return plan_third_party(self._skeleton(), scheme.outside)
        if scheme is not None and scheme.runtime is not None:
            from qbench_quantizers.gguf.conversion.convert import check_convertible  # it imports gguf, which is slow

            check_convertible(self.folder, tokenizer=False)
        return plan_model(self._skeleton(), scheme)

    def max_positions(self) -> int | None:
        return loading.max_positions(loading.load_config(self.folder, self.trust_remote_code))

    def check_tokenizer(self, chat_template: bool) -> None:
        tokenizer = self._tokenizer
        if chat_template:
            render_chat(tokenizer, [{"role": "user", "content": "Hello"}])

    def windows(self, text: str, tokens: int, context: int, protocol: str) -> Windows:
        return text_windows(self._tokenizer, text, tokens, context, protocol, self._skeleton())

    def probe_windows(self, text: str, tokens: int, context: int) -> Windows:
        tokenizer = loading.load_tokenizer(self.folder, self.trust_remote_code, "`runtime`, which is checked on text")
        return text_windows(tokenizer, text, tokens, context, PREFIXED, self._skeleton())

    def calibration(self, text: CalibrationText, section: Calibration) -> CalibrationWindows:
        tokenizer = loading.load_tokenizer(self.folder, self.trust_remote_code, "the schemes that calibrate on text")
        return calibration_windows(tokenizer, text, section, self._skeleton())

    def random_calibration(self, section: Calibration) -> CalibrationWindows:
        return random_calibration_windows(section, self._skeleton())

    def check_inline_config(self) -> None:
        random_models.check_inline_config(self.folder, self.dtype)

    @cached_property
    def _tokenizer(self) -> Any:
        return loading.load_tokenizer(self.folder, self.trust_remote_code)

    def _skeleton(self) -> Any:
        return loading.load_skeleton(self.folder, self.dtype, self.trust_remote_code)


def prepare_data(source: TaskRequest | TextRequest | ItemsRequest, access: DataAccess, cache: Cache) -> dict[str, Any]:
    """Fingerprints or a data set's text, or else why it is unavailable; and the stamps of what was read."""
    # Imported here, so that a suite with no tasks needs neither lm-eval nor datasets.
    from qbench.workloads.datasets.loader import DataLoader, dataset_text

    loader = DataLoader(access, cache)
    content: str | list[str] | None = None
    unavailable = None
    try:
        if isinstance(source, TextRequest):
            content = dataset_text(loader, source)
        elif isinstance(source, ItemsRequest):
            from qbench.workloads.items.division import fingerprints

            content = fingerprints(loader, source)
        else:
            from qbench.measurements.harness.tasks import fingerprint_task

            content = fingerprint_task(source, loader)
    except DataUnavailableError as error:
        unavailable = str(error)
    except ImportError as error:
        unavailable, loader.volatile = f"it needs a package that is not installed: {error}", True
    except QbenchError:
        raise
    except Exception as error:  # a task file can fail in any way
        raise QbenchError(f"it cannot be loaded: {type(error).__name__}: {error}") from error
    return {"content": content, "unavailable": unavailable, "stamps": loader.used, "volatile": loader.volatile}
