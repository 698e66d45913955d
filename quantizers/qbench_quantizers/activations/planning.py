"""Says in a plan which weights multiply quantized inputs. It imports no torch."""

from collections.abc import Sequence

from qbench_quantizers.plan import Plan
from qbench_quantizers.roles import ParameterInfo
from qbench_quantizers.scheme import Scheme


def plan_activations(plan: Plan, parameters: Sequence[ParameterInfo], scheme: Scheme) -> Plan:
    return plan
