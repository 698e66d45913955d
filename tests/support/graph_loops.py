"""How tests record a decode step: in a CUDA graph, or else as plain calls."""

from qbench.backends.torch.decode import capture


def plainly(step, _):
    step()
    return step


def record(step, device):
    return capture.record(step, device) if device.type == "cuda" else plainly(step, device)
