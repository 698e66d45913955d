"""The private members of torch's modules that we read or call must still exist, and mean the same."""

import torch
from torch import nn

from qbench_quantizers.compat import torch_private as compat


def test_tensors_are_mapped_in_one_module_or_in_all():
    model = nn.Sequential(nn.BatchNorm1d(2))
    model.register_buffer("own", torch.ones(1))
    compat.map_tensors(model, torch.Tensor.double, recurse=False)
    assert (model.own.dtype, model[0].weight.dtype) == (torch.float64, torch.float32)
    assert {one.dtype for one in compat.map_tensors(model, torch.Tensor.half).state_dict().values()} == {torch.float16}


def test_a_buffer_is_persistent_if_the_state_dict_holds_it():
    module = nn.Module()
    module.register_buffer("kept", torch.ones(1))
    module.register_buffer("cache", torch.ones(1), persistent=False)
    assert [name for name in ("kept", "cache") if compat.is_persistent(module, name)] == list(module.state_dict())


def test_a_compiled_model_is_unwrapped():
    model = nn.Linear(1, 1)
    assert compat.uncompiled(torch.compile(model, backend="eager")) is compat.uncompiled(model) is model


def test_only_a_modules_own_collections_are_searched_for_tensors():
    module = nn.LSTM(1, 1)
    module.register_buffer("buffer", torch.ones(1))
    module.tables = {"first": [table := torch.ones(1), 2]}
    assert [(name, one is table) for name, one in compat.collected_tensors(module)] == [("tables", True)]
