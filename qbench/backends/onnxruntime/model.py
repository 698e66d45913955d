"""An ONNX file that ONNX Runtime has loaded, and the checks that come before it."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from qbench.backends.onnxruntime.files import describe_file, fixed_batch, for_ports, plan_in_torch, weigh_original
from qbench.backends.torch.preflight import WorkloadInspector
from qbench.protocols.inputs import LoadOptions
from qbench.store.measurement_result import MeasurementResult
from qbench.store.results import ONNX_RUNTIME
from qbench.workloads import Feed
from qbench.workloads.built_in import Embeddings
from qbench.workloads.items.classes import Classes
from qbench.workloads.items.model import SinglePassModel
from qbench.workloads.items.processors import ModelProcessor
from qbench.workloads.items.sentence_modules import SENTENCE_EMBEDDING, read_modules
from qbench.workloads.registry import get_workload
from qbench_kernels.errors import QbenchError
from qbench_quantizers.onnx.graph.files import read_model
from qbench_quantizers.onnx.quantizing import packing
from qbench_quantizers.onnx.running.sessions import RuntimeRefusal, Session
from qbench_quantizers.onnx.running.signature import port
from qbench_quantizers.plan import Plan
from qbench_quantizers.planning.scheme import Scheme


class OnnxModel(SinglePassModel):
    """A session of ONNX Runtime. `file` is the user's own model, or one that qbench made from it."""

    loop = ONNX_RUNTIME

    def __init__(self, file: Path, options: LoadOptions) -> None:
        super().__init__(options)
        self._file, workload = file, self.workload
        self._ports, processor, classes = describe_file(options, workload, file)
        self.describe(processor, classes)
        try:
            self._session = Session(file, threads=options.threads)
        except RuntimeRefusal as error:
            raise QbenchError(f"ONNX Runtime cannot load it: {error}.") from None
        wanted = [workload.output, self._session.outputs[0]]
        # qbench's own export has pooled as the workload says. Another file's pooling gives way to one that is named.
        if isinstance(workload, Embeddings) and not (options.ref.file and workload.pooling):
            wanted.insert(0, SENTENCE_EMBEDDING)
        self._output = next(name for name in wanted if name in self._session.outputs)
        is_pooled = self._output == SENTENCE_EMBEDDING
        self._modules = None if is_pooled else read_modules(options, processor.prompt_tokens)
        self.fixed_batch = fixed_batch(self._ports)

    def forward(self, feed: Feed) -> NDArray[np.float32]:
        try:
            outputs = self._session.run(for_ports(feed, self._ports), [self._output])
        except RuntimeRefusal as error:
            raise QbenchError(f"ONNX Runtime cannot run it: {error}.") from None
        found = np.asarray(outputs[self._output], np.float32)
        if self._modules is None or found.ndim != 3:
            return found
        mask = torch.tensor(feed["attention_mask"]) if "attention_mask" in feed else None
        return np.asarray(self._modules(torch.from_numpy(found), mask))

    def weights(self) -> MeasurementResult:
        return weigh_original(self._file)


class OnnxInspector(WorkloadInspector):
    """Reads the graph of a model that is an ONNX file. A torch model is checked for what its export must hold."""

    def plan(self, scheme: Scheme | None) -> Plan:
        if self.options.ref.file is not None:
            return packing.plan_model(read_model(self.options.file), scheme)
        return plan_in_torch(self.skeleton(), scheme) if scheme and not scheme.file else super().plan(None)

    def processor_and_classes(self) -> tuple[ModelProcessor, Classes]:
        return describe_file(self.options, get_workload(str(self.options.ref.workload)), self.options.file)[1:]

    def class_count(self, feed: Feed) -> int | None:
        outputs = read_model(self.options.file).proto.graph.output
        shape = port(next((one for one in outputs if one.name == "logits"), outputs[0])).shape or ()
        return shape[1] if len(shape) == 2 and isinstance(shape[1], int) else None
