"""What a worker does for `qbench export`."""

from pathlib import Path

from qbench.backends.torch import importance
from qbench.backends.torch.loading import checkpoints as loading
from qbench.export.output import Output, Written
from qbench.protocols.inputs import CalibrationWindows
from qbench.report.text import size
from qbench.standalone.request import Request
from qbench.standalone.worker import RequestWorker
from qbench.workers.calls import Progress
from qbench_quantizers.dispatch import plan_model, quantize
from qbench_quantizers.export.api import check_export, export_model
from qbench_quantizers.export.contents import check_transform
from qbench_quantizers.layers.parameters import parameter_ref
from qbench_quantizers.plan import PlanEntry


class Exporter(RequestWorker):
    def __init__(self, folder: Path, request: Request, output: Output, replaces: bool) -> None:
        super().__init__(folder, request)
        self._output, self._tokenizer = output, None if output.tokenizer else False
        self._skeleton.config.name_or_path = str(folder)
        check_export(self._skeleton, request.scheme, output.target, self._tokenizer, partial=True, replaces=replaces)
        self._packs = sum(entry.numel for entry in plan_model(self._skeleton, request.scheme).entries if entry.format)
        self._windows: CalibrationWindows | None = None
        if request.calibration is not None:
            tokenizer = loading.load_tokenizer(folder, request.trust_remote_code, "what needs calibration")
            self._windows = self._calibration_windows(tokenizer, request.calibration, from_flags=request.suite is None)

    def write(self, folder: Path, out: Path, progress: Progress) -> Written:
        scheme, name, output = self._request.scheme, self._request.model.name, self._output
        # Only now are the weights there, to tell what else the checkpoint holds.
        self._skeleton.config.name_or_path = str(folder)
        check_export(self._skeleton, scheme, output.target, self._tokenizer, partial=output.partial)
        model, windows, done = self._load_model(folder), self._windows, list[PlanEntry]()

        def observe(entry: PlanEntry, *_: object) -> None:
            # Whether a method's scales fold shows only as it runs, and the first layer tells.
            if done and (weight := parameter_ref(model, done[-1]).installed()) is not None:
                check_transform(done[-1].name, weight)
            done.append(entry)
            progress(sum(one.numel for one in done) / self._packs)

        inputs = None if windows is None else list(importance.model_inputs(windows))
        plan = quantize(model, scheme, calibration=inputs, observe=observe)
        written = export_model(
            model,
            out,
            output.target,
            tokenizer=self._tokenizer,
            overwrite=output.overwrite,
            partial=output.partial,
            name=name,
        )
        notices = [*(windows.notices if windows else ()), *plan.notices, *written.notices]
        if plan.fallbacks:
            notices.insert(0, plan.summary().splitlines()[1])
        calibrated = f", calibrated on {sum(map(len, windows.ids)):,} tokens" if windows else ""
        loads = f", to load in {written.dtype}" if written.dtype else ""
        return Written(f"{name}::{scheme.name}{calibrated}, {size(written.nbytes)} of {output.target}{loads}", notices)
