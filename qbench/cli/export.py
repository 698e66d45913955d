"""`qbench export`. A worker does the work, so torch stays out of this process."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Annotated

from typer import Option

from qbench.cli import checkpoints, options
from qbench_kernels.errors import QbenchError

_OF_TEXT = ("--text", "--tokens", "--context")


def export(
    model: options.Model,
    scheme: options.Scheme,
    to: Annotated[
        str, Option(metavar="TARGET", help="compressed-tensors, transformers (folders), gguf or onnx (files).")
    ],
    out: Annotated[str, Option("-o", "--out", metavar="PATH", help="The folder or the file to write.")],
    method: options.Method = None,
    text: Annotated[
        str | None, Option(metavar="FILE", help="The calibration text. Default: the suite's, or builtin:python-docs.")
    ] = None,
    tokens: Annotated[int | None, Option(metavar="N", min=2, help="Tokens to calibrate on.")] = None,
    context: options.Context = None,
    data_dir: options.DataDir = None,
    dtype: options.Dtype = None,
    device: options.Device = "auto",
    revision: options.Revision = None,
    workload: Annotated[
        str | None, Option(metavar="NAME", help="For onnx. Default: the suite's, or by the checkpoint's class.")
    ] = None,
    no_tokenizer: Annotated[bool, Option("--no-tokenizer", help="Leave the tokenizer out.")] = False,
    partial: Annotated[
        bool, Option("--partial", help="Leave out what is not measured, such as a vision tower or another head.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier output.")] = False,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Quantize a model, and write it for transformers and vLLM, llama.cpp or ONNX Runtime."""
    from qbench.cli.schemes import find_quantizing
    from qbench.cli.texts import find_calibration, read_calibration
    from qbench.cli.workloads import as_listed
    from qbench.execute.engine import checked_data_dir
    from qbench.report.text import size
    from qbench.suite.messages import at
    from qbench_quantizers.common.devices import parse_device
    from qbench_quantizers.common.files import user_path
    from qbench_quantizers.export.destinations import GGUF, ONNX, check_destination, export_folder, parse_target

    with at("--to"):
        target = parse_target(to, ONNX)
    if workload is not None and target != ONNX:
        raise QbenchError(f"--workload: {target} is for causal language models. Leave it out, or use --to {ONNX}.")
    dtype = options.parse_dtype(dtype)
    if not out.strip():
        raise QbenchError("--out: the path is empty. Name the folder or the file to write.")
    path, device, data_dir = user_path(out), parse_device(device), checked_data_dir(data_dir)
    chosen, suite = find_quantizing(scheme, method, trust_remote_code)
    if target == ONNX:
        from qbench.cli.export_onnx import export_onnx
        from qbench.cli.workloads import find_model

        if given := next((flag for flag, value in zip(_OF_TEXT, (text, tokens, context), strict=True) if value), None):
            raise QbenchError(f"{given}: an ONNX export calibrates on a model's `data`. Declare that in a suite.")
        ref = find_model(model, revision, suite, trust_remote_code)
        export_onnx(
            replace(ref, dtype=dtype or ref.dtype),
            workload,
            chosen,
            suite,
            out,
            data_dir,
            overwrite,
            partial,
            trust_remote_code,
        )
        return
    calibration = find_calibration(chosen, suite, text, tokens, context)
    inputs = [user_path(model), chosen.path, suite and suite.path, calibration and calibration.file]
    replaces = check_destination(path, target, [one for one in inputs if one], overwrite)
    listed_dtype, listed_revision = as_listed(model, suite)

    # A worker that is stopped cannot clear up, so a folder's draft is this process's.
    output = nullcontext(path.absolute()) if target == GGUF else export_folder(path)
    with (
        output as draft,
        checkpoints.working(model, revision or listed_revision, trust_remote_code) as (worker, name, fetch),
    ):
        settings = (dtype or listed_dtype, device, not no_tokenizer, partial, replaces, trust_remote_code)
        # Whatever the config can tell is refused before gigabytes are downloaded.
        worker.request("qbench.export.worker:Exporter", fetch(False), name, chosen, target, *settings)
        if calibration is not None:
            content = read_calibration(calibration, worker, suite, data_dir)
            worker.request("cut_windows", content, calibration.section, suite is None)
        with checkpoints.status("quantizing") as progress:
            try:
                done = worker.request("write", fetch(True), draft, overwrite, progress=progress)
            except QbenchError as error:
                raise QbenchError(str(error).replace(str(draft), out)) from None
    windows = f", calibrated on {done['tokens']:,} tokens" if calibration else ""
    loads = f", to load in {done['dtype']}" if done["dtype"] else ""
    checkpoints.finish(
        f"Wrote {out}: {name}::{chosen.name}{windows}, {size(done['nbytes'])} of {target}{loads}.", done["notices"]
    )
