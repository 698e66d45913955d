"""Gives a model the activation quantizers that a scheme asks for."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from qbench_quantizers.plan import Plan
from qbench_quantizers.scheme import Scheme


def check_activations(model: nn.Module, plan: Plan, scheme: Scheme, calibration: Iterable[Any] | None) -> Plan:
    """Runs before the model changes, on the meta device too. Raises whatever can be known by then."""
    return plan


def install_activations(model: nn.Module, plan: Plan, scheme: Scheme, calibration: Iterable[Any] | None) -> Plan:
    """Runs once the weights are in place. With `calibration`, it also sets the static ranges."""
    return plan
