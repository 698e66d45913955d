"""What a worker does for `qbench export`. Answers are plain data, which load without torch."""

from pathlib import Path
from typing import Any

from qbench.backends.torch import importance
from qbench.backends.torch.loading import checkpoints as loading
from qbench.data.held_out import CalibrationText
from qbench.protocols.inputs import CalibrationWindows
from qbench.store.suite_schema import Calibration
from qbench.workers.calls import Progress
from qbench.workloads.text.windows import calibration_windows, worded_as_flags
from qbench_quantizers.common.devices import resolve_device
from qbench_quantizers.dispatch import plan_model, quantize
from qbench_quantizers.export.api import check_export, export_model
from qbench_quantizers.export.contents import check_transform
from qbench_quantizers.layers.parameters import parameter_ref
from qbench_quantizers.plan import PlanEntry
from qbench_quantizers.planning.scheme import Scheme


class Exporter:
    """Making one refuses all that the config and the tokenizer can tell, and needs no weights."""

    def __init__(
        self,
        folder: Path,
        name: str,
        scheme: Scheme,
        target: str,
        dtype: str | None,
        device: str,
        tokenizer: bool,
        partial: bool,
        replaces: bool,
        trust_remote_code: bool,
    ) -> None:
        self._folder, self._name, self._scheme, self._target = folder, name, scheme, target
        self._dtype, self._device, self._trust_remote_code = dtype, resolve_device(device), trust_remote_code
        self._tokenizer, self._partial = None if tokenizer else False, partial
        self._skeleton = loading.load_skeleton(folder, dtype, trust_remote_code)
        self._skeleton.config.name_or_path = str(folder)
        check_export(self._skeleton, scheme, target, self._tokenizer, partial=True, replaces=replaces)
        self._packs = sum(entry.numel for entry in plan_model(self._skeleton, scheme).entries if entry.format)
        self._windows: CalibrationWindows | None = None

    def cut_windows(self, text: CalibrationText, section: Calibration, from_flags: bool) -> None:
        """As a suite cuts them, so that the export has the codes that the suite scored."""
        tokenizer = loading.load_tokenizer(self._folder, self._trust_remote_code, "what needs calibration")
        with worded_as_flags("calibration", self._skeleton, section.context, from_flags):
            self._windows = calibration_windows(tokenizer, text, section, self._skeleton)

    def write(self, folder: Path, out: Path, overwrite: bool, progress: Progress) -> dict[str, Any]:
        # Only now are the weights there, to tell what else the checkpoint holds.
        self._skeleton.config.name_or_path = str(folder)
        check_export(self._skeleton, self._scheme, self._target, self._tokenizer, partial=self._partial)
        model, _ = loading.load_model(folder, self._dtype, self._device, self._trust_remote_code)
        windows, done = self._windows, list[PlanEntry]()

        def observe(entry: PlanEntry, *_: object) -> None:
            # Whether a method's scales fold shows only as it runs, and the first layer tells.
            if done and (weight := parameter_ref(model, done[-1]).installed()) is not None:
                check_transform(done[-1].name, weight)
            done.append(entry)
            progress(sum(one.numel for one in done) / self._packs)

        inputs = None if windows is None else list(importance.model_inputs(windows))
        plan = quantize(model, self._scheme, calibration=inputs, observe=observe)
        written = export_model(
            model,
            out,
            self._target,
            tokenizer=self._tokenizer,
            overwrite=overwrite,
            partial=self._partial,
            name=self._name,
        )
        notices = [*(windows.notices if windows else ()), *plan.notices, *written.notices]
        if plan.fallbacks:
            notices.insert(0, plan.summary().splitlines()[1])
        return {
            "nbytes": written.nbytes,
            "dtype": written.dtype,
            "tokens": sum(map(len, windows.ids)) if windows else 0,
            "notices": [notice.rstrip(".") for notice in notices],
        }
