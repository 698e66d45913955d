"""Ships a model from Python, as `qbench.ship`."""

import re

from qbench.comparison.api import optional_text, text_argument
from qbench.execute.api import StrPath, Warner
from qbench.execute.engine import Options
from qbench.shipping.order import make_order
from qbench.shipping.run import run_order
from qbench.shipping.shipment import Shipment
from qbench_quantizers.common.errors import QbenchError, described
from qbench_quantizers.common.files import user_path

_FLAG = re.compile(
    r"(?<![\w-])--?(size|bits|max-kl|to|data|time|memory|held-out|method|tokens|held-out-tokens|context|workload|out|o"
    r"|partial|overwrite|data-dir)(?![\w-])"
)
_ARGUMENTS = {"o": "out", "overwrite": "overwrite=True", "partial": "partial=True"}


def ship(
    model: StrPath,
    out: StrPath,
    *,
    size: str | int | None = None,
    bits: float | None = None,
    max_kl: float | None = None,
    to: str | None = None,
    data: StrPath | None = None,
    time: str | float | None = None,
    memory: str | int | None = None,
    held_out: StrPath | None = None,
    method: str | None = None,
    tokens: int | None = None,
    held_out_tokens: int | None = None,
    context: int | None = None,
    workload: str | None = None,
    partial: bool = False,
    overwrite: bool = False,
    revision: str | None = None,
    data_dir: StrPath | None = None,
    device: str = "auto",
    cache: bool = True,
    trust_remote_code: bool = False,
) -> Shipment:
    """Writes the best standard file for a budget as `qbench ship` does, with the same files beside it.

    A number counts bytes in `size` and `memory`, and seconds in `time`.
    """
    for name, number in (("bits", bits), ("max_kl", max_kl)):
        if number is not None and (isinstance(number, bool) or not isinstance(number, int | float)):
            raise QbenchError(f"{name}: expected a number, not {described(number)}.")
    options = Options(
        data_dir=None if data_dir is None else user_path(data_dir),
        device=str(device),
        memory=memory,
        use_cache=cache,
        trust_remote_code=trust_remote_code,
    )
    named = {"data": data, "held_out": held_out, "workload": workload, "method": method}
    data, held_out, workload, method = (optional_text(given, name) for name, given in named.items())
    listener = Warner()
    try:
        order = make_order(
            text_argument(model, "model"),
            optional_text(revision, "revision"),
            (bits, None if size is None else str(size), max_kl),
            (out, optional_text(to, "to"), bool(overwrite), bool(partial)),
            *(options, time, data, held_out, workload, method, tokens, held_out_tokens, context),
        )
        shipment = run_order(order, listener)
    except QbenchError as error:
        error.args = (_FLAG.sub(lambda flag: _ARGUMENTS.get(flag[1], flag[1].replace("-", "_")), str(error)),)
        raise
    for notice in shipment.notices:
        listener.notice(notice)
    return shipment
