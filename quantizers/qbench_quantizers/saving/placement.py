"""Puts each tensor where a `device_map` says. A layer runs where its weights are, on that device's own kernels."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qbench_quantizers.common.errors import QbenchError, did_you_mean
from qbench_quantizers.common.files import folder_argument
from qbench_quantizers.compat.model_building import device_map_hints
from qbench_quantizers.compat.torch_private import map_tensors

STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")

_DISK = "disk"
_CPU = torch.device("cpu")

DeviceMap = str | int | torch.device | Mapping[str, str | int | torch.device]
MaxMemory = Mapping[int | str, int | str]


class NoRoomError(QbenchError):
    """The weights do not fit on the devices."""


class Placement:
    """The device of each of a model's tensors."""

    def __init__(
        self,
        skeleton: nn.Module,
        packed_bytes: Mapping[tuple[str, ...], int],
        device_map: DeviceMap | None,
        max_memory: MaxMemory | None = None,
        offload_folder: object = None,
    ) -> None:
        """`packed_bytes` is by the names of each float parameter that will be packed."""
        self._is_given = device_map is not None
        if isinstance(device_map, str) and device_map in STRATEGIES:
            device_map = _infer(skeleton, packed_bytes, device_map, max_memory)
        elif max_memory is not None:
            raise QbenchError('max_memory: it would go unused. Pass device_map="auto" too, or leave it out.')
        if device_map is None:
            device_map = _own_devices(skeleton)
        given = device_map if isinstance(device_map, Mapping) else {"": device_map}
        self._places = {name: _parse_device(name, device) for name, device in given.items()}
        self._check_names(skeleton)
        self._offload = None if offload_folder is None else folder_argument(offload_folder, "offload_folder")
        self._on_disk: dict[int, Any] = {}
        if self._offload is None and _DISK in self._places.values():
            raise NoRoomError('device_map: some weights go to "disk". Pass offload_folder, or more max_memory.')

    @property
    def is_split(self) -> bool:
        return len({_runs_on(place) for place in self._places.values()}) > 1

    def device(self, name: str) -> torch.device:
        return _runs_on(self._place(name))

    def put(self, name: str, tensor: Tensor) -> Tensor:
        place = self._place(name)
        return self._spill(tensor) if place == _DISK else tensor.to(_runs_on(place))

    def wait(self) -> None:
        """Wait until the GPUs have finished their work."""
        for device in {_runs_on(place) for place in self._places.values()}:
            if device.type == "cuda":
                torch.cuda.synchronize(device)

    def finish(self, model: nn.Module) -> None:
        """Places what was made after the tensors were read, and sends each part's inputs to its device."""
        named = {name.rpartition(".")[0] for name in self._places.keys() & dict(_tensors(model)).keys()}
        for name, module in model.named_modules():
            if name not in named and self._place(name) not in (None, _CPU):
                map_tensors(module, partial(self.put, name), recurse=False)
        if not self._is_given:
            return
        vars(model)["hf_device_map"] = {name: _spelling(place) for name, place in self._places.items()}
        if self.is_split:
            _, kept = device_map_hints(model)
            for module, device in _parts(model):
                module.register_forward_pre_hook(partial(_send_inputs, device, kept), with_kwargs=True, prepend=True)
            model.register_forward_hook(partial(_send_back, kept), with_kwargs=True)

    def _place(self, name: str) -> torch.device | str | None:
        while name and name not in self._places:
            name = name.rpartition(".")[0]
        return self._places.get(name)

    def _check_names(self, model: nn.Module) -> None:
        tensors = dict(_tensors(model))
        known = {*dict(model.named_modules(remove_duplicate=False)), *tensors}
        for name in self._places.keys() - known:
            raise QbenchError(f'device_map: the model has no "{name}".{did_you_mean(str(name), known)} Correct it.')
        first: dict[int, str] = {}
        for name, tensor in tensors.items():
            if not isinstance(tensor, nn.Parameter):
                continue
            other = first.setdefault(id(tensor), name)
            if self._place(name) is None:
                raise QbenchError(f'device_map: it gives "{name}" no device. Add that, or "" for all the rest.')
            if self.device(name) != self.device(other):
                raise QbenchError(f'device_map: "{name}" and "{other}" are tied. Put both on one device.')

    def _spill(self, tensor: Tensor) -> Tensor:
        """Move a tensor to a mapped file, which the system pages in and out. The file is freed with the tensor."""
        if not tensor.numel() or not tensor.is_contiguous() or tensor.data_ptr() in self._on_disk:
            return tensor.cpu()
        assert self._offload is not None
        try:
            self._offload.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._offload, ignore_cleanup_errors=True) as scratch:
                path = Path(scratch, "tensor")
                path.write_bytes(tensor.detach().cpu().view(-1).view(torch.uint8).numpy().data)
                mapped = torch.from_file(str(path), shared=True, size=tensor.numel(), dtype=tensor.dtype)
        except OSError as error:
            raise QbenchError(f"{self._offload}: cannot write there: {error.strerror}. Name another folder.") from None
        self._on_disk[mapped.data_ptr()] = mapped  # Held, so that no other tensor comes to have its address.
        return mapped.view(tensor.shape)


def _tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)


def _own_devices(model: nn.Module) -> dict[str, torch.device]:
    """Return a device map that keeps a skeleton's real tensors where they are."""
    devices = {name: tensor.device for name, tensor in _tensors(model) if not tensor.is_meta}
    return {"": next(iter(devices.values()), _CPU)} | (devices if len(set(devices.values())) > 1 else {})


def _runs_on(place: torch.device | str | None) -> torch.device:
    return place if isinstance(place, torch.device) else _CPU


def _spelling(place: torch.device | str) -> str | int:
    """Spell a device as transformers does in `hf_device_map`."""
    return place.index if isinstance(place, torch.device) and place.type == "cuda" else str(place)


def _parse_device(name: str, device: object) -> torch.device | str:
    if isinstance(device, str) and device == _DISK:
        return _DISK
    try:
        if isinstance(device, bool) or not isinstance(device, str | int | torch.device):
            raise TypeError
        return torch.empty(0, device=device).device
    except (TypeError, RuntimeError, AssertionError, ImportError):
        where = f'device_map["{name}"]' if name else "device_map"
        raise QbenchError(
            f'{where}: torch has no device {device!r} here. Give one such as "cpu", "cuda:0" or "disk", '
            'a dict of them by module, or "auto".'
        ) from None


def _infer(
    model: nn.Module, packed_bytes: Mapping[tuple[str, ...], int], strategy: str, max_memory: MaxMemory | None
) -> dict[str, Any]:
    from accelerate import infer_auto_device_map
    from accelerate.utils import get_balanced_memory

    options: dict[str, Any] = {"no_split_module_classes": device_map_hints(model)[0]}
    try:
        memory = None if max_memory is None else dict(max_memory)
        with _sized_as_packed(model, packed_bytes):
            if strategy != "sequential":
                memory = get_balanced_memory(model, memory, low_zero=strategy == "balanced_low_0", **options)
            return dict(infer_auto_device_map(model, memory, offload_buffers=False, **options))
    except (TypeError, ValueError) as error:
        raise QbenchError(f'max_memory: {error} Write it as in {{0: "20GiB", "cpu": "60GiB"}}.') from None


@contextmanager
def _sized_as_packed(model: nn.Module, packed_bytes: Mapping[tuple[str, ...], int]) -> Iterator[None]:
    with ExitStack() as stack:
        for names, size in packed_bytes.items():
            stand_in = nn.Parameter(torch.empty(size, dtype=torch.uint8, device="meta"), requires_grad=False)
            for path, _, attribute in (name.rpartition(".") for name in names):
                parameters = model.get_submodule(path)._parameters
                stack.callback(parameters.__setitem__, attribute, parameters[attribute])
                parameters[attribute] = stand_in
        yield


def _parts(module: nn.Module) -> Iterator[tuple[nn.Module, torch.device]]:
    """The largest modules that lie on one device, and are called."""
    devices = {tensor.device for _, tensor in _tensors(module)}
    if len(devices) == 1 and type(module).forward is not nn.Module.forward:
        yield module, devices.pop()
    elif devices:
        for child in module.children():
            yield from _parts(child)


def _send_inputs(device: torch.device, kept: Any, _: nn.Module, args: Any, kwargs: Any) -> Any:
    from accelerate.utils import send_to_device

    return send_to_device(args, device), send_to_device(kwargs, device, skip_keys=kept)


def _send_back(kept: Any, _: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
    from accelerate.utils import find_device, send_to_device

    device = find_device([args, kwargs])
    return output if device is None else send_to_device(output, device, skip_keys=kept)
