"""A user's samples as a model's inputs, from a .npy file, a .npz file or a folder of images."""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qbench_quantizers.common.errors import QbenchError, did_you_mean
from qbench_quantizers.common.files import reading
from qbench_quantizers.onnx.running.images import Images, Normalization
from qbench_quantizers.onnx.running.sessions import Feed
from qbench_quantizers.onnx.running.signature import Port

Source = Path | NDArray[Any] | Mapping[str, NDArray[Any]]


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
