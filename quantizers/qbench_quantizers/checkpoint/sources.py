"""Finds the checkpoint that a model was loaded from, at the revision that it was loaded at."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from qbench_quantizers.checkpoint.files import CONFIG, GENERATION_CONFIG, is_hub_id, read_table, weight_files
from qbench_quantizers.checkpoint.tensors import read_header
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.compat.model_building import loaded_commit

_NOTED, _TENSORS = "_qbench_sources", "_qbench_source_tensors"
_MAPS = Path("/proc/self/maps")
_COMPARED_TENSORS = 16


def note_sources(model: Any) -> None:
    """Record the model's checkpoint on it. Call it before packing: the float weights tell revisions apart."""
    if name := _name_of(model):
        vars(model)[_NOTED] = name, (folders := source_folders(model))
        with suppress(QbenchError):
            files = [file for folder in folders[:1] for file in weight_files(folder) if file.suffix == ".safetensors"]
            vars(model).setdefault(_TENSORS, tuple(key for file in files for key in read_header(file)))


def noted_tensors(model: Any) -> tuple[str, ...]:
    """Return the names of the checkpoint's tensors as `note_sources` saw them. It may have been removed since."""
    return tuple(vars(model).get(_TENSORS, ()))


def source_folders(model: Any) -> tuple[Path, ...]:
    """Return the model's folder, or its snapshots in the hub's cache: several if revisions share its weights."""
    name = _name_of(model)
    noted_name, noted = vars(model).get(_NOTED, ("", ()))
    if name == noted_name and noted and all(folder.is_dir() for folder in noted):
        found = list(noted)
    elif name and Path(name).is_dir():
        found = [Path(name).absolute()]
    else:
        found = _snapshots(model, name) if name and is_hub_id(name) else []
    return tuple(_narrowed(found, lambda folder: folder.name == loaded_commit(model.config)))


def _name_of(model: Any) -> str:
    return str(getattr(getattr(model, "config", None), "name_or_path", None) or "")


def _snapshots(model: Any, repository: str) -> list[Path]:
    """Return the cached snapshots that match the model. transformers no longer records which commit it loaded."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    home, mapped = repo_folder_name(repo_id=repository, repo_type="model"), _mapped_files(model)
    # A mapped file also shows a `cache_dir` of the user's own.
    roots = [one for file in mapped for one in file.parents if one.name == home]
    root = roots[0] if roots else Path(constants.HF_HUB_CACHE, home)
    found = sorted(config.parent for config in root.glob(f"snapshots/*/{CONFIG}"))
    if commit := [one for one in found if one.name == loaded_commit(model.config)]:
        return commit
    found = _narrowed(found, lambda folder: bool(weight_files(folder)))
    found = _narrowed(found, lambda folder: any(file.resolve() in mapped for file in weight_files(folder)))
    found = _narrowed(found, lambda folder: _has_values(model, folder))
    return _narrowed(found, lambda folder: _has_stop_tokens(model, folder))


def _narrowed(folders: list[Path], fits: Callable[[Path], bool]) -> list[Path]:
    """Return the folders that fit, or all of them if none does: the model may have changed since it was loaded."""

    def passes(folder: Path) -> bool:
        with suppress(QbenchError, SafetensorError):  # a damaged revision is not the one that was loaded
            return fits(folder)
        return False

    return folders if len(folders) < 2 else list(filter(passes, folders)) or folders


def _mapped_files(model: Any) -> set[Path]:
    """Return the files that the model's weights are mapped from. transformers maps those it need not cast or move."""
    places = [one.data_ptr() for one in model.parameters() if type(one) is torch.nn.Parameter and one.is_cpu]
    found = set()
    for line in _MAPS.read_text(errors="surrogateescape").splitlines() if _MAPS.exists() else ():
        span, *_, path = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in span.split("-"))
        if "models--" in path and any(start <= place < end for place in places):
            found.add(Path(path))
    return found


def _has_values(model: Any, folder: Path) -> bool:
    """Compares the first rows of some tensors that the model and the checkpoint name alike."""
    ours = {name: one for name, one in model.named_parameters() if one.ndim and not one.is_meta}
    for path in (one for one in weight_files(folder) if one.suffix == ".safetensors"):
        with safe_open(path, "pt") as file:
            names = sorted(ours.keys() & file.keys())
            for name in names[:: len(names) // _COMPARED_TENSORS + 1]:
                rows = ours[name].detach()[:8].cpu()
                if not torch.equal(file.get_slice(name)[:8].to(rows.dtype), rows):
                    return False
    return True


def _has_stop_tokens(model: Any, folder: Path) -> bool:
    path = folder / GENERATION_CONFIG
    ours = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    return bool(read_table(path if path.is_file() else folder / CONFIG).get("eos_token_id") == ours)
