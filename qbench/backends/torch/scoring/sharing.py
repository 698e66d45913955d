"""Runs a prefix tree through a model, each node once, and checks that the model can be run so.

A pass holds several branches side by side. A mask lets each token see only its ancestors, position ids give it its
depth, and ancestors from earlier passes come from the key-value cache. A model may ignore any of the three, or carry
state from token to token. So the sequences most likely to show that are also run alone, and compared.
"""

import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import DynamicCache

from qbench.backends.torch.scoring.logits import differ_only_by_rounding, logits_at, next_logits
from qbench.system.errors import ran_out
from qbench.workloads.text.tokens import common_length

Ids = tuple[int, ...]
Nodes = NDArray[np.int64]
# Attention within a pass is quadratic, so a pass is only as long as it takes to keep the matmuls busy.
_CPU_CHUNK_TOKENS, _GPU_CHUNK_TOKENS = 384, 2048


class Chunk(NamedTuple):
    """The nodes of one forward pass."""

    earlier: Nodes  # their ancestors from earlier passes, root first
    own: Nodes


@dataclass(frozen=True)
class PrefixTree:
    """Sequences whose shared prefixes appear once. Nodes are depth first: i's subtree runs from i to `ends[i]`."""

    tokens: Nodes
    depths: Nodes  # a node's position in its sequences
    ends: Nodes
    tails: dict[Ids, list[int]]  # sequence -> its last nodes

    def path(self, node: int) -> Nodes:
        """The nodes from the root down to this one."""
        return np.flatnonzero(self.ends[: node + 1] > node)

    def sees(self, queries: Nodes, keys: Nodes) -> NDArray[np.bool_]:
        """[queries, keys]: whether the key is the query or one of its ancestors."""
        return (keys <= queries[:, None]) & (queries[:, None] < self.ends[keys])

    def chunks(self, size: int, max_keys: int) -> Iterator[Chunk]:
        start, keys = 0, np.arange(0)
        while start < len(self.tokens):
            earlier = keys[self.ends[keys] > start]
            own = np.arange(start, min(start + min(size, max_keys - len(earlier)), len(self.tokens)))
            yield Chunk(earlier, own)
            start, keys = start + len(own), np.concatenate([earlier, own])


def merge(sequences: Iterable[tuple[Ids, int]]) -> PrefixTree:
    """The tree of distinct sequences, each given with how many of its last nodes to note in `tails`."""
    tokens: list[int] = []
    depths: list[int] = []
    ends: list[int] = []
    path: list[int] = []
    tails = {}
    previous: Ids = ()
    for ids, tail in [*sorted(sequences), ((), 0)]:  # the empty one closes the last subtrees
        common = common_length(previous, ids)
        for node in path[common:]:
            ends[node] = len(tokens)
        path[common:] = range(len(tokens), len(tokens) + len(ids) - common)
        tokens += ids[common:]
        depths += range(common, len(ids))
        ends += [0] * (len(ids) - common)
        tails[ids], previous = path[len(ids) - tail :], ids
    return PrefixTree(np.array(tokens), np.array(depths), np.array(ends), tails)


class CannotShareError(Exception):
    """The model gives other logits in a tree than for a sequence alone."""


class SharedRun:
    def __init__(self, model: Any, tree: PrefixTree, max_length: int) -> None:
        self._model, self._tree = model, tree
        self._arguments = inspect.signature(model.forward).parameters
        self._wanted = np.zeros(len(tree.tokens), dtype=bool)
        self._wanted[[node for tail in tree.tails.values() for node in tail]] = True
        size = _CPU_CHUNK_TOKENS if model.device.type == "cpu" else _GPU_CHUNK_TOKENS
        # Some models slice a causal mask of their own, which is only `max_length` wide.
        self._chunks = list(tree.chunks(size, max_keys=max_length))
        self._witnesses = self._choose_witnesses()

    @property
    def cost(self) -> int:
        """The tokens that will be run, the check included."""
        return len(self._tree.tokens) + sum(int(self._tree.depths[node]) + 1 for node in self._witnesses)

    def __iter__(self) -> Iterator[tuple[Nodes, torch.Tensor]]:
        """For each pass, its wanted nodes and their logits. They hold only if no CannotShareError follows."""
        if "position_ids" not in self._arguments:
            raise CannotShareError("it takes no position ids")
        cache, cached = DynamicCache(), np.arange(0)
        for chunk in self._chunks:
            wanted = self._wanted[chunk.own]
            wanted[-1] |= not wanted.any()  # not every head takes an empty input
            try:
                _keep(cache, np.searchsorted(cached, chunk.earlier), len(cached))
                logits = self._forward(chunk, wanted, cache)
            except Exception as error:  # a model that wants another mask or cache can fail in any way
                if ran_out(error):  # scores must not depend on what else the device holds
                    raise
                raise CannotShareError(f"{type(error).__name__}: {error}") from error
            nodes, cached = chunk.own[wanted], np.concatenate(chunk)
            for node in self._witnesses.intersection(nodes.tolist()):
                alone = next_logits(self._model, self._tree.tokens[self._tree.path(node)].tolist())
                if not differ_only_by_rounding(alone, logits[int(np.searchsorted(nodes, node))], self._model.dtype):
                    raise CannotShareError("its logits differ")
            yield nodes, logits

    def _forward(self, chunk: Chunk, wanted: Any, cache: Any) -> torch.Tensor:
        def batch(array: Any) -> torch.Tensor:
            return torch.from_numpy(array)[None].to(self._model.device)

        hidden = ~batch(self._tree.sees(chunk.own, np.concatenate(chunk)))[None]  # [1, 1, queries, keys]
        mask = torch.zeros_like(hidden, dtype=self._model.dtype)
        return logits_at(
            self._model,
            batch(self._tree.tokens[chunk.own]),
            batch(wanted),
            attention_mask=mask.masked_fill_(hidden, torch.finfo(mask.dtype).min),
            position_ids=batch(self._tree.depths[chunk.own]),
            use_cache=True,
            **{"cache" if "cache" in self._arguments else "past_key_values": cache},  # transformers is renaming it
        )

    def _choose_witnesses(self) -> set[int]:
        """For each way in which sharing can go wrong, the wanted node that it would hit hardest."""
        depths = self._tree.depths
        roots = np.maximum.accumulate(np.where(depths == 0, np.arange(len(depths)), 0))
        worst: dict[str, tuple[int, int]] = {}
        for earlier, own in self._chunks:
            nodes = own[self._wanted[own]]
            if not len(nodes):
                continue
            keys = np.concatenate([earlier, own])
            slots = np.searchsorted(keys, nodes)
            exposures = {
                "windows over positions": depths[nodes],
                "windows or biases over slots": slots - np.searchsorted(keys, roots[nodes]),
                "a cache that is not read": depths[nodes] * (roots[nodes] < own[0]),
                "rope scaled by the longest neighbour": depths[own].max() * len(depths) - depths[nodes],
            }
            if "other branches" not in worst:  # the commonest fault is looked for in the first pass that can show it
                exposures["other branches"] = slots - depths[nodes]
            for risk, exposure in exposures.items():
                if exposure.max() > worst.get(risk, (0, 0))[0]:
                    worst[risk] = int(exposure.max()), int(nodes[exposure.argmax()])
        return {node for _, node in worst.values()}


def _keep(cache: Any, slots: Nodes, length: int) -> None:
    """Drops all but `slots` of the `length` tokens in the cache."""
    for layer in cache.layers:
        if layer.keys.shape[-2] != length:
            raise ValueError("a layer does not cache every token")
        if len(slots) < length:
            index = torch.from_numpy(slots).to(layer.keys.device)
            layer.keys, layer.values = layer.keys.index_select(-2, index), layer.values.index_select(-2, index)
