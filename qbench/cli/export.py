"""`qbench export`. A worker does the work, so torch stays out of this process."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from qbench.cli import checkpoints
from qbench_kernels.errors import QbenchError

if TYPE_CHECKING:
    from qbench.execute.workers import Worker
    from qbench.suite.load import Suite
    from qbench.suite.schema import Calibration
    from qbench_quantizers.scheme import Scheme

_OF_TEXT = ("--text", "--tokens", "--context")
_DTYPES = ("float32", "bfloat16", "float16")


def export(
    model: checkpoints.Model,
    scheme: Annotated[str, Argument(help="A scheme's name, or SUITE::NAME for one that a suite declares.")],
    to: Annotated[str, Option(metavar="TARGET", help="compressed-tensors (a folder), gguf or onnx (files).")],
    out: Annotated[str, Option("-o", "--out", metavar="PATH", help="The folder or the file to write.")],
    method: Annotated[str | None, Option(metavar="NAME", help="How to choose the codes: gptq, awq, imatrix...")] = None,
    text: Annotated[
        str | None, Option(metavar="FILE", help="The calibration text. Default: the suite's, or builtin:python-docs.")
    ] = None,
    tokens: Annotated[int | None, Option(metavar="N", min=2, help="Tokens to calibrate on.")] = None,
    context: Annotated[int | None, Option("-c", "--context", metavar="N", min=2, help="Tokens in a window.")] = None,
    data_dir: Annotated[Path | None, Option(metavar="DIR", help="Data sets, laid out as <org>/<name>/.")] = None,
    dtype: Annotated[
        str | None, Option(metavar="TYPE", help="Default: float32 on a CPU, and the checkpoint's on a GPU.")
    ] = None,
    device: Annotated[str, Option(metavar="D", help="auto, cpu, cuda, cuda:N or mps.")] = "auto",
    revision: checkpoints.Revision = None,
    workload: Annotated[
        str | None, Option(metavar="NAME", help="For onnx. Default: the suite's, or by the checkpoint's class.")
    ] = None,
    no_tokenizer: Annotated[bool, Option("--no-tokenizer", help="Leave the tokenizer out.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier output.")] = False,
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Run the checkpoint's own code.")] = False,
) -> None:
    """Quantize a model, and write it for transformers and vLLM, llama.cpp or ONNX Runtime."""
    from qbench.execute.engine import checked_data_dir
    from qbench.report.text import size
    from qbench.store.files import user_path
    from qbench.suite.messages import at
    from qbench_quantizers.export.folders import COMPRESSED, ONNX, check_destination, drafting_folder, parse_target
    from qbench_quantizers.gguf.request import parse_device

    with at("--to"):
        target = parse_target(to, ONNX)
    if workload is not None and target != ONNX:
        raise QbenchError(f"--workload: {target} is for causal language models. Leave it out, or use --to {ONNX}.")
    if dtype is not None and dtype.lower() not in _DTYPES:
        raise QbenchError(f'--dtype: "{dtype}" is not one of {", ".join(_DTYPES)}.')
    if not out.strip():
        raise QbenchError("--out: the path is empty. Name the folder or the file to write.")
    path, device, data_dir = user_path(out), parse_device(device), checked_data_dir(data_dir)
    chosen, suite = _find_scheme(scheme, method, trust_remote_code)
    if target == ONNX:
        from qbench.cli.export_onnx import export_onnx
        from qbench.cli.workloads import find_model

        if given := next((flag for flag, value in zip(_OF_TEXT, (text, tokens, context), strict=True) if value), None):
            raise QbenchError(f"{given}: an ONNX export calibrates on a model's `data`. Declare that in a suite.")
        ref = find_model(model, revision, suite, trust_remote_code)
        export_onnx(
            replace(ref, dtype=dtype.lower() if dtype else ref.dtype),
            workload,
            chosen,
            suite,
            out,
            data_dir,
            overwrite,
            trust_remote_code,
        )
        return
    calibration = _find_calibration(chosen, suite, text, tokens, context)
    inputs = [user_path(model), chosen.path, suite and suite.path, calibration and calibration.file]
    check_destination(path, target, [one for one in inputs if one], overwrite, "--overwrite")
    listed_dtype, listed_revision = _as_listed(model, suite)

    # A worker that is stopped cannot clear up, so a folder's draft is this process's.
    drafting = drafting_folder(path) if target == COMPRESSED else nullcontext(path.absolute())
    with drafting as draft, checkpoints.working(model, revision or listed_revision) as (worker, name, fetch):
        options = (dtype.lower() if dtype else listed_dtype, device, not no_tokenizer, trust_remote_code)
        # Whatever the config can tell is refused before gigabytes are downloaded.
        worker.call("qbench.measure.exporting:Exporter", fetch(False), name, chosen, target, *options)
        if calibration is not None:
            content = calibration.content or _dataset_text(worker, calibration.section, suite, data_dir)
            worker.call("cut_windows", content, calibration.section, suite is None)
        with checkpoints.status("quantizing") as progress:
            try:
                done = worker.call("write", fetch(True), draft, overwrite, progress=progress)
            except QbenchError as error:
                raise QbenchError(str(error).replace(str(draft), out)) from None
    windows = f", calibrated on {done['tokens']:,} tokens" if calibration else ""
    loads = f", to load in {done['dtype']}" if done["dtype"] else ""
    checkpoints.finish(
        f"Wrote {out}: {name}::{chosen.name}{windows}, {size(done['nbytes'])} of {target}{loads}.", done["notices"]
    )


@dataclass(frozen=True)
class _Text:
    section: "Calibration"
    content: str | None  # None: it is in a data set
    file: Path | None


def _find_scheme(spec: str, method: str | None, trust_remote_code: bool) -> tuple["Scheme", "Suite | None"]:
    from qbench.cli.plan import find_scheme
    from qbench.store.cache import Cache
    from qbench.suite.messages import at
    from qbench_quantizers.formats import format_names
    from qbench_quantizers.mixes import ALIASES, MIXES
    from qbench_quantizers.scheme import W8A8, parse_scheme

    name = spec.strip().lower()
    if method is not None and "::" not in spec and not name.endswith(".gguf"):
        # As a table at once, since some names are no scheme without a method.
        if name in W8A8 or name.partition(":")[0] not in (*MIXES, *ALIASES, *format_names()):
            keys = parse_scheme(spec).to_dict()
        else:
            keys = {"mix" if name in MIXES or name in ALIASES else "weights": name}
        return parse_scheme(keys | {"method": method}, f"{name}+{method.strip().lower()}"), None
    try:
        scheme, suite = find_scheme(spec, Cache(), trust_remote_code)
    except QbenchError as error:
        remedy = "Pass --method imatrix." if "::" not in spec else None
        table = 'Write the scheme as a table, with method = "imatrix".'
        raise QbenchError(str(error).replace(table, remedy or table)) from None
    if scheme is None:
        raise QbenchError('the baseline is the float model, so there is nothing to export. Name a scheme, as "int8".')
    if method is not None:
        with at("--method"):
            scheme = parse_scheme(scheme.to_dict() | {"method": method}, f"{scheme.name}+{method}", scheme.folder)
    return replace(scheme, runtime=None), suite


def _find_calibration(
    scheme: "Scheme", suite: "Suite | None", text: str | None, tokens: int | None, context: int | None
) -> _Text | None:
    from qbench.data.text import read_source
    from qbench.store.files import user_path
    from qbench.suite.messages import at
    from qbench.suite.schema import Calibration

    given = {
        key: value for key, value in {"text": text, "tokens": tokens, "context": context}.items() if value is not None
    }
    if not scheme.takes_calibration:
        if given:
            raise QbenchError(
                f'--{next(iter(given))}: "{scheme.name}" uses no calibration. Add a --method, or leave this out.'
            )
        return None
    section = ((suite and suite.document.calibration) or Calibration()).model_copy(update=given)
    if not isinstance(section.text, str):
        return _Text(section, None, None)
    base = suite.folder if suite and text is None else Path()
    if text is not None and not text.lower().startswith("builtin:") and not user_path(text).is_file():
        raise QbenchError(f"--text: no such file: {text}. Name a text file, or builtin:python-docs.")
    with at("--text" if text else "calibration.text"):
        return _Text(section, read_source(section.text, base, calibration=True), base / user_path(section.text))


def _dataset_text(worker: "Worker", section: "Calibration", suite: "Suite | None", data_dir: Path | None) -> str:
    from qbench.data.sources import DataRoots
    from qbench.measure.inputs import DataAccess
    from qbench.store.cache import Cache
    from qbench.suite.messages import at

    assert suite is not None
    cache, roots = Cache(), DataRoots(tuple(root for root in (data_dir, suite.folder, Path.cwd()) if root))
    with at(suite.path, "calibration.text"):
        access = DataAccess(roots, cache.folder / "datasets", {})
        prepared = worker.call("qbench.measure.preflight:prepare_data", section.text, access, cache)
        if prepared["unavailable"] is not None:
            raise QbenchError(prepared["unavailable"])
    return str(prepared["content"])


def _as_listed(model: str, suite: "Suite | None") -> tuple[str | None, str | None]:
    """The dtype and the revision with which the suite scores this model, if it lists it."""
    from qbench.store.files import user_path

    folder = user_path(model)
    for listed in (cell.model for cell in (suite.cells if suite else ())):
        if folder.is_dir() and listed.folder.samefile(folder) if listed.folder else listed.path == model:
            return listed.dtype, listed.revision
    return None, None
