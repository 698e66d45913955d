"""Patches and internals of transformers' `from_pretrained`, which has no hooks for what happens while it reads."""

import os
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from safetensors import safe_open
from torch import Tensor, nn

# A patch holds for the whole process, so one thread patches at a time, and its hooks ignore other threads' loads.
_PATCHING = threading.RLock()


def open_unmapped(*args: Any, **options: Any) -> Any:
    """`safe_open` without a memory mapping, whose pages would stay resident beside the tensors copied from them."""
    return safe_open(*args, **options | {"backend": "pread"})


@contextmanager
def reading_unmapped(*, threads: bool) -> Iterator[None]:
    """A context in which transformers maps no file, and gives each weight memory of its own.

    `threads` lets it read ahead. glibc cannot trim the end of another thread's heap, so a float weight that was read
    there may stay resident after it is packed.
    """
    with (
        _PATCHING,
        mock.patch.dict(os.environ, {} if threads else {"HF_DEACTIVATE_ASYNC_LOAD": "1"}),
        mock.patch("transformers.modeling_utils.safe_open", open_unmapped),
        mock.patch("transformers.modeling_utils.caching_allocator_warmup", _reserve_nothing),
    ):
        yield


def _reserve_nothing(*_: Any, **__: Any) -> None:
    """transformers would put all the weights in one block of GPU memory, which stays while any of them lives."""


@contextmanager
def on_each_tensor(take: Callable[[nn.Module, str], object]) -> Iterator[ExitStack]:
    """Call `take(model, name)` whenever transformers has put a tensor in the model, and before it reads the next.

    transformers chooses its own kernels by the model's device. That waits until the caller closes what is yielded.
    """
    from transformers import PreTrainedModel, core_model_loading

    thread, postponed = threading.get_ident(), ExitStack()

    def set_and_take(model: nn.Module, name: str, *args: Any, **kwargs: Any) -> None:
        set_tensor(model, name, *args, **kwargs)
        if threading.get_ident() == thread:
            take(model, name)

    def set_kernels_later(*args: Any, **kwargs: Any) -> None:
        if threading.get_ident() == thread:
            postponed.callback(set_kernels, *args, **kwargs)
        else:
            set_kernels(*args, **kwargs)

    with reading_unmapped(threads=False):
        set_tensor, set_kernels = core_model_loading.set_param_for_module, PreTrainedModel.set_use_kernels
        with (
            mock.patch.object(core_model_loading, "set_param_for_module", set_and_take),
            mock.patch.object(PreTrainedModel, "set_use_kernels", set_kernels_later),
        ):
            yield postponed


@contextmanager
def on_load_report(check: Callable[[Any, Any], None]) -> Iterator[None]:
    """Call `check(mismatched_keys, conversion_errors)` before transformers logs them and raises a vague error."""
    from transformers import modeling_utils

    def report(*args: Any, **kwargs: Any) -> None:
        if threading.get_ident() == thread and (found := kwargs.get("loading_info")):
            check(found.mismatched_keys, found.conversion_errors)
        log(*args, **kwargs)

    with _PATCHING:
        thread, log = threading.get_ident(), modeling_utils.log_state_dict_report
        with mock.patch.object(modeling_utils, "log_state_dict_report", report):
            yield


@contextmanager
def reading_later(
    stored: Mapping[str, Callable[[], Tensor]], shapes: Mapping[str, tuple[int, ...]]
) -> Iterator[dict[str, Callable[[], Tensor]]]:
    """A context in which transformers loads a model's vectors, and leaves its float matrices on the meta device.

    `stored` reads each tensor of the safetensors files. What is yielded gets a function for each of the model's
    tensors, which repeats transformers' renaming and merging, and keeps the stored dtype. `shapes` are those of the
    matrices that are too slow to read only for that.
    """
    from transformers import modeling_utils
    from transformers.core_model_loading import WeightConverter, WeightRenaming

    reads: dict[str, Callable[[], Tensor]] = {}

    def noting(convert: Any) -> Any:
        def again(step: Any, sources: Any, name: str, /, *args: Any, **kwargs: Any) -> Tensor:
            step.collected_tensors.update({pattern: list(parts) for pattern, parts in sources.items()})
            made = convert(step, *args, **kwargs)[name]
            tensor: Tensor = made[0] if isinstance(made, list) else made
            return tensor

        def noted(step: Any, *args: Any, **kwargs: Any) -> Any:
            sources = {pattern: list(parts) for pattern, parts in step.collected_tensors.items()}
            made = convert(step, *args, **kwargs)
            reads.update({name: partial(again, step, sources, name, *args, **kwargs) for name in made})
            return made

        return noted

    def load_vectors(model: Any, state_dict: Mapping[str, Any], **options: Any) -> Any:
        late = {name: _Late(stored.get(name) or one.detach, shapes.get(name)) for name, one in state_dict.items()}
        with (
            mock.patch.object(WeightConverter, "convert", noting(WeightConverter.convert)),
            mock.patch.object(WeightRenaming, "convert", noting(WeightRenaming.convert)),
        ):
            report, index = load(model=model, state_dict=late, **options)
        for one in late.values():
            one.is_due = True
        # transformers ties two stored tensors if they are equal, and passes over those on the meta device.
        for target, source in list(model.all_tied_weights_keys.items()):
            if target in reads and source in reads:
                if torch.equal(reads[target](), reads[source]()):
                    report.missing_keys.add(target)
                else:
                    del model.all_tied_weights_keys[target]
        return report, index

    with reading_unmapped(threads=False):
        load = modeling_utils.convert_and_load_state_dict_in_model
        with mock.patch.object(modeling_utils, "convert_and_load_state_dict_in_model", load_vectors):
            yield reads


class _Late:
    """Stands for a stored tensor, which transformers reads as `tensor[...].to(device, dtype)`."""

    def __init__(self, read: Callable[[], Tensor], shape: tuple[int, ...] | None) -> None:
        self._read, self._shape, self.is_due = read, shape, False

    def __getitem__(self, _: object) -> "_Late":
        return self

    def to(self, device: object, dtype: torch.dtype | None) -> Tensor:
        tensor = self._read() if self.is_due or self._shape is None else torch.empty(self._shape, device="meta")
        if self.is_due:
            return tensor
        if tensor.ndim > 1 and tensor.is_floating_point():
            return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="meta")
        return tensor.to(dtype or tensor.dtype, copy=True)


@contextmanager
def replacing_tensors(hidden: Container[str], added: Mapping[str, Callable[[], Tensor]]) -> Iterator[None]:
    """A context in which transformers misses the `hidden` tensors of the files, and finds the `added` ones instead.

    It calls for each when its turn comes. A failure there is raised as it is, although transformers may catch it.
    """
    from transformers import modeling_utils

    failures: list[Exception] = []

    class Made:
        def __init__(self, make: Callable[[], Tensor]) -> None:
            self.make = make

        def __getitem__(self, _: object) -> Tensor:
            try:
                return self.make()
            except Exception as error:
                failures.append(error)
                raise

    def load_replaced(model: Any, state_dict: Mapping[str, Any], **options: Any) -> Any:
        if threading.get_ident() == thread:
            state_dict = {name: one for name, one in state_dict.items() if name not in hidden}
            state_dict |= {name: Made(make) for name, make in added.items()}
        done = load(model=model, state_dict=state_dict, **options)
        if failures:
            raise failures[0]
        return done

    with reading_unmapped(threads=False):
        thread, load = threading.get_ident(), modeling_utils.convert_and_load_state_dict_in_model
        with mock.patch.object(modeling_utils, "convert_and_load_state_dict_in_model", load_replaced):
            yield


def as_stored(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the model's tensors under the names, and in the pieces, that `save_pretrained` would store."""
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, dict(tensors)))


def loaded_names(model: Any, names: Iterable[str], state: dict[str, Any]) -> dict[str, str]:
    """Map each stored tensor that transformers puts into `state` to its name there, after renaming and merging."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    changes = get_model_conversion_mapping(model)
    renamings = [one for one in changes if isinstance(one, WeightRenaming)]
    converters = [one for one in changes if isinstance(one, WeightConverter)]
    found = {}
    for name in names:
        renamed, _ = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        if (place := renamed if renamed in state else name) in state:
            found[name] = place
    return found
