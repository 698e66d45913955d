"""`qbench export`."""

from dataclasses import replace
from typing import Annotated

from typer import Option

from qbench.cli import options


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
    from qbench.cli.progress import Progress, finish
    from qbench.export.output import Output
    from qbench.export.run import export_checkpoint
    from qbench.standalone.models import find_model
    from qbench.standalone.request import make_request, with_options
    from qbench.standalone.schemes import find_quantizing
    from qbench_quantizers.common.errors import QbenchError, at
    from qbench_quantizers.common.files import user_path
    from qbench_quantizers.export.destinations import parse_target
    from qbench_quantizers.formats.base import ONNX

    with at("--to"):
        target = parse_target(to, ONNX)
    if workload is not None and target != ONNX:
        raise QbenchError(f"--workload: {target} is for causal language models. Leave it out, or use --to {ONNX}.")
    if not out.strip():
        raise QbenchError("--out: the path is empty. Name the folder or the file to write.")
    output = Output(out, user_path(out), target, not no_tokenizer, partial, overwrite)
    chosen, suite = find_quantizing(scheme, method, trust_remote_code)
    ref = find_model(model, suite, revision, dtype, any_workload=target == ONNX, trust_remote_code=trust_remote_code)
    if target == ONNX and not (
        dtype or ref.workload
    ):  # a language model's graph is float32, whatever its suite's dtype
        ref = replace(ref, dtype=None)
    request = make_request(ref, chosen, suite, device, data_dir, trust_remote_code)
    flags = {"--text": text, "--tokens": tokens, "--context": context}
    if given := next((flag for flag, value in flags.items() if value is not None), None):
        if target == ONNX:
            raise QbenchError(f"{given}: an ONNX export calibrates on a model's `data`. Declare that in a suite.")
        if request.calibration is None:
            raise QbenchError(f'{given}: "{chosen.name}" uses no calibration. Add a --method, or leave this out.')
        request = replace(request, calibration=with_options(request.calibration, text, tokens=tokens, context=context))
    with Progress() as progress:
        if target == ONNX:
            from qbench.export.run_onnx import export_onnx  # onnx is slow to import

            written = export_onnx(request, workload, output, progress.activity)
        else:
            written = export_checkpoint(request, output, progress.activity)
    finish(f"Wrote {out}: {written.description}.", written.notices)
