"""Keeps, in the cache, the plain checkpoint that an adapter and its base make together."""

import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from qbench.artifacts.model_files import listing, matching, model_files, processor_files
from qbench.store.cache import Cache, digest
from qbench.workers import client
from qbench.workers.calls import LazyModule
from qbench_quantizers import checkpoint
from qbench_quantizers.checkpoint.companions import VOCABULARIES, VOCABULARY_FILES
from qbench_quantizers.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, GENERATION_CONFIG
from qbench_quantizers.common.atomic import atomic_folder
from qbench_quantizers.common.errors import QbenchError

if TYPE_CHECKING:
    from qbench_quantizers.checkpoint import adapters
else:
    adapters = LazyModule("qbench_quantizers.checkpoint.adapters")


def keep_merged(name: str, fingerprint: str, cache: Cache, write: Callable[[Path], None]) -> Path:
    """Returns the merged model's folder in the cache. If it is missing or damaged, `write` fills it again."""
    code = Path(checkpoint.__file__).parent
    key = digest("merged", name, fingerprint, cache.files_digest(code, [Path(__file__), *code.glob("*.py")]))
    entry = cache.folder / "merged" / key
    # Named as the model is, since an export takes its name from the folder.
    folder = entry / (Path(name).name.strip(".") or "model")
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            if not (folder.is_dir() and cache.get(key) == _content(folder, cache)):
                with atomic_folder(entry) as scratch:
                    (scratch / folder.name).mkdir()
                    write(scratch / folder.name)
                cache.put(key, _content(folder, cache))
    except OSError as error:
        raise QbenchError(
            f"{entry.parent}: cannot write the merged model: {error.strerror}. Set QBENCH_CACHE to move the cache."
        ) from None
    return folder


def write_merged(adapter: Path, base: Path, out: Path, trust_remote_code: bool) -> None:
    """Has a worker merge the weights. The adapter's tokenizer, templates and stop tokens replace the base's."""
    with tempfile.TemporaryDirectory() as scratch, client.ForkServer() as server:
        # transformers would itself apply an adapter that lies beside the weights.
        for name in set(model_files(base)) - {ADAPTER_CONFIG, *ADAPTER_WEIGHTS}:
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, name).symlink_to((base / name).absolute())
        try:
            server.fork().call(adapters.merge_adapter, adapter.absolute(), Path(scratch), out, trust_remote_code)
        except client.WorkerError as error:
            raise QbenchError(f"the adapter cannot be merged into its base model: {error}") from None
    own, inherited = _beside_the_weights(adapter), _beside_the_weights(base)
    if matching(own, VOCABULARIES):
        inherited -= set(matching(inherited, VOCABULARY_FILES))
    if "tokenizer_config.json" in own and b'"chat_template"' in (adapter / "tokenizer_config.json").read_bytes():
        inherited = {name for name in inherited if "chat_template" not in name}  # a file would outrank that setting
    _copy(inherited - own, base, out)
    _copy(own, adapter, out)


def _beside_the_weights(folder: Path) -> set[str]:
    present = listing(folder)
    names = {*processor_files(folder), *matching(present, [GENERATION_CONFIG])}
    return names.difference(matching(present, [CONFIG, ADAPTER_CONFIG, "*.safetensors", "*.bin", "*.index.json"]))


def _copy(names: Iterable[str], source: Path, out: Path) -> None:
    for name in names:
        (out / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, out / name)


def _content(folder: Path, cache: Cache) -> str:
    return cache.files_digest(folder, [folder / name for name in listing(folder)])
