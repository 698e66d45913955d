"""Which files of a checkpoint hold its weights, and why one cannot be read. It imports no torch."""

import json
import pickle
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from qbench_quantizers.common.errors import QbenchError, first_line
from qbench_quantizers.common.files import LFS_POINTER, starts_with

CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG = "config.json", "generation_config.json", "adapter_config.json"
# Each in the order of preference of the library that reads it.
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_AGAIN = "Download or save the checkpoint again."


def check_fetched(path: Path) -> None:
    """Refuses the pointer that `git clone` leaves in place of a large file."""
    if starts_with(path, LFS_POINTER):
        raise QbenchError(f"{path.name} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names the file and the cause of any failure to read it."""
    try:
        check_fetched(path)
        yield
    except (QbenchError, MemoryError):
        raise
    except pickle.UnpicklingError:  # torch's own message advises running it
        raise QbenchError(
            f"{path.name} cannot be read: it is damaged, or holds more than tensors and could run code. "
            "Save the weights as safetensors."
        ) from None
    except Exception as error:  # json, safetensors, pickle and transformers each have their own
        cause = isinstance(error, OSError) and error.strerror
        raise QbenchError(f"{path.name} cannot be read: {cause or first_line(error)[:200]}. {_AGAIN}") from None


def read_table(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file."""
    with reading(path):
        if not isinstance(table := json.loads(path.read_bytes()), dict):
            raise ValueError("it holds no JSON object")
        return table


def quantization_config(folder: Path) -> dict[str, Any] | None:
    """Return how a checkpoint was quantized, from wherever transformers would look. None if it does not say."""
    config = read_table(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    parts = (part.get("quantization_config") for part in (config, config.get("text_config")) if isinstance(part, dict))
    return next((part for part in parts if part and isinstance(part, dict)), None)


def weight_names(folder: Path, to_come: Collection[str] = ()) -> list[str]:
    """The file that transformers opens for the weights, then the shards that it lists if it is an index.

    `to_come` are files that can still be downloaded into the folder.
    """
    named = read_table(folder / CONFIG).get("transformers_weights") if (folder / CONFIG).is_file() else None
    first = named or next((name for name in WEIGHTS if name in to_come or (folder / name).is_file()), None)
    if first is None or not (first.endswith(".json") and (folder / first).is_file()):
        return [first] if first else []
    index = read_table(folder / first).get("weight_map")
    if not (isinstance(index, dict) and index and all(isinstance(shard, str) for shard in index.values())):
        raise QbenchError(f"{first} has no weight_map that names the shards. {_AGAIN}")
    return [first, *sorted(set(index.values()))]


def weight_files(folder: Path) -> list[Path]:
    """The files that hold the weights. All of them must be there."""
    if not (names := weight_names(folder)):
        others = sorted(path.name for path in folder.glob("*.safetensors"))
        remedy = f"transformers does not read {others[0]} without an index that lists it. " if others else ""
        raise QbenchError(f"it has no weights: there is no {WEIGHTS[0]}. {remedy}{_AGAIN}")
    if missing := next((name for name in names if not (folder / name).is_file()), None):
        raise QbenchError(f"{missing} is missing, and {CONFIG if missing == names[0] else names[0]} names it. {_AGAIN}")
    return [folder / name for name in names if not name.endswith(".json")]


def has_adapter(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS))


def adapter_weights(folder: Path) -> Path:
    if (path := next((folder / name for name in ADAPTER_WEIGHTS if (folder / name).is_file()), None)) is None:
        raise QbenchError(f"it holds {ADAPTER_CONFIG}, and no {ADAPTER_WEIGHTS[0]}. Save the adapter again.")
    return path


def is_hub_id(text: str) -> bool:
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(text)
    except HFValidationError:
        return False
    return True
