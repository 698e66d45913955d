"""Divides calibration samples, so that a quantized model can be compared on some that it has not seen."""

import hashlib
from dataclasses import replace

from qbench_quantizers.onnx.running.feeds import Feeds

_ONE_IN, _MOST = 4, 16


def hold_out(feeds: Feeds) -> tuple[Feeds, Feeds] | None:
    """The feeds that calibrate, and evenly spread others with no copy among those. None if none would calibrate."""
    digests = [hashlib.sha256(b"".join(values.tobytes() for values in feed.values())).digest() for feed in feeds]
    count = min(-(-len(feeds) // _ONE_IN), _MOST)
    held = [(2 * number + 1) * len(feeds) // (2 * count) for number in range(count)]
    scored = {digests[index] for index in held}
    kept = [index for index, digest in enumerate(digests) if digest not in scored]
    if not kept:
        return None
    return replace(feeds, indices=kept), replace(feeds, indices=held, origin="held-out calibration data")
