"""Undoes compressed-tensors' offloading, which it marks with a private attribute."""

from torch import nn


def end_offloading(module: nn.Module) -> None:
    """Removes the wrapper that moves a layer's weights on each forward, even from the CPU to the CPU."""
    if getattr(module, "_original_forward_func", None) is type(module).forward:
        from compressed_tensors.offload.module import remove_module_offload

        remove_module_offload(module)
        del module.forward
