"""Runs a comparison from Python, as `qbench.compare`."""

import os
import re
from collections.abc import Iterable

from qbench.comparison.suite import DEFAULT_OUT, Comparison, naming_flags, write_suite
from qbench.execute.api import StrPath, Warner, checked_show
from qbench.execute.engine import Options, Run
from qbench.store.results import Results
from qbench_quantizers.common.errors import QbenchError, described
from qbench_quantizers.common.files import user_path

_FLAG = re.compile(
    r"--(data|tokens|context|precision|tasks|runtime|kv-cache|max-size|drop-downloads|served-model|api-key-env|memory"
    r"|out|data-dir)(?![\w-])"
)


def compare(
    reference: StrPath,
    *candidates: StrPath | Iterable[StrPath],
    data: StrPath | None = None,
    tokens: int | None = None,
    context: int | None = None,
    precision: str | None = None,
    tasks: str | Iterable[str] = (),
    speed: bool = False,
    runtime: str | None = None,
    kv_cache: str | None = None,
    max_size: str | int | None = None,
    drop_downloads: bool = False,
    served_model: str | None = None,
    api_key_env: str | None = None,
    show: int | None = None,
    memory: str | int | None = None,
    out: StrPath | None = None,
    revision: str | None = None,
    data_dir: StrPath | None = None,
    device: str = "auto",
    cache: bool = True,
    trust_remote_code: bool = False,
) -> Results:
    """Ranks the candidates as `qbench compare` does, and writes the same files. One that fails does not raise.

    Candidates may be given one by one, or in a list.
    """
    asked = Comparison(
        text_argument(reference, "reference"),
        [text_argument(one, "candidates") for given in candidates for one in _each(given)],
        revision=optional_text(revision, "revision"),
        data=optional_text(data, "data"),
        tokens=tokens,
        context=context,
        precision=precision,
        tasks=[text_argument(one, "tasks") for one in _each(tasks or ())],
        speed=bool(speed),
        runtime=optional_text(runtime, "runtime"),
        kv_cache=optional_text(kv_cache, "kv_cache"),
        max_size=max_size,
        drop_downloads=bool(drop_downloads),
        served_model=served_model,
        api_key_env=api_key_env,
    )
    options = Options(
        out=DEFAULT_OUT if out is None else user_path(out),
        data_dir=None if data_dir is None else user_path(data_dir),
        device=str(device),
        memory=memory,
        use_cache=cache,
        trust_remote_code=trust_remote_code,
        show=checked_show(show),
    )
    try:
        with naming_flags(options.out):
            suite = write_suite(asked, options, Warner())
            assert suite is not None
            with Run(suite, options, Warner()) as run:
                return run.execute()
    except QbenchError as error:
        error.args = (_FLAG.sub(lambda flag: flag[1].replace("-", "_"), str(error)),)
        raise


def _each(given: object) -> Iterable[object]:
    return given if isinstance(given, Iterable) and not isinstance(given, str | bytes | dict) else [given]


def text_argument(given: object, argument: str) -> str:
    """A `Path` gets its "./" back, so that a folder is never taken for the scheme of that name."""
    if isinstance(given, os.PathLike):
        return os.path.join(os.curdir, user_path(given))  # noqa: PTH118 - a Path would drop it again
    if not isinstance(given, str):
        raise QbenchError(f"{argument}: expected text or a path, not {described(given)}.")
    return given


def optional_text(given: object, argument: str) -> str | None:
    return None if given is None else text_argument(given, argument)
