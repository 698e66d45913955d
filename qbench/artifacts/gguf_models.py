"""A model that is a GGUF file: which file that is, and whether it is precise enough to be a reference."""

from collections import Counter
from pathlib import Path

from qbench.artifacts.models import ModelRef
from qbench.store.results import LLAMA_CPP
from qbench_quantizers.common.errors import QbenchError, did_you_mean
from qbench_quantizers.common.files import user_path
from qbench_quantizers.gguf.container.header import GgufFile, model_stem, open_model
from qbench_quantizers.gguf.container.tensors import PLAIN_TYPES, ggml_name

REFERENCE_TYPES = ("bf16", "f16", "f32", "q8_0")  # in the order in which they are preferred
_WANTED = "BF16, F16, F32 or Q8_0"


def gguf_ref(path: str, base: Path, revision: str | None = None) -> ModelRef | None:
    """The GGUF file that `path` names. None if it names something else."""
    place = base / user_path(path)
    if place.suffix.lower() != ".gguf" or place.is_dir():
        return None
    if revision is not None:
        raise QbenchError(f'"{path}" is not on a hub, so it has no revision. Remove `revision`.')
    if not place.is_file():
        hint = did_you_mean(place.name, [found.name for found in place.parent.glob("*.gguf")])
        raise QbenchError(f'no such file: "{path}" (looked in {base}).{hint}')
    reference_type(open_model(place, any_type=True))
    return ModelRef(model_stem(place.name), path, place.parent, file=place.name, backend=LLAMA_CPP, origin=base)


def reference_type(file: GgufFile) -> str:
    """The type of the file's weights, which is Q8_0 if any is. A file with any coarser type is refused."""
    weights: Counter[str] = Counter()
    for tensor in file.tensors.values():
        weights[tensor.type] += tensor.numel
    if coarse := [ggml_name(type) for type, _ in weights.most_common() if type not in (*REFERENCE_TYPES, *PLAIN_TYPES)]:
        raise QbenchError(
            f"{file.path.name} holds {', '.join(coarse)} weights, so it cannot be the reference: its own error would "
            f"be in every figure. Name the model's {_WANTED} file, or its checkpoint."
        )
    if not (found := [type for type in REFERENCE_TYPES if weights[type]]):
        raise QbenchError(f"{file.path.name} holds no weights. Name a model's {_WANTED} file.")
    return "q8_0" if weights["q8_0"] else max(found, key=weights.__getitem__)
