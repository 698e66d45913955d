"""A user's samples as a model's inputs, from a .npy file, a .npz file or a folder of images."""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from qbench_quantizers.common.errors import QbenchError, did_you_mean
from qbench_quantizers.common.files import reading
from qbench_quantizers.onnx.running.sessions import Feed
from qbench_quantizers.onnx.running.signature import IMAGE_SIDE, Port

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")

_CROP_SHARE = 0.875

Source = Path | NDArray[Any] | Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Normalization:
    """The mean and deviation of pixels from 0 to 1: one number, or one for each channel."""

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def __post_init__(self) -> None:
        counts = {len(self.mean), len(self.std)}
        if counts - {1, 3} or not np.isfinite(self.mean + self.std).all() or min(self.std) <= 0:
            raise QbenchError("an image's mean and deviation are one number or three, and a deviation is above 0.")


class Pixels:
    """Turns a picture into one sample of a model's input."""

    def __init__(
        self, port: Port, normalization: Normalization, crop: float | None = None, interpolation: str | None = None
    ) -> None:
        self._crop, self._filter = crop or _CROP_SHARE, (interpolation or "bicubic").upper()
        if self._filter not in Image.Resampling.__members__:
            raise QbenchError(f'images cannot be resized by "{interpolation}". Name a `processor`.')
        sizes = [size if isinstance(size, int) else None for size in port.shape or ()]
        if len(sizes) != 4 or not (sizes[1] in (1, 3, None) or sizes[3] in (1, 3)):
            raise QbenchError(f'the input "{port.name}" is {port}, which is no batch of images. Give a .npy file.')
        self._last = sizes[1] not in (1, 3) and sizes[3] in (1, 3)
        channels, height, width = (sizes[3], sizes[1], sizes[2]) if self._last else sizes[1:]
        self._channels, self._size = channels or 3, (width or IMAGE_SIDE, height or IMAGE_SIDE)
        self._normalization = None if port.type == "uint8" else normalization
        self.dtype = np.dtype(np.float32 if self._normalization else np.uint8)
        self.shape = (*self._size[::-1], self._channels) if self._last else (self._channels, *self._size[::-1])

    def __str__(self) -> str:
        cropped = f"cropped to their middle {self._crop:.1%} at {self._size[0]} x {self._size[1]}"
        if self._normalization is None:
            return f"{cropped}, as bytes"
        mean, std = (", ".join(f"{one:.3g}" for one in numbers) for numbers in self._moments())
        return f"{cropped}, and normalized with mean {mean} and deviation {std}"

    def __call__(self, picture: Image.Image) -> NDArray[Any]:
        picture = picture.convert("RGB" if self._channels == 3 else "L")
        (width, height), (across, down) = picture.size, self._size
        scale = self._crop * min(width / across, height / down)
        left, top = (width - scale * across) / 2, (height - scale * down) / 2
        cropped = picture.resize(self._size, Image.Resampling[self._filter], (left, top, width - left, height - top))
        values = np.asarray(cropped).reshape(down, across, self._channels)
        if self._normalization:
            mean, std = self._moments()
            values = (values.astype(np.float32) / 255 - mean) / std
        return values if self._last else values.transpose(2, 0, 1)

    def _moments(self) -> list[NDArray[np.float32]]:
        assert self._normalization
        pair = [np.array(one, np.float32) for one in (self._normalization.mean, self._normalization.std)]
        return pair if self._channels == 3 else [one.mean(keepdims=True) for one in pair]


class Images:
    """A folder of images that slices like an array of samples. Subfolders count, and hidden files do not."""

    def __init__(self, folder: Path, port: Port, normalization: Normalization) -> None:
        self._pixels, self._files = Pixels(port, normalization), picture_files(folder)
        self.shape, self.dtype = (len(self._files), *self._pixels.shape), self._pixels.dtype
        self.description = f"the {len(self._files)} images are {self._pixels}"

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        return np.stack([self._pixels(open_picture(file, str(file))) for file in self._files[rows]])


def picture_files(folder: Path) -> list[Path]:
    found = (file for file in folder.rglob("*") if file.suffix.lower() in SUFFIXES and file.is_file())
    files = sorted(file for file in found if not any(part[0] == "." for part in file.relative_to(folder).parts))
    if not files:
        raise QbenchError(f"{folder}: it holds no images. Their names end in {', '.join(SUFFIXES)}.")
    return files


def open_picture(file: Path | BinaryIO, name: str) -> Image.Image:
    try:
        with Image.open(file) as picture:
            upright = ImageOps.exif_transpose(picture)
            # Converting 16 bits to 8 would clip them.
            return Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8)) if "16" in upright.mode else upright
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise QbenchError(f"{name}: cannot read the image: {error}. Remove it.") from None


@dataclass(frozen=True)
class Feeds:
    """The inputs of successive runs, read when reached. Each holds one sample, or the model's fixed batch."""

    columns: Mapping[Port, Any]  # each has a length and gives slices
    steps: Mapping[Port, int]  # a feed's rows in each column. 0: a row is a whole input
    indices: Sequence[int]  # of the feeds that it gives
    origin: str
    notices: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Feed]:
        for index in self.indices:
            yield {port.name: self._input(port, index) for port in self.columns}

    def _input(self, port: Port, index: int) -> NDArray[Any]:
        column, step = self.columns[port], self.steps[port]
        given = np.asarray(column[index * step : (index + 1) * step] if step else column[index])
        with np.errstate(over="ignore"):
            values = np.array(given, port.dtype, order="C")
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise QbenchError(f'{self.origin}: sample {index} of "{port.name}" holds NaN or Inf. Remove it.')
        if values.dtype.kind in "iub" and not np.array_equal(values, given):
            raise QbenchError(f'{self.origin}: sample {index} of "{port.name}" does not fit {port.type}. Correct it.')
        return values


def read_feeds(source: Source, ports: Sequence[Port], normalization: Normalization) -> Feeds:
    origin = str(source) if isinstance(source, Path) else "the samples"
    try:
        notices: list[str] = []
        data: Any = source
        if isinstance(source, Path) and source.is_dir():
            data = Images(source, _only(ports, "a folder of images"), normalization)
            notices.append(data.description)
        elif isinstance(source, Path):
            data = _load(source)
        columns = _by_port(data, ports)
        steps = {port: _step(port, column) for port, column in columns.items()}
        counts = {port.name: len(column) // (steps[port] or 1) for port, column in columns.items()}
        if len(set(counts.values())) > 1:
            raise QbenchError(f"the arrays hold different numbers of samples: {counts}. Give each the same.")
        if not (count := max(counts.values(), default=0)):
            raise QbenchError("there are too few samples to fill one batch of the model. Give more.")
    except QbenchError as error:
        raise QbenchError(f"{origin}: {str(error).removeprefix(f'{origin}: ')}") from None
    if left := max(len(column) % (steps[port] or 1) for port, column in columns.items()):
        notices.append(f"the last {left} of the samples do not fill the model's batch, and are left out")
    return Feeds(columns, steps, range(count), origin, tuple(notices))


def _load(path: Path) -> Any:
    with reading(path):
        try:
            loaded = np.load(path, mmap_mode="r", allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            with loaded:
                return dict(loaded)
        except (ValueError, EOFError, zipfile.BadZipFile):
            raise QbenchError(
                "this is not a whole .npy or .npz file of numbers. Write one with numpy.save or numpy.savez, or name "
                "a folder of images."
            ) from None


def _only(ports: Sequence[Port], what: str) -> Port:
    if len(ports) != 1:
        names = ", ".join(port.name for port in ports) or "none"
        raise QbenchError(f"{what} feeds one input, and the model's are: {names}. Give a .npz with an array for each.")
    return ports[0]


def _by_port(data: Any, ports: Sequence[Port]) -> dict[Port, Any]:
    if not isinstance(data, Mapping):
        return {_only(ports, "one array"): data if isinstance(data, Images) else np.asanyarray(data)}
    if len(data) == len(ports) == 1:
        return _by_port(next(iter(data.values())), ports)
    if missing := next((port.name for port in ports if port.name not in data), None):
        hint = did_you_mean(missing, data)
        raise QbenchError(f'no array is called "{missing}".{hint} Name one after each of the model\'s inputs.')
    return {port: np.asanyarray(data[port.name]) for port in ports}


def _step(port: Port, column: Any) -> int:
    wanted, shape = port.dtype.kind, tuple(column.shape)
    # Bytes for a float input are most likely pixels that were never normalized.
    allowed = "f" if wanted == "f" else "UO" if wanted == "O" else "iub"
    if column.dtype.kind not in allowed:
        raise QbenchError(
            f'"{port.name}" takes {port}, and the samples are {column.dtype}. Prepare them as the model expects.'
        )
    batch = port.shape[0] if port.shape and isinstance(port.shape[0], int) else 1
    if shape and port.fits((batch, *shape[1:])):
        return batch
    if shape and port.fits(shape[1:]):
        return 0
    raise QbenchError(
        f'"{port.name}" takes {port}, and the samples have the shape {list(shape)}. Put the samples on the first axis.'
    )
