"""Separates an output head from the token embedding that it shares its weight with."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from qbench_quantizers.compat.model_building import is_transformers
from qbench_quantizers.layers.blocks import home_of, loaded, untie
from qbench_quantizers.layers.inventory import describe_model
from qbench_quantizers.planning.roles import Role


@contextmanager
def untying(model: Any) -> Iterator[None]:
    """A context in which a tied head has a weight of its own. It keeps that, unless the context ends in an error."""
    with ExitStack() as undo:
        for tied in (one for one in describe_model(model)[0] if one.role == Role.HEAD):
            layers = [model.get_submodule(place.name.rpartition(".")[0]) for place in tied.locations]
            heads = [layer for layer in layers if not isinstance(layer, nn.Embedding)]
            for head in heads if len(heads) < len(layers) else ():
                undo.callback(setattr, head, "weight", head.weight)
                untie(head, "weight")
                if home_of(head.weight) is None:  # tensors that share memory count as tied
                    head.weight.data = loaded(head.weight).detach().clone()
        # Or `tie_weights` would join them again, as would a loader.
        for part in filter(is_transformers, model.modules()):
            undo.callback(setattr, part, "all_tied_weights_keys", part.all_tied_weights_keys)
            part.all_tied_weights_keys = {}
            if getattr(part.config, "tie_word_embeddings", False):
                undo.callback(setattr, part.config, "tie_word_embeddings", True)
                part.config.tie_word_embeddings = False
        yield
        undo.pop_all()
