"""What a checkpoint's layout is: which tensors make up a weight, and what it rounds besides its weights."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from qbench_kernels.reference.decode import e8m0_values
from qbench_kernels.reference.tiles import tile_counts
from qbench_quantizers.activations.formats import ActivationFormat
from qbench_quantizers.checkpoint.quantized.matrices import Encoding, Matrix
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.granularity import Tile

AGAIN = "Download or make the checkpoint again."
SERVE = "transformers would not run it as it is meant either. Serve it, and compare the server by its URL."
FP8_DTYPES = ("F8_E4M3", "F8_E5M2")
WIDE_FLOATS = ("F32", "F16", "BF16")
# Exporters have put the static range of a layer's keys or values in each of these places.
CACHE_RANGE = re.compile(r"\.(?:(?P<side>k|v|kv)_|(?P<layer>k|v)_proj\.output_)(?P<kind>scale|zero_point)$")


class UnknownVariantError(QbenchError):
    """A variant of a layout that qbench does not read, and that its own library may run."""


class Header(Protocol):
    """A tensor as its file describes it."""

    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def nbytes(self) -> int: ...


@dataclass(frozen=True)
class Rounding:
    """How a checkpoint rounds one stream of activations."""

    format: ActivationFormat
    scale: str | None = None  # the tensor that holds a static scale
    zero: str | None = None
    bound: float | None = None  # larger magnitudes are clipped first


@dataclass(frozen=True)
class CodedWeight:
    """The tensors that stand for one float tensor: a matrix, or a stack of them."""

    name: str  # that the float tensor would have in the files
    shape: tuple[int, ...]  # [..., out, in]
    encoding: Encoding
    parts: tuple[str, ...]
    matrices: Callable[[], Iterator[Matrix]]
    inputs: Rounding | None = None
    transposed: bool = False  # the float tensor would be stored [..., in, out]


class Layout(ABC):
    """A library's way to store quantized weights. Making one checks the settings, and opens no file."""

    def __init__(
        self, settings: Mapping[str, Any], headers: Mapping[str, Header], read: Callable[[str], Tensor]
    ) -> None:
        self.settings, self.headers, self.read = settings, headers, read
        self.method = str(settings["quant_method"])
        self.notices: dict[str, None] = {}  # from the values that have been read
        self.cache: ActivationFormat | None = None
        self.configure()

    @abstractmethod
    def configure(self) -> None:
        """Reads the settings, and refuses a variant that `weights` would get wrong."""

    @abstractmethod
    def weights(self) -> Iterator[CodedWeight]:
        """Every quantized weight, once the shapes of its tensors are seen to agree."""

    @property
    def has_integers(self) -> bool:
        """Whether any weights are integers, and not small floats."""
        return False

    def float_inputs(self, names: tuple[str, str], module: nn.Module) -> Rounding | None:
        """How a module without codes has its input rounded. `names` are its own in the model and in the files."""
        return None

    def setting(
        self, key: str, allowed: tuple[Any, ...], within: Mapping[str, Any] | None = None, *, final: bool = False
    ) -> Any:
        """A setting, which must be one of `allowed`. The first is its default. `final`: no library runs another."""
        value = (self.settings if within is None else within).get(key)
        value = allowed[0] if value is None else value.lower() if isinstance(value, str) else value
        if not any(value == one and type(value) is type(one) for one in allowed):
            refuse = self.refusal if final else self.unknown
            raise refuse(f"{key} = {value!r:.80}", f"It reads {' or '.join(map(str, allowed))}.")
        return value

    def unknown(self, variant: str, remedy: str = "") -> UnknownVariantError:
        """The error for a variant that is left to its library. `configure` checks those of `refusal` first."""
        return UnknownVariantError(str(self.refusal(variant, remedy)).strip())

    def refusal(self, variant: str, remedy: str = SERVE) -> QbenchError:
        """The error for a variant that is malformed, or that transformers would not run as it is meant."""
        return QbenchError(f"qbench cannot read {self.method} checkpoints with {variant}. {remedy}")

    def need(self, name: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...], axes: int = 0) -> tuple[int, ...]:
        """The shape of a tensor that must be there, in one of `dtypes`, and of one of `shapes` or with `axes`."""
        if name not in self.headers:
            raise QbenchError(f"it lacks {name}, which its quantization_config calls for. {AGAIN}")
        found = self.headers[name]
        if found.dtype not in dtypes:
            raise QbenchError(f"{name} is stored as {found.dtype}, and {self.method} has {dtypes[0]} there. {AGAIN}")
        if (shapes and found.shape not in shapes) or (axes and len(found.shape) != axes) or 0 in found.shape:
            wanted = list(shapes[0]) if shapes else f"{axes} axes"
            raise QbenchError(
                f"{name} has the shape {list(found.shape)}, but its codes and quantization_config call for {wanted}. "
                "Use the config that was saved with these weights."
            )
        return found.shape

    def need_tiles(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...], tile: Tile) -> None:
        """Checks a tensor that has a number for each tile of a weight. It may leave out axes of length 1."""
        counts = (*shape[:-2], *tile_counts((tile.rows, tile.cols), *shape[-2:]))
        found = self.need(name, dtypes)
        if [size for size in found if size != 1] != [size for size in counts if size != 1]:
            self.need(name, dtypes, counts)

    def scales(self, name: str, shape: tuple[int, ...], tile: Tile) -> Tensor:
        """What `need_tiles` checked, as float32 [matrices, bands, groups]. Bytes are exponents."""
        stored = self.read(name)
        values = e8m0_values(stored) if stored.dtype == torch.uint8 else stored.float()
        if not values.isfinite().all():
            raise QbenchError(f"{name} holds NaN or Inf. {AGAIN}")
        return values.reshape(math.prod(shape[:-2]), *tile_counts((tile.rows, tile.cols), *shape[-2:]))

    def present(self, *names: str) -> tuple[str, ...]:
        return tuple(name for name in names if name in self.headers)

    def ending(self, suffix: str) -> list[str]:
        """What comes before `suffix`, in each name that ends with it."""
        return [name.removesuffix(suffix) for name in self.headers if name.endswith(suffix)]
