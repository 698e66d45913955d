"""What a plug-in needs to add a backend: something other than torch's eager modules that runs a cell's model."""

from qbench.protocols.backend import Backend, Build
from qbench.protocols.inputs import Artifact, LoadOptions, Round
from qbench.protocols.jobs import CellSpec, Job
from qbench.protocols.models import LoadedModel, Logits, Memory, Timing
from qbench.protocols.pool import WorkerPool

__all__ = ["Artifact", "Backend", "Build", "CellSpec", "Job", "LoadOptions", "WorkerPool"]  # to make and load a model
__all__ += ["LoadedModel", "Logits", "Memory", "Round", "Timing"]  # to run it
