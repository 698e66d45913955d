"""Token sequences merged into a tree, in which a prefix that several of them share appears once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = tuple[int, ...]
Nodes = NDArray[np.int64]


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


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((depth for depth, (old, new) in pairs if old != new), min(len(one), len(other)))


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
