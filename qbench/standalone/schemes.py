"""The scheme that a command line names."""

import os
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any

from qbench.store.cache import Cache
from qbench.store.results import BASELINE
from qbench.suite.load import Suite, load_suite
from qbench_quantizers.common.errors import QbenchError, at, did_you_mean
from qbench_quantizers.formats import format_names
from qbench_quantizers.planning.scheme import Scheme, is_mix, parse_scheme, scheme_names
from qbench_quantizers.planning.third_party import CHECKPOINT, TORCHAO


def find_scheme(spec: str, trust_remote_code: bool) -> tuple[Scheme | None, Suite | None]:
    """Returns the scheme, which is None for the baseline, and the suite that declares it."""
    if _is_table(spec):
        return parse_scheme(_table(spec)), None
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
    return schemes[name.lower()], loaded


def find_quantizing(spec: str, method: str | None, trust_remote_code: bool) -> tuple[Scheme, Suite | None]:
    """As `find_scheme`, with --method applied. The baseline is refused, and a runtime dropped, since torch packs."""
    name = spec.strip().lower()
    if method is not None and "::" not in spec and not name.endswith(".gguf"):
        # Some names, such as iq2_xs, are a valid scheme only together with the method.
        if _is_table(spec):
            name, keys = "custom", _table(spec)
        elif is_mix(name) or name.partition(":")[0] in format_names():
            keys = {"mix" if is_mix(name) else "weights": name}
        else:
            keys = parse_scheme(spec).to_dict()
        return parse_scheme(keys | {"method": method}, f"{name}+{method.strip().lower()}"), None
    try:
        scheme, suite = find_scheme(spec, trust_remote_code)
    except QbenchError as error:
        remedy = "Pass --method imatrix." if "::" not in spec else None
        table = 'Write the scheme as a table, with method = "imatrix".'
        raise QbenchError(str(error).replace(table, remedy or table)) from None
    if scheme is None:
        raise QbenchError('the baseline is the float model, so nothing in it is quantized. Name a scheme, as "int8".')
    if method is not None:
        with at("--method"):
            scheme = parse_scheme(scheme.to_dict() | {"method": method}, f"{scheme.name}+{method}", scheme.folder)
    return replace(scheme, runtime=None), suite


def _is_table(spec: str) -> bool:
    return spec.strip().startswith("{") and spec.strip().endswith("}")


def _table(spec: str) -> dict[str, Any]:
    try:
        table: dict[str, Any] = tomllib.loads(f"scheme = {spec.strip()}")["scheme"]
    except (tomllib.TOMLDecodeError, RecursionError):
        raise QbenchError(
            f"""{spec[:60]} is not a TOML table. Quote it whole, as in '{{weights="int8", head="int8"}}'."""
        ) from None
    return table
