"""Loads a cell in this process, whole or split into blocks, and measures it as a worker would."""

from pathlib import Path
from unittest import mock

import torch

from qbench.artifacts.models import ModelRef
from qbench.backends.torch.loading.room import Room
from qbench.backends.torch.models.causal_lm import CausalLM
from qbench.measurements import divergence
from qbench.protocols.inputs import FLOAT, Artifact, CalibrationWindows, LoadOptions, Windows
from qbench.store.cache import Cache
from qbench_quantizers.planning.scheme import parse_scheme

# For a worker to run: no whole model fits, and a block does.
NOTHING_FITS = "from qbench.backends.torch.loading.room import Room\nRoom.fits = lambda *_: False"
ENOUGH = 1 << 40  # as a bound, it keeps a cell from trying whole what is not expected to fit


def sequences(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, 96, (length,), generator=generator).tolist() for length in lengths]


# As in conversations, they differ in length and only some of their positions are scored.
WINDOWS = Windows(sequences(20, 9, 14), "windows", [], "default", 0, masks=[range(2, 19), [4, 5, 7], [0, 1, 9, 10, 12]])
CALIBRATION = CalibrationWindows(sequences(40, 24, 40, seed=1), "calibration", [])


def load(folder, scheme=None, *, split, device="cpu", artifact=None, **model):
    """`model` has fields of the `ModelRef`."""
    folder, scheme = Path(folder), parse_scheme(scheme) if isinstance(scheme, str | dict) else scheme
    ref, cache = ModelRef("tiny", str(folder), folder, **model), Cache(folder.parent / "cache")
    options = LoadOptions(ref, folder, None, device, False, cache, None, fingerprint=str(folder), memory=ENOUGH)
    calibration = CALIBRATION if scheme and scheme.takes_calibration else None
    with mock.patch.object(Room, "fits", split if callable(split) else lambda *_: not split):
        return CausalLM(artifact or Artifact(FLOAT, folder, None, scheme, calibration), options)


def record(baseline, folder):
    """Stores the reference and the head, and returns their paths and the baseline's samples."""
    reference, head = Path(folder, "reference"), Path(folder, "head")
    samples = divergence.record_reference(baseline, WINDOWS, reference, lambda _: None).samples.fidelity
    baseline.record_head(head)
    return reference, head, samples


def fidelity(model, reference, head):
    return divergence.compare_with_reference(model, WINDOWS, reference, head, lambda _: None).samples.fidelity


def weights(model):
    """The size and error of every weight, and all else but the time that quantizing took."""
    return model.weights().weights.model_dump(exclude={"quantize_seconds"})
