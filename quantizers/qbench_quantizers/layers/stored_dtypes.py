"""Labels a float32 model's parameters with the 16-bit dtypes that its checkpoint stores them in.

On a CPU a model computes in float32, whatever its checkpoint holds. A labelled parameter that stays unquantized is
counted in its stored dtype, which is what would ship, and `narrowing` then holds it in that dtype too.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from qbench_quantizers.layers.blocks import loaded, stored_values

HALF_FORMATS = {torch.bfloat16: "bf16", torch.float16: "f16"}  # the format that has each dtype's bytes

_LABELS, _USUAL = "_qbench_stored_dtypes", "_qbench_usual_dtype"


def note_dtypes(model: nn.Module, dtypes: Mapping[str, torch.dtype]) -> None:
    """Labels the parameters that `dtypes` gives 16 bits, in place of any earlier labels. Ties need only one name."""
    parameters = model.named_parameters(remove_duplicate=False)
    by_identity = {id(one): dtypes[name] for name, one in parameters if name in dtypes}
    for module in model.modules():
        labels = {name: by_identity.get(id(one)) for name, one in module._parameters.items()}
        vars(module).pop(_LABELS, None)
        if labels := {name: dtype for name, dtype in labels.items() if dtype in HALF_FORMATS}:
            vars(module)[_LABELS] = labels


def note_usual_dtype(model: nn.Module, dtype: torch.dtype) -> None:
    """Records the dtype of most of the checkpoint that a float32 model was read from."""
    vars(model)[_USUAL] = dtype if dtype in HALF_FORMATS else None


def usual_dtype(model: nn.Module) -> torch.dtype | None:
    """The 16-bit dtype that a float32 model keeps from its checkpoint, if any. It is the same under every scheme."""
    dtype: torch.dtype | None = vars(model).get(_USUAL)
    return dtype


@contextmanager
def unlabelled(model: nn.Module) -> Iterator[None]:
    """A context in which plans count every parameter in its own dtype. Labels that are given within it end with it."""
    labels = {module: vars(module).pop(_LABELS) for module in model.modules() if _LABELS in vars(module)}
    try:
        yield
    finally:
        note_dtypes(model, {})
        for module, own in labels.items():
            vars(module)[_LABELS] = own


def stored_dtype(module: nn.Module, attribute: str) -> torch.dtype:
    """The dtype that a module's parameter would ship in: its label, or else its own."""
    label: torch.dtype | None = vars(module).get(_LABELS, {}).get(attribute)
    return label or module.get_parameter(attribute).dtype


def labelled(model: nn.Module) -> Iterator[tuple[nn.Module, str, torch.dtype]]:
    """The module, name and label of each labelled parameter that is still a plain float one."""
    for module in model.modules():
        for name, dtype in vars(module).get(_LABELS, {}).items():
            if type(module._parameters.get(name)) is nn.Parameter:
                yield module, name, dtype


def holds_exactly(dtype: torch.dtype, values: Tensor) -> bool:
    return values.dtype == dtype or torch.equal(values.to(dtype).to(values.dtype), values)


def round_to_labels(model: nn.Module) -> set[str]:
    """Rounds changed values to their stored dtype. Returns the names of those that overflow it, which stay float32."""
    paths, widened = {module: path for path, module in model.named_modules()}, set()
    for module, name, dtype in list(labelled(model)):
        parameter = module.get_parameter(name)
        if parameter.is_meta or holds_exactly(dtype, stored_values(parameter)):
            continue
        if torch.equal((rounded := loaded(parameter).detach().to(dtype)).isfinite(), parameter.isfinite()):
            parameter.data = rounded.to(parameter.dtype)
        else:
            del vars(module)[_LABELS][name]
            widened.add(f"{paths[module]}.{name}".removeprefix("."))
    return widened
