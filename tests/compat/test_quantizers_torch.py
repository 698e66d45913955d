"""Each private name of torch that the quantizers use still means what they take it to."""

import inspect

import pytest
import torch
from torch import nn

from qbench_quantizers.compat import torch_private as private


def test_the_private_base_classes_are_those_of_the_public_layers():
    assert issubclass(nn.BatchNorm2d, private.BatchNorm)
    assert all(issubclass(one, private.Convolution) for one in (nn.Conv1d, nn.ConvTranspose2d))
    assert issubclass(nn.ConvTranspose1d, private.TransposedConvolution)
    assert not issubclass(nn.Conv1d, private.TransposedConvolution)
    assert private.Convolution.__name__ == "_ConvNd"  # the planner knows classes by name


def test_a_modules_forward_runs_under_module_call():
    class Callers(nn.Module):
        def forward(self):
            return [one.frame.f_code for one in inspect.stack(0)]

    assert private.MODULE_CALL in Callers()()
    assert private.MODULE_CALL not in Callers().forward()


def test_a_disabled_function_runs_outside_the_compiler():
    outside = private.disable_dynamo(lambda: torch.compiler.is_dynamo_compiling())
    compiled = torch.compile(lambda x: (x + 1, torch.compiler.is_dynamo_compiling(), outside()), backend="eager")
    assert compiled(torch.ones(1))[1:] == (True, False)


def test_a_wrapper_subclass_has_a_shape_and_its_overrides_can_be_switched_off():
    class Wrapper(torch.Tensor):
        __torch_function__ = classmethod(lambda *_, **__: "overridden")
        __torch_dispatch__ = classmethod(lambda *_, **__: NotImplemented)
        _is_param = True

    wrapper = private.make_wrapper_subclass(Wrapper, (2, 3), dtype=torch.float16, device="cpu")
    assert wrapper.size() == "overridden"
    assert isinstance(wrapper, nn.Parameter)
    with private.disable_torch_function():
        assert (wrapper.size(), wrapper.dtype) == ((2, 3), torch.float16)


def test_tree_map_only_maps_leaves_of_one_type():
    assert private.tree_map_only(int, str, (1, {"a": [2, 0.5]})) == ("1", {"a": ["2", 0.5]})


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_hooks_are_seen(register):
    with getattr(module := nn.ReLU(), register)(print):
        assert private.has_forward_hooks(module)
    assert not private.has_forward_hooks(module)


def test_writes_and_views_are_seen():
    assert private.is_mutating(torch.ops.aten.add_.Tensor)
    assert not private.is_mutating(torch.ops.aten.add.Tensor)
    x = torch.ones(2, 2)
    assert private.view_base(x.T) is x
    assert private.view_base(x) is None
    before = private.write_count(x)
    x.T.add_(1)
    assert private.write_count(x) > before


def test_casts_and_loading_go_through_the_methods_that_packed_modules_override():
    class Keeper(nn.Linear):
        def _apply(self, fn, recurse=True):
            return super()._apply(private.keeping_dtype(fn, lambda one: one is self.bias), recurse)

        def _load_from_state_dict(self, state_dict, prefix, *args, **kwargs):
            self.loaded = prefix
            super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    model = nn.Sequential(Keeper(2, 2)).half()
    model.load_state_dict(model.state_dict())
    assert (model[0].weight.dtype, model[0].bias.dtype, model[0].loaded) == (torch.float16, torch.float32, "0.")


def test_an_rnn_without_flat_weights_reads_its_current_ones():
    lstm, x = nn.LSTM(2, 2), torch.ones(1, 2)
    assert {"_flat_weights", "_flat_weight_refs", "_flat_weights_names"} <= vars(lstm).keys()
    assert callable(lstm._update_flat_weights)
    lstm.__class__ = type("Plain", (private.WithoutFlatWeights, nn.LSTM), {})
    lstm.drop_flat_weights()
    for name, parameter in lstm._parameters.items():
        lstm._parameters[name] = nn.Parameter(torch.zeros_like(parameter))
    assert not lstm(x)[0].any()
