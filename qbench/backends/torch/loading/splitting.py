"""Loads a causal language model that does not fit in memory, split into blocks that are read as they run."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qbench.backends.torch.loading import checkpoints, dtypes, placement, random_models
from qbench.backends.torch.loading.room import Room
from qbench.backends.torch.scoring.logits import differ_only_by_rounding
from qbench.protocols.inputs import LoadOptions
from qbench.store.cache import digest
from qbench.system.errors import OutOfMemoryError
from qbench.system.machine import library_versions
from qbench_quantizers.checkpoint.files import weight_files
from qbench_quantizers.checkpoint.models import untrusted
from qbench_quantizers.checkpoint.tensors import mapped_tensors, quantized_folder
from qbench_quantizers.common.devices import dtype_name
from qbench_quantizers.compat.checkpoint_loading import on_each_tensor, reading_later
from qbench_quantizers.compat.model_building import rescales_weights
from qbench_quantizers.inference.narrowing import narrow
from qbench_quantizers.layers.blocks import Blocks, Matrix, Reads, blocks_of, matrices
from qbench_quantizers.layers.mapped import Read, Scratch
from qbench_quantizers.layers.passes import together, with_first_blocks
from qbench_quantizers.planning.methods import Yaqa, steps_of
from qbench_quantizers.planning.rotations import SpinQuant
from qbench_quantizers.planning.scheme import Scheme
from qbench_quantizers.saving.architecture import UntrustedCodeError
from qbench_quantizers.saving.loading import load_saved as read_saved
from qbench_quantizers.saving.manifest import saved_plan

NOTICE = "The model did not fit in memory, so it was measured block by block."
_TRIED_BLOCKS = 8  # enough to hold each kind of a hybrid's. To read all of them twice could take an hour


def obstacle(skeleton: Any, scheme: Scheme | None) -> str | None:
    """Why the cell cannot go block by block, if that is known without running it."""
    if any(map(rescales_weights, skeleton.modules())):
        return f'"{skeleton.config.model_type}" rewrites its weights as it runs'
    if scheme is not None and scheme.outside is not None:
        return "another library's quantizer takes the whole model"
    if scheme is not None and steps_of(scheme.method).finetune:
        return "fine-tuning trains all the blocks at once"
    if scheme is not None and isinstance(steps_of(scheme.method).rounder, Yaqa):
        return '"yaqa" takes gradients through all the blocks at once, which "qronos" does not'
    if scheme is not None and isinstance(steps_of(scheme.method).basis, SpinQuant):
        return '"spinquant" takes gradients through all the blocks at once, which "rotate" does not'
    return None


def refusal(cause: str) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"out of memory: the model does not fit whole, and cannot go block by block, because {cause}. Free some "
        "memory, raise --memory, or use a 16-bit `dtype`."
    )


@torch.inference_mode(False)  # a caller may be scoring, and such tensors could not be given their values later
def load_split(options: LoadOptions, dtype: str | None, device: torch.device) -> Any:
    """The float model as `checkpoints.load_model` gives it, with no matrix loaded."""
    folder, trust = options.folder, options.trust_remote_code
    if options.ref.random:
        model, reads = random_models.build_later(folder, dtype, device, trust)
        _split(model, _off_the_meta_device(model, reads), options, device)
        return model.eval().requires_grad_(False)
    chosen, label = checkpoints.dtypes_of(folder, dtype, device, trust)[1], dtypes.keeps_stored_dtypes(dtype, device)
    return read_split(folder, partial(checkpoints.read_float, folder, chosen, label, trust), options, device)


@torch.inference_mode(False)
def read_split(folder: Path, read: Callable[[], Any], options: LoadOptions, device: torch.device) -> Any:
    """The float model that `read` loads from `folder`, with no matrix loaded. Codes are decoded as they are read."""
    stored, shapes = mapped_tensors(weight_files(folder)), {}
    if coded := quantized_folder(folder):
        stored |= {name: partial(coded.decode, name) for name in coded.weights}
        shapes = {name: coded.shape(name) for name in coded.weights}
    with reading_later(stored, shapes) as reads, on_each_tensor(lambda *_: None) as postponed:
        model = read()
    _split(model, _off_the_meta_device(model, reads), options, device)
    postponed.close()  # transformers chooses its kernels by the model's device
    return model.eval().requires_grad_(False)


@torch.inference_mode(False)
def load_for_head(options: LoadOptions) -> Any:
    """The float model on the CPU, for a caller that runs only its head. No block is read, where that can be helped."""
    folder, dtype, cpu = options.folder, options.ref.dtype, torch.device("cpu")
    if obstacle(checkpoints.load_skeleton(folder, "float32", options.trust_remote_code), None):
        return checkpoints.load_model(folder, dtype, cpu, options.trust_remote_code)[0]
    narrow(model := load_split(options, dtype, cpu))
    return model


def load_saved(folder: Path, dtype: str | None, options: LoadOptions, device: torch.device) -> Any:
    """A folder that `qbench.save` wrote, which is split if it does not fit. With no dtype, it keeps its own."""
    trust, device_map = options.trust_remote_code, placement.device_map_on(device, options.ref.device_map)
    skeleton, plan = checkpoints.load_skeleton(options.folder, "float32", trust), saved_plan(folder)
    room, floats = Room(skeleton, options, device), [one for one in plan.entries if not one.format]
    cast = sum(getattr(torch, dtype).itemsize * one.numel for one in floats if dtype and one.dtype != dtype)
    if device_map is not None or room.fits(plan.nbytes + cast) or obstacle(skeleton, None):
        return checkpoints.load_saved(folder, dtype, device, trust, device_map)[0]
    spare = room.spare_beside(2 * room.largest_block + cast)
    try:
        model = read_saved(folder, None, dtype, trust, mapped=True, device_map="cpu")
    except UntrustedCodeError:
        raise untrusted() from None
    vars(model).pop("hf_device_map", None)
    reads: dict[Matrix, Reads] = {}
    for matrix in matrices(model):
        tensors = {"": matrix.detach()} if isinstance(matrix, Tensor) else matrix.planes()
        reads[matrix] = {name: one.detach for name, one in tensors.items()}
    _split(model, reads, options, device).spare_bytes = spare // 2
    return model.requires_grad_(False)


def _split(model: Any, reads: Mapping[Matrix, Reads], options: LoadOptions, device: torch.device) -> Blocks:
    # The system's temporary folder may itself be in memory.
    return Blocks(model, reads, device, Scratch(options.cache.folder))


def _off_the_meta_device(model: Any, reads: Mapping[str, Read]) -> dict[Matrix, Reads]:
    """Reads the buffers that were left for later, and gives each such parameter a stand-in. Ties are kept."""
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if buffer.is_meta:
            _set(model, name, reads[name]().to(buffer.dtype, copy=True))
    found: dict[Matrix, Reads] = {}
    stand_ins: dict[Tensor, nn.Parameter] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if not parameter.is_meta:
            continue
        if parameter not in stand_ins:
            empty = torch.empty((), dtype=parameter.dtype).expand(parameter.shape)
            stand_ins[parameter] = nn.Parameter(empty, requires_grad=False)
        _set(model, name, stand_in := stand_ins[parameter])
        if name in reads and stand_in.ndim > 1:
            found.setdefault(stand_in, {"": reads[name]})
        elif name in reads:  # a vector that transformers makes from a stored matrix
            stand_in.data = reads[name]().to(parameter.dtype, copy=True)
    return found


def _set(model: Any, name: str, tensor: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(path), attribute, tensor)


def check_split(model: Any, options: LoadOptions) -> None:
    """Refuses a float model that is not causal, or that splitting changes. It is tried once for a checkpoint."""

    def check() -> bool:
        blocks = blocks_of(model)
        assert blocks is not None
        spare, blocks.spare_bytes = blocks.spare_bytes, 1 << 62
        with torch.no_grad():
            passes: list[Callable[[], Tensor]] = checkpoints.causal_trials(model)
            found, alone = with_first_blocks(model, _TRIED_BLOCKS, lambda: (list(together(model, passes)), passes[0]()))
        blocks.spare_bytes = spare
        blocks.unload()
        if alone.isnan().any():
            raise refusal(f'"{model.config.model_type}" reads a block\'s weights from outside it, or a weight is NaN')
        if not differ_only_by_rounding(alone[-1], found[0][-1], checkpoints.dtype_of(model)):
            raise refusal(f'"{model.config.model_type}" keeps the state of its input in its modules')
        checkpoints.check_trials(model, *found)
        return True

    if options.ref.random:  # its outputs are never scored
        return
    checkpoints.check_causal_config(model.config)
    loading = dtype_name(checkpoints.dtype_of(model)), options.trust_remote_code, library_versions(("transformers",))
    if options.fingerprint:
        options.cache.remember(digest("can be split", options.fingerprint, loading), check)
    else:
        check()
