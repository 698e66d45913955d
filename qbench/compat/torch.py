"""The private names of torch that timing and measuring memory need."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree

tree_leaves = _pytree.tree_leaves


def compile_graph(module: torch.fx.GraphModule, examples: list[Any], backend: str, inductor: dict[str, Any]) -> Any:
    """Compiles a graph that Dynamo has traced. `inductor` holds settings for that backend."""
    if backend != "inductor":
        return torch._dynamo.lookup_backend(backend)(module, examples)
    return importlib.import_module("torch._inductor.compile_fx").compile_fx(module, examples, config_patches=inductor)


def forget_compilations(function: Callable[..., Any]) -> None:
    torch._dynamo.eval_frame.remove_from_cache(function.__code__)


def clone_tensors(model: torch.nn.Module) -> None:
    """Replaces every parameter and buffer by a copy, in place."""
    model._apply(torch.clone)


def free_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def stop_allocating_to(pool: Any) -> None:
    """Tells the allocator that the capture of a CUDA graph has ended."""
    torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
