"""What a plug-in needs to add a measurement, and with it metrics."""

from qbench.protocols.measurement import Measurement
from qbench.stats.spec import MetricSpec

__all__ = ["Measurement", "MetricSpec"]
