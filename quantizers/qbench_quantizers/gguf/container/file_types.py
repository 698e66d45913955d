"""The types that llama-quantize's command line names, and their numbers in general.file_type."""

from collections import Counter
from collections.abc import Iterable

from qbench_quantizers.common.errors import QbenchError, did_you_mean
from qbench_quantizers.formats.registry import BUILT_IN
from qbench_quantizers.gguf.container.tensors import TENSOR_TYPES, TensorInfo, ggml_name
from qbench_quantizers.planning.mixes import F32, MIXES

COPY = "copy"
QUANTIZATION_VERSION = 2

# An alias comes before its mix, because llama-quantize names its output after the first that has the number given.
FILE_TYPES = {
    **{"f32": 0, "f16": 1, "bf16": 32, "q4_0": 2, "q4_1": 3, "q5_0": 8, "q5_1": 9, "q8_0": 7},
    **{"q2_k": 10, "q2_k_s": 21, "q3_k": 12, "q3_k_s": 11, "q3_k_m": 12, "q3_k_l": 13},
    **{"q4_k": 15, "q4_k_s": 14, "q4_k_m": 15, "q5_k": 17, "q5_k_s": 16, "q5_k_m": 17, "q6_k": 18},
    **{"iq2_xxs": 19, "iq2_xs": 20, "iq2_s": 28, "iq2_m": 29, "iq3_xxs": 23, "iq3_xs": 22, "iq3_s": 26, "iq3_m": 27},
    **{"iq4_nl": 25, "iq4_xs": 30, "tq1_0": 36, "tq2_0": 37, "mxfp4_moe": 38},
    **{"iq1_s": 24, "iq1_m": 31, "q1_0": 40, "q2_0": 41},
}
# For a file that is mostly one of the types that llama-quantize has no mix for.
MOSTLY = {"ggml_nvfp4": 39, "f8_e4m3": 42}
_GUESSED = 1024  # llama.cpp's flag for a file type that the file did not state


def find_file_type(text: str) -> str | None:
    """The lower-case name for one of llama-quantize's names or numbers."""
    name = text.strip().lower()
    if name == COPY or name in FILE_TYPES:
        return name
    digits = name and (name.lstrip("0") or "0")
    return next((known for known, number in FILE_TYPES.items() if str(number) == digits), None)


def parse_file_type(text: str) -> str:
    if (name := find_file_type(text)) is None:
        raise _refusal(text, None, [known.upper() for known in (*FILE_TYPES, COPY)])
    return name


def is_supported(type: str) -> bool:
    """Whether tensors can be converted to and from this type. Any type can be copied."""
    return type == F32 or type in BUILT_IN


def parse_tensor_type(text: str) -> str:
    """Our name for one of GGML's tensor types."""
    types = {ggml_name(type): type for type in TENSOR_TYPES}
    supported = [name for name, type in types.items() if is_supported(type)]
    name = text.strip().upper()
    if name in supported:
        return types[name]
    if name not in types and (mix := MIXES.get(name.lower())):
        raise QbenchError(f'"{text}" is a mix, not a tensor\'s type. Write {ggml_name(mix.stacked or mix.base)}.')
    raise _refusal(text, name if name in types else None, supported)


def _refusal(text: str, known: str | None, supported: list[str]) -> QbenchError:
    if known:
        return QbenchError(f"the type {known} is not supported. Use one of: {', '.join(supported)}.")
    return QbenchError(f'unknown type "{text}".{did_you_mean(text, supported)} The types are: {", ".join(supported)}.')


def guess_file_type(tensors: Iterable[TensorInfo]) -> int:
    """Return the type that COPY writes if a file states none: that of most tensors, and in a tie the first to lead."""
    counts: Counter[str] = Counter()
    leader = F32
    for tensor in tensors:
        counts[tensor.type] += 1
        if counts[tensor.type] > counts[leader]:
            leader = tensor.type
    return _GUESSED | (FILE_TYPES | MOSTLY).get(leader, 0)
