"""Runs a suite from Python, as `qbench.run`."""

import os
import warnings
from pathlib import Path

from qbench.execute.engine import Options, Run
from qbench.execute.listener import Listener
from qbench.store.results import Results
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.files import user_path

StrPath = str | os.PathLike[str]


class Warner(Listener):
    """Shows a run's notices as warnings."""

    def notice(self, text: str) -> None:
        warnings.warn(text, stacklevel=2)


def run(
    suite: StrPath,
    *,
    keyword: str = "",
    out: StrPath | None = None,
    data_dir: StrPath | None = None,
    device: str = "auto",
    memory: str | int | None = None,
    cache: bool = True,
    baseline: StrPath | None = None,
    first_baseline: bool = False,
    executor: str = "local",
    trust_remote_code: bool = False,
    show: int | None = None,
    precision: str | None = None,
) -> Results:
    """Runs a suite as `qbench run` does, and writes the same files. A cell or gate that fails does not raise."""
    options = Options(
        keyword=keyword,
        out=_path(out),
        data_dir=_path(data_dir),
        device=str(device),
        memory=memory,
        use_cache=cache,
        baseline=_path(baseline),
        first_baseline=first_baseline,
        executor=executor,
        trust_remote_code=trust_remote_code,
        show=checked_show(show),
        precision=precision,
    )
    try:
        with Run(suite, options, Warner()) as session:
            if not session.selected:
                raise QbenchError(f'keyword "{keyword}" selects none of the cells of {session.suite.path}.')
            return session.execute()
    except QbenchError as error:
        error.args = (
            str(error).replace("--first-baseline", "first_baseline=True").replace("--precision", "precision"),
        )
        raise


def checked_show(show: int | None) -> int | None:
    if show is not None and (type(show) is not int or show < 0):
        raise QbenchError(f"show: {show!r} is no number of examples. Give a whole number, or 0 for none.")
    return show


def _path(given: StrPath | None) -> Path | None:
    return None if given is None else user_path(given)
