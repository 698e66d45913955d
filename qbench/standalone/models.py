"""The model and the scheme that a command line names, and the worker that loads the model."""

import os
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qbench.artifacts.gguf_models import gguf_ref
from qbench.artifacts.models import ModelRef, fetcher, model_ref
from qbench.protocols.inputs import DataAccess, LoadOptions
from qbench.store.cache import Cache
from qbench.store.results import BASELINE
from qbench.suite.load import Suite, load_suite
from qbench.suite.workloads import own_form
from qbench.workers import client
from qbench.workers.calls import LazyModule, Worker
from qbench_quantizers.common.errors import QbenchError, at, did_you_mean
from qbench_quantizers.common.files import same_file, user_path
from qbench_quantizers.formats import format_names
from qbench_quantizers.planning.scheme import Scheme, is_mix, parse_scheme, scheme_names
from qbench_quantizers.planning.third_party import CHECKPOINT, TORCHAO

if TYPE_CHECKING:
    from qbench.standalone import worker as in_worker
else:
    in_worker = LazyModule("qbench.standalone.worker")

_DTYPES = ("float32", "bfloat16", "float16")


def find_model(
    name: str,
    suite: Suite | None = None,
    revision: str | None = None,
    dtype: str | None = None,
    *,
    any_workload: bool = False,
    or_gguf: bool = False,
    trust_remote_code: bool = False,
) -> ModelRef:
    """Returns the model, by default with the revision and the dtype under which the suite lists it.

    With `any_workload` it may also be an ONNX file, a function, or a suite's classifier or embedder. With
    `or_gguf` it may be a GGUF file.
    """
    if dtype is not None and dtype.lower() not in _DTYPES:
        raise QbenchError(f'--dtype: "{dtype}" is not one of {", ".join(_DTYPES)}.')
    dtype, listed = dtype and dtype.lower(), [cell.model for cell in suite.cells] if suite else []
    for one in listed if any_workload else ():
        if one.workload and (name in (one.name, one.path) or _is_at(one, name)):
            return replace(one, revision=revision or one.revision, dtype=dtype or one.dtype)
    if same := next((one for one in listed if _is_at(one, name)), None):
        revision, dtype = revision or same.revision, dtype or same.dtype
    if or_gguf and (file := gguf_ref(name, Path.cwd(), revision)):
        return file
    other = own_form(name, Path.cwd(), revision, trust_remote_code) if any_workload else None
    return replace(other or model_ref(name, Path(), revision=revision), dtype=dtype)


def _is_at(model: ModelRef, path: str) -> bool:
    if model.folder is None or model.function:
        return model.path == path
    return bool(same_file(user_path(path), [model.folder / (model.file or "")]))


@contextmanager
def start_worker(model: ModelRef) -> Iterator[Worker]:
    """Yields a worker process, which keeps torch out of this one. Errors inside the block name the model."""
    with client.ForkServer() as server, at(model.path):
        try:
            with server.fork() as worker:
                yield worker
        except client.WorkerDiedError as error:
            raise QbenchError(f"{error}. Nothing was written.") from None
        except client.WorkerError as error:
            error.add_note(error.detail)
            raise


def with_workload(model: ModelRef, worker: Worker, trust_remote_code: bool) -> ModelRef:
    """Gives a checkpoint that has no workload the one that its class suggests."""
    if model.workload or model.file or model.function:
        return model
    folder = fetcher(model, trust_remote_code)(False)
    return replace(model, workload=worker.call(in_worker.guess_workload, folder, trust_remote_code))


def load_options(model: ModelRef, access: DataAccess, trust_remote_code: bool, weights: bool) -> LoadOptions:
    processor = fetcher(model.processor)(False) if model.processor else None
    folder = fetcher(model, trust_remote_code)(weights)
    return LoadOptions(model, folder, processor, "cpu", trust_remote_code, Cache(), access)


def find_scheme(spec: str, trust_remote_code: bool) -> tuple[Scheme | None, Suite | None]:
    """Returns the scheme, which is None for the baseline, and the suite that declares it."""
    if is_inline_table(spec):
        return parse_scheme(inline_table(spec)), None
    suite, _, name = spec.rpartition("::")
    if spec.lower().endswith(".gguf") and not Path(suite).is_file():
        return parse_scheme({"file": spec}), None
    if os.path.isfile(Path(spec, "config.json")) and spec.lower() not in (BASELINE, *scheme_names()):  # noqa: PTH113
        return parse_scheme({CHECKPOINT: spec}, Path(spec).resolve().name), None
    if spec.lower().startswith(f"{TORCHAO}:"):
        return parse_scheme({TORCHAO: spec.partition(":")[2]}, TORCHAO), None
    if not suite:
        return None if name.lower() == BASELINE else parse_scheme(name), None
    loaded = load_suite(suite, Cache(), trust_remote_code=trust_remote_code)
    schemes = {cell.scheme_name.lower(): cell.scheme for cell in loaded.cells}
    if name.lower() not in schemes:
        raise QbenchError(f'{suite}: no scheme "{name}".{did_you_mean(name, schemes)} It has {", ".join(schemes)}.')
    if (scheme := schemes[name.lower()]) and (one := loaded.files.scored.get(scheme.name)) and one.file.repository:
        with one.file.on_disk(Cache()) as shards:
            scheme = replace(scheme, file=str(shards[0]))
    return scheme, loaded


def find_quantizing(spec: str, method: str | None, trust_remote_code: bool) -> tuple[Scheme, Suite | None]:
    """As `find_scheme`, with --method applied. The baseline is refused, and a runtime dropped, since torch packs."""
    name = spec.strip().lower()
    if method is not None and "::" not in spec and not name.endswith(".gguf"):
        # Some names, such as iq2_xs, are a valid scheme only together with the method.
        if is_inline_table(spec):
            name, keys = "custom", inline_table(spec)
        elif is_mix(name) or name.partition(":")[0] in format_names():
            keys = {"mix" if is_mix(name) else "weights": name}
        else:
            keys = parse_scheme(spec).to_dict()
        return parse_scheme(keys | {"method": method}, f"{name}+{method.strip().lower()}"), None
    try:
        scheme, suite = find_scheme(spec, trust_remote_code)
    except QbenchError as error:
        table = 'Write the scheme as a table, with method = "imatrix".'
        raise QbenchError(str(error).replace(table, table if "::" in spec else "Pass --method imatrix.")) from None
    if scheme is None:
        raise QbenchError('the baseline is the float model, so nothing in it is quantized. Name a scheme, as "int8".')
    if method is not None:
        with at("--method"):
            scheme = parse_scheme(scheme.to_dict() | {"method": method}, f"{scheme.name}+{method}", scheme.folder)
    return replace(scheme, runtime=None), suite


def is_inline_table(spec: str) -> bool:
    return spec.strip().startswith("{") and spec.strip().endswith("}")


def inline_table(spec: str) -> dict[str, Any]:
    try:
        table: dict[str, Any] = tomllib.loads(f"scheme = {spec.strip()}")["scheme"]
    except (tomllib.TOMLDecodeError, RecursionError):
        raise QbenchError(
            f"""{spec[:60]} is not a TOML table. Quote it whole, as in '{{weights="int8", head="int8"}}'."""
        ) from None
    return table
