"""Methods: how a format's codes are chosen, once a model's inputs have been seen."""

from qbench_quantizers.methods.base import Calibrated, Method
from qbench_quantizers.methods.imatrix import calibrate_importance
from qbench_quantizers.scheme import IMATRIX

__all__ = ["METHODS", "Calibrated", "Method"]

METHODS: dict[str, Method] = {IMATRIX: calibrate_importance}
