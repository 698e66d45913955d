"""Which quantization should I ship, and did today's change make it worse?

The names in `__all__` are the public surface. They load on first use, so importing this package costs nothing.

PYTEST_DONT_REWRITE: the package holds no tests, and may be imported before pytest starts.
"""

import importlib
from typing import TYPE_CHECKING, Any

from qbench._version import __version__ as __version__

if TYPE_CHECKING:
    from qbench._api import load as load
    from qbench._api import quantize as quantize
    from qbench.comparison.api import compare as compare
    from qbench.execute.api import run as run
    from qbench.shipping.api import ship as ship
    from qbench_kernels.errors import QbenchError as QbenchError
    from qbench_quantizers.activations.attaching import attach as attach
    from qbench_quantizers.activations.attaching import disable_quantization as disable_quantization
    from qbench_quantizers.activations.estimating import estimate_ranges as estimate_ranges
    from qbench_quantizers.activations.quantizer import strict as strict
    from qbench_quantizers.activations.selection import find as find
    from qbench_quantizers.layers.user_kernels import register_kernel as register_kernel
    from qbench_quantizers.packed import encode as encode
    from qbench_quantizers.packed import linear as linear
    from qbench_quantizers.save import save as save
    from qbench_quantizers.simulation import simulate as simulate
    from qbench_quantizers.training import freeze as freeze

_HOMES = {
    "QbenchError": "qbench_kernels.errors",
    "attach": "qbench_quantizers.activations.attaching",
    "compare": "qbench.comparison.api",
    "disable_quantization": "qbench_quantizers.activations.attaching",
    "encode": "qbench_quantizers.packed",
    "estimate_ranges": "qbench_quantizers.activations.estimating",
    "find": "qbench_quantizers.activations.selection",
    "freeze": "qbench_quantizers.training",
    "linear": "qbench_quantizers.packed",
    "load": "qbench._api",
    "quantize": "qbench._api",
    "register_kernel": "qbench_quantizers.layers.user_kernels",
    "run": "qbench.execute.api",
    "save": "qbench_quantizers.save",
    "ship": "qbench.shipping.api",
    "simulate": "qbench_quantizers.simulation",
    "strict": "qbench_quantizers.activations.quantizer",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "onnx":
        return importlib.import_module("qbench.onnx")
    if name not in _HOMES:
        raise AttributeError(f"module 'qbench' has no attribute {name!r}")
    globals()[name] = found = getattr(importlib.import_module(_HOMES[name]), name)
    return found


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
