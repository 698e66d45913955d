"""A folder of pictures, prepared as ImageNet classifiers expect."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.onnx.running.signature import IMAGE_SIDE, Port

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")

_CROP_SHARE = 0.875


@dataclass(frozen=True)
class Normalization:
    """The mean and deviation of pixels from 0 to 1: one number, or one for each channel."""

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def __post_init__(self) -> None:
        if (
            {len(self.mean), len(self.std)} - {1, 3}
            or not np.isfinite(self.mean + self.std).all()
            or min(self.std) <= 0
        ):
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
