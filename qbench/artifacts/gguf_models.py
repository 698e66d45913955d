"""A model that is a GGUF file: which file that is, and whether it is precise enough to be a reference."""

import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from qbench.artifacts.gguf_listing import ListedFile, has_wildcard, list_gguf, split_repository
from qbench.artifacts.model_files import has_checkpoint, listing
from qbench.artifacts.models import ModelRef
from qbench.data.hub import Hub
from qbench.store.cache import Cache
from qbench.store.results import LLAMA_CPP
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.common.files import user_path
from qbench_quantizers.gguf.container.header import GgufFile, open_model
from qbench_quantizers.gguf.container.tensors import PLAIN_TYPES, ggml_name

REFERENCE_BITS = {"bf16": 16, "f16": 16, "f32": 32, "q8_0": 8.5}  # in the order in which they are preferred
_WANTED = "BF16, F16, F32 or Q8_0"
_TYPE_IN_A_NAME = re.compile(r"(?<![a-z0-9])(q8_0|[it]?q[1-8]_\w+|[mn][xv]fp4|bf16|fp?16|fp?32|fp?8)(?![a-z0-9])")


def gguf_ref(path: str, base: Path, revision: str | None = None, *, ask_hub: bool = False) -> ModelRef | None:
    """The GGUF file that `path` names, or the best reference in its folder, glob or repository.

    None for a checkpoint, and for whatever else holds no GGUF file. The hub is asked about a plain "org/repo" only
    with `ask_hub`, or if the name has "GGUF" in it.
    """
    place, on_the_hub = base / user_path(path), split_repository(path, base)
    is_named = path.lower().endswith(".gguf") or (
        ":" in path if on_the_hub else has_wildcard(path) and not place.exists()
    )
    if place.is_dir():
        is_named = False
        if has_checkpoint(listing(place)):
            return None
    elif not (is_named or (on_the_hub and (ask_hub or "gguf" in path.lower()))):
        return None
    try:
        files = list_gguf(path, base, Cache(), Hub(), revision)
    except QbenchError:
        if is_named:
            raise
        return None  # a checkpoint of that name may have been downloaded earlier
    repository = files[0].repository if files else None
    if not is_named and (not files or (repository and has_checkpoint(repository.files))):
        return None
    if revision is not None and not on_the_hub:
        raise QbenchError(f'"{path}" is not on a hub, so it has no revision. Remove `revision`.')
    chosen = _best_reference(path, files)
    if isinstance(chosen.home, Path):
        first = chosen.home / chosen.shards[0]
        reference_type(open_model(first, any_type=True))
        return ModelRef(chosen.stem, path, first.parent, file=first.name, backend=LLAMA_CPP, origin=base)
    return ModelRef(chosen.stem, path, None, revision, file=chosen.shards[0], backend=LLAMA_CPP, listed=chosen)


def reference_type(file: GgufFile) -> str:
    """The type of the file's weights, which is Q8_0 if any is. A file with any coarser type is refused."""
    weights: Counter[str] = Counter()
    for tensor in file.tensors.values():
        weights[tensor.type] += tensor.numel
    if coarse := [type for type, _ in weights.most_common() if type not in (*REFERENCE_BITS, *PLAIN_TYPES)]:
        raise _too_coarse(file.path.name, coarse)
    if not (found := [type for type in REFERENCE_BITS if weights[type]]):
        raise QbenchError(f"{file.path.name} holds no weights. Name a model's {_WANTED} file.")
    return "q8_0" if weights["q8_0"] else max(found, key=weights.__getitem__)


def _too_coarse(name: str, types: Collection[str]) -> QbenchError:
    return QbenchError(
        f"{name} holds {', '.join(map(ggml_name, types))} weights, so it cannot be the reference: its own error would "
        f"be in every figure. Name the model's {_WANTED} file, or its checkpoint."
    )


def _best_reference(path: str, files: list[ListedFile]) -> ListedFile:
    if len(files) == 1 and files[0].other_kind:
        raise QbenchError(f"{files[0].shards[0]} is {files[0].other_kind}, not a model. Name a model's file.")
    types = {file: _type_of(file) for file in files if not file.other_kind}
    # A repository may also hold a small draft model, in any type.
    sizes = {file: file.nbytes / REFERENCE_BITS.get(str(type), 8.5) for file, type in types.items()}
    whole = [file for file in types if file.problem or sizes[file] >= max(sizes.values()) / 2]
    best = next(filter(None, ([one for one in whole if types[one] == type] for type in REFERENCE_BITS)), None)
    if best is None and len(types) == 1:  # its header has the last word, but is not worth a download in vain
        ((file, type),) = types.items()
        if file.repository and type:
            raise _too_coarse(file.shards[0], [type])
        best = [file]
    if best is None:
        raise QbenchError(
            f'"{path}" holds no {_WANTED} file to be the reference, and a coarser one would put its own error in every '
            "figure. Name such a file from elsewhere, or the model's checkpoint."
        )
    if len(best) > 1:
        named = ", ".join(f'"{one.path}"' for one in best[:4])
        raise QbenchError(f'"{path}" holds {len(best)} files that could be the reference. Name one, such as {named}.')
    if best[0].problem is not None:
        raise QbenchError(best[0].problem)
    return best[0]


def _type_of(file: ListedFile) -> str | None:
    """By its header where that can be read, and otherwise the coarsest type in its name."""
    if isinstance(file.home, Path) and file.problem is None:
        with suppress(QbenchError):
            return reference_type(open_model(file.home / file.shards[0], any_type=True))
        return None
    named = [re.sub("^fp", "f", type) for type in _TYPE_IN_A_NAME.findall(file.stem.lower())]
    return min(named, key=lambda type: REFERENCE_BITS.get(type, 0), default=None)
