"""The files that loading a checkpoint needs beside its weights and config. It imports no torch."""

import ast
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from qbench_quantizers.checkpoint.files import CONFIG, WEIGHTS
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.common.files import user_path

VOCABULARIES = (
    *("tokenizer.json", "tokenizer.[0-9]*.json", "tokenizer.model", "tokenizer.model.v[0-9]*", "tekken.json"),
    *("vocab.json", "vocab.txt", "*piece*.model", "tiktoken.model", "*.tiktoken", "*.spm"),
)
# What else transformers' tokenizers have in `vocab_files_names`, by family. A user's own files could have these names,
# so they count only beside that tokenizer. Asking its class would take seconds, to import transformers.
_FAMILY_FILES = {
    "bartpho": ("dict.txt",),
    "debertav2": ("spm.model",),
    "fsmt": ("vocab-src.json", "vocab-tgt.json"),
    "gptneoxjapanese": ("emoji.json",),
    "luke": ("entity_vocab.json",),
    "marian": ("target_vocab.json",),
    "myt5": ("byte_maps.json",),
    "prophetnet": ("prophetnet.tokenizer",),
    "rocbert": ("word_pronunciation.json", "word_shape.json"),
    "speecht5": ("spm_char.model",),
}
_ALL_FAMILY_FILES = tuple(name for names in _FAMILY_FILES.values() for name in names)
RARE_VOCABULARIES = ("*vocab*.json", "*vocab*.txt", "*.model", "word_*.json", *_ALL_FAMILY_FILES)
# A vocabulary, and the files that are right only for that vocabulary.
VOCABULARY_FILES = (*VOCABULARIES, "merges.txt", "*.codes", "tokenizer*.json", "*tokens*.json")
TEMPLATES, _TOKENIZER_CONFIG = "additional_chat_templates", "tokenizer_config.json"
# `vocab_files_names` in a checkpoint's own code, which is not run, and each value in it that is a plain file's name.
_FILES_TABLE = re.compile(r"vocab_files_names[^=\n]*=\s*\{(.*?)\}", re.IGNORECASE | re.DOTALL)
_FILE_NAME = re.compile(r""":\s*["'](\w[\w.+-]*)["']""")
_TOKENIZER = (
    *VOCABULARIES,
    *(_TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json", "merges.txt", "*.codes"),
    *("normalizer.json", "chat_template.jinja", "chat_template.json", f"{TEMPLATES}/*.jinja"),
)
_PROCESSORS = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
EMBEDDER = ("modules.json", "sentence_*_config.json", "config_sentence_transformers.json")
# A checkpoint's files that serve to prepare its inputs.
COMPANIONS = (*_TOKENIZER, *_PROCESSORS)


def tokenizer_files(folder: Path) -> list[Path]:
    return [*_matches(folder, _TOKENIZER), *_vocabularies(folder), *_code(folder, [folder / _TOKENIZER_CONFIG])]


def _vocabularies(folder: Path) -> list[Path]:
    """Return the files that have a usual vocabulary's name, and those that the tokenizer's class names."""
    configs = [table for name in (_TOKENIZER_CONFIG, CONFIG) if isinstance(table := _json(folder / name), dict)]
    kinds = " ".join(str(table.get(key)) for table in configs for key in ("tokenizer_class", "model_type"))
    kinds = re.sub("[-_]", "", kinds.lower())
    names = [name for family, files in _FAMILY_FILES.items() if family in kinds for name in files]
    for code in _code(folder, [folder / _TOKENIZER_CONFIG]):
        for table in _FILES_TABLE.findall(code.read_text("utf-8", "replace")):
            names += _FILE_NAME.findall(table)
    return _matches(folder, (*VOCABULARIES, *names))


def model_files(folder: Path) -> list[Path]:
    """List the processors' configs, the code that the configs name, and sentence-transformers' modules."""
    processors, modules = _matches(folder, _PROCESSORS), _json(folder / "modules.json")
    paths = [one.get("path") for one in modules if isinstance(one, dict)] if isinstance(modules, list) else []
    layers = [file for part in folder.iterdir() if part.name in paths for file in _matches(part, (CONFIG, *WEIGHTS))]
    return [*processors, *_code(folder, [folder / CONFIG, *processors]), *_matches(folder, EMBEDDER), *layers]


def copy_companions(tokenizer: Path | None, source: Path | None, folder: Path) -> None:
    """Copy the files unchanged, since transformers would save a rebuilt tokenizer, which may split text differently."""
    found: dict[Path, Path] = {}
    if source is not None:
        found |= {file.relative_to(source): file for file in model_files(source)}
    if tokenizer is not None:
        files = (*tokenizer_files(tokenizer), *_matches(tokenizer, _PROCESSORS))
        found |= {file.relative_to(tokenizer): file for file in files}
    for name, file in found.items():
        if not (folder / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)


@contextmanager
def tokenizer_folder(tokenizer: object, name: str, sources: Sequence[Path]) -> Iterator[Path | None]:
    """Yield the folder of a tokenizer: one of transformers', a folder, False for none, or None for the model's own.

    `name` is what the model was loaded by, and `sources` are the folders that this may have meant.
    """
    for snapshot in sources if tokenizer is not False else ():
        if snapshot.parent.name == "snapshots" and not Path(name).exists():
            _download_companions(name, snapshot)
    if tokenizer is False:
        yield None
    elif tokenizer is None:
        yield _own_tokenizer(name, sources)
    elif isinstance(tokenizer, str | os.PathLike):
        folder = user_path(tokenizer)
        if not _vocabularies(folder):
            raise QbenchError(f"tokenizer: {folder} is not a folder with a tokenizer. Pass one, or a loaded tokenizer.")
        yield folder
    elif callable(save := getattr(tokenizer, "save_pretrained", None)):
        with tempfile.TemporaryDirectory() as scratch:
            save(scratch)
            yield Path(scratch)
    else:
        raise QbenchError(
            f"tokenizer: expected one of transformers', a folder or False, not a {type(tokenizer).__name__}."
        )


class UnknownRevisionError(QbenchError):
    """Several cached revisions have the model's weights, and their tokenizers differ."""


def _own_tokenizer(name: str, sources: Sequence[Path]) -> Path | None:
    found = [folder for folder in sources if _vocabularies(folder)]
    if len(sources) > 1 and len(set(map(_tokenizer_bytes, sources))) > 1:
        raise UnknownRevisionError(
            f"tokenizer: the cached revisions {' and '.join(one.name[:8] for one in sources)} of {name} have other "
            "tokenizers or templates, and transformers does not record which one it loaded. Pass that revision's "
            "tokenizer, or load the model from its folder."
        )
    return found[0] if found else None


def _tokenizer_bytes(folder: Path) -> frozenset[tuple[str, bytes]]:
    return frozenset((file.name, file.read_bytes()) for file in tokenizer_files(folder))


def _download_companions(repository: str, snapshot: Path) -> None:
    """Download a snapshot's tokenizer and processors. Loading a model fetches only its config and weights."""
    from huggingface_hub import snapshot_download

    # The client raises its HTTP library's errors too. Without a tokenizer, the caller says what is missing.
    with suppress(Exception):
        patterns = [*COMPANIONS, *_ALL_FAMILY_FILES, *EMBEDDER, "[0-9]_*/*"]
        snapshot_download(repository, revision=snapshot.name, cache_dir=snapshot.parents[2], allow_patterns=patterns)


def _matches(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [file for pattern in patterns for file in sorted(folder.glob(pattern)) if file.is_file()]


def _json(path: Path) -> Any:
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return None


def _code(folder: Path, configs: Iterable[Path]) -> list[Path]:
    """The Python files that an `auto_map` names, and those that they import. None of them runs."""
    waiting = [_module(folder, name.rpartition(".")[0]) for path in configs for name in _mapped_classes(_json(path))]
    found: list[Path] = []
    while waiting:
        path = waiting.pop()
        if path in found or not (path.is_file() and path.is_relative_to(folder)):
            continue
        found.append(path)
        with suppress(SyntaxError, ValueError):  # the loader will say so
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.ImportFrom) and 0 < node.level <= len(path.parents):
                    names = [node.module] if node.module else [alias.name for alias in node.names]
                    waiting += [_module(path.parents[node.level - 1], name) for name in names]
    return found


def _module(folder: Path, dotted: str) -> Path:
    return folder / f"{dotted.replace('.', '/')}.py"


def _mapped_classes(value: Any, within: bool = False) -> Iterator[str]:
    """Every `module.Class` under an `auto_map`, which a sub-config may have too."""
    if isinstance(value, dict):
        for key, one in value.items():
            yield from _mapped_classes(one, within or key == "auto_map")
    elif isinstance(value, list):
        for one in value:
            yield from _mapped_classes(one, within)
    elif within and isinstance(value, str):
        yield value
