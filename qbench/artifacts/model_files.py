"""Which of a folder's files make up a model. The folder may also hold a suite, a run's results or a log."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from qbench_quantizers.checkpoint import files as checkpoint_files
from qbench_quantizers.checkpoint.companions import COMPANIONS, EMBEDDER, RARE_VOCABULARIES, TEMPLATES
from qbench_quantizers.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, GENERATION_CONFIG, WEIGHTS
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.saving.manifest import MANIFEST, read_manifest

# sentence-transformers keeps its pooling and dense layers in folders such as 1_Pooling.
_SENTENCE_MODULE = re.compile(r"\d+_\w+")
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.model.v*", "*.tiktoken", "*.spm", "*.codes", "*.jinja", "*.py")
_MODEL_SETTINGS = (GENERATION_CONFIG, "quant*_config.json", ADAPTER_CONFIG, MANIFEST)


def listing(folder: Path) -> list[str]:
    """The folder's files, and those of the folders within it that a model's parts are kept in."""
    inner = [one for one in folder.iterdir() if one.name == TEMPLATES or _SENTENCE_MODULE.fullmatch(one.name)]
    files = (one for place in (folder, *filter(Path.is_dir, inner)) for one in place.iterdir() if one.is_file())
    return sorted(file.relative_to(folder).as_posix() for file in files)


def nested_files(names: Collection[str]) -> list[str]:
    """Returns a model's files below its top folder: further chat templates, and an embedder's last layers."""
    found = [name for name in names if fnmatch(name, f"{TEMPLATES}/*.jinja")]
    modules = {name.partition("/")[0] for name in names if "/" in name and "modules.json" in names}
    for module in sorted(filter(_SENTENCE_MODULE.fullmatch, modules)):
        found += first_of([f"{module}/{CONFIG}"], names) + first_of([f"{module}/{one}" for one in WEIGHTS], names)
    return found


def processor_files(folder: Path) -> list[str]:
    """Returns the files that a tokenizer, an image processor or an embedder's last layers are read from."""
    present = listing(folder)
    names = matching(present, (CONFIG, *COMPANIONS, *RARE_VOCABULARIES, *EMBEDDER))
    settings = [(folder / name).read_bytes() for name in names if name.endswith(CONFIG)]
    if any(b'"auto_map"' in text for text in settings):
        code = matching(present, ["*.py"])
        # A checkpoint's own code may read any file that it or a config names.
        text = b"".join([*settings, *((folder / name).read_bytes() for name in code)])
        names += code + [name for name in present if re.search(rb"""["'/]%b["']""" % re.escape(name.encode()), text)]
    return sorted({*names, *nested_files(present)})


def model_files(folder: Path) -> tuple[str, ...]:
    """Returns the files that loading the model reads."""
    present = listing(folder)
    names = {*processor_files(folder), *matching(present, _MODEL_SETTINGS), *weights_named(folder, present)}
    return tuple(sorted(name for name in names if (folder / name).is_file()))


def is_quantized_checkpoint(folder: Path) -> bool:
    """Whether the folder holds weights that qbench or another library has packed."""
    if (folder / MANIFEST).is_file():
        return True
    with suppress(QbenchError):
        return bool(first_of(WEIGHTS, listing(folder))) and checkpoint_files.quantization_config(folder) is not None
    return False


def hub_files(names: Collection[str]) -> tuple[str, ...]:
    """Returns those of a repository's files that are known to be needed before its index is read.

    It often holds the same weights in several other forms too.
    """
    weights = first_of(WEIGHTS, names) + first_of(ADAPTER_WEIGHTS, names)
    return tuple(sorted({*weights, *matching(names, _SMALL_FILES), *nested_files(names)}))


def weights_named(folder: Path, present: Collection[str]) -> list[str]:
    """Returns the weight files that the folder's index or manifest calls for. `present` lists the model's files."""
    names = first_of(ADAPTER_WEIGHTS, present)
    with suppress(QbenchError):  # loading the model reports a damaged index or manifest
        if MANIFEST in present:
            manifest = read_manifest(folder)
            return [*names, *manifest.weights, *manifest.other_files]
        return names + checkpoint_files.weight_names(folder, present)
    return names + first_of(WEIGHTS, present)


def has_checkpoint(names: Collection[str]) -> bool:
    """Whether these files hold weights that transformers or qbench loads. Many GGUF files come with a config alone."""
    return bool(first_of((*WEIGHTS, *ADAPTER_WEIGHTS, MANIFEST), names))


def matching(names: Iterable[str], patterns: Collection[str]) -> list[str]:
    """Returns the names in the top folder that match any of the patterns."""
    top = (name for name in names if "/" not in name and not name.startswith("."))
    return [name for name in top if any(fnmatch(name, pattern) for pattern in patterns)]


def first_of(choices: Iterable[str], present: Collection[str]) -> list[str]:
    return [name for name in choices if name in present][:1]
