"""Turns a torch model into a float ONNX graph whose initializers keep the parameters' names."""

import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from qbench.backends.torch.loading.modules import WorkloadModule
from qbench.system.errors import ran_out
from qbench.workloads import Feed
from qbench_quantizers.common.errors import QbenchError, first_line
from qbench_quantizers.onnx.graph.files import Model, read_model
from qbench_quantizers.onnx.graph.rewriting import fold_transposes, normalize, rename
from qbench_quantizers.onnx.running.sessions import RuntimeRefusal, Session

_OPSET = 17
_MOST_ERROR = 1e-3
_REMEDY = "Export it yourself, and name the .onnx file"


class _Wrapper(torch.nn.Module):
    def __init__(self, model: WorkloadModule, module: torch.nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.inner, self._call, self._names = module, model.call, names

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self._call(dict(zip(self._names, inputs, strict=True)), self.inner)


@contextmanager
def traced(model: WorkloadModule, module: torch.nn.Module, feeds: Sequence[Feed]) -> Iterator[Model]:
    """The graph of `module`, which stands in for the model's own. It is traced on one feed, and checked on all.

    A trace takes every branch and size that Python decided as fixed, so the feeds should differ in shape and padding.
    """
    if model.dtype != torch.float32:
        raise QbenchError("ONNX Runtime's CPU kernels work in float32. Remove `dtype`.")
    examples = [model.tensors(feed) for feed in feeds]
    names = [name or "input" for name in examples[0]]
    wrapper = _Wrapper(model, module, list(examples[0])).eval()
    with torch.no_grad():
        expected = [[one.numpy() for one in wrapper(*example.values())] for example in examples]
    axes: dict[str, Any] = {
        name: {0: "batch", 1: "tokens"} if one.ndim == 2 and not one.is_floating_point() else {0: "batch"}
        for name, one in zip(names, examples[0].values(), strict=True)
    }
    for output, values in zip(model.outputs, expected[0], strict=True):
        axes[output] = axes[names[0]] if values.ndim == 3 else {0: "batch"}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "float.onnx")
        options: dict[str, Any] = {"input_names": names, "output_names": model.outputs, "dynamic_axes": axes}
        options["opset_version"] = _OPSET
        try:
            with warnings.catch_warnings(action="ignore"), torch.no_grad():
                # Folding would rename the weights. torch.export's path takes many times as long.
                inputs = tuple(examples[0].values())
                torch.onnx.export(wrapper, inputs, str(path), dynamo=False, do_constant_folding=False, **options)
        except Exception as error:  # the model's own code runs
            if ran_out(error):
                raise
            raise QbenchError(f"torch cannot export it to ONNX: {first_line(error)}. {_REMEDY}.") from None
        _check(path, [dict(zip(names, example.values(), strict=True)) for example in examples], expected)
        graph = read_model(path)
        normalize(graph.proto)
        rename(graph, {one.name: one.name.removeprefix("inner.") for one in graph.proto.graph.initializer})
        fold_transposes(graph)
        yield graph


def _check(path: Path, feeds: list[dict[str, torch.Tensor]], expected: list[Any]) -> None:
    try:
        session = Session(path, threads=torch.get_num_threads())
        for feed, results in zip(feeds, expected, strict=True):
            outputs = session.run({name: feed[name].numpy() for name in session.inputs}).values()
            for found, wanted in zip(outputs, results, strict=True):
                most = _MOST_ERROR * np.linalg.norm(wanted)
                if found.shape != wanted.shape or not np.linalg.norm(found - wanted) <= most:
                    raise QbenchError(f"its ONNX export computes something else than it does in torch. {_REMEDY}.")
    except RuntimeRefusal as error:
        raise QbenchError(f"its ONNX export does not run: {error}. {_REMEDY}.") from None
