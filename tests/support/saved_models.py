"""Models that exercise every part of a saved folder, and ways to compare them."""

import json
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from qbench_quantizers.saving.manifest import checksum


class Net(nn.Module):
    """Ties, a layer that is used twice, a convolution, a bare parameter, and tensors that no state_dict holds."""

    def __init__(self, width=32):
        super().__init__()
        self.embed = nn.Embedding(12, width)
        self.conv = nn.Conv1d(width, width, 1)
        self.first = self.again = nn.Linear(width, width)
        self.norm = nn.BatchNorm1d(width)
        self.mix = nn.Parameter(torch.randn(width, width) / width**0.5)
        self.head = nn.Linear(width, 12, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("phases", torch.polar(torch.ones(width), torch.rand(width)), persistent=False)
        self.offset = torch.randn(width)

    def forward(self, ids):
        x = self.norm(self.conv(self.embed(ids).mT)).mT
        x = self.again(torch.tanh(self.first(x * self.phases.real + self.offset)))
        return self.head(x @ self.mix)


NET_IDS = torch.tensor([[1, 5, 7, 11], [0, 2, 3, 9]])


def net(seed=0, **options):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = Net(**options)
        model(NET_IDS)  # moves the norm's running statistics
    return model.eval()


def meta_net(**options):
    with torch.device("meta"):
        return Net(**options)


def assert_same_state(model, other):
    states = [dict(one.state_dict()) | dict(one.named_buffers()) for one in (model, other)]
    assert states[0].keys() == states[1].keys()
    for name, tensor in states[0].items():
        assert tensor.dtype == states[1][name].dtype, name
        assert torch.equal(tensor, states[1][name]), name


def rewrite_manifest(folder, change):
    """As another writer of the format would: the checksum is right."""
    body = json.loads((folder / "qbench.json").read_text())
    del body["checksum"]
    change(body)
    (folder / "qbench.json").write_text(json.dumps({**body, "checksum": checksum(body)}))


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextmanager
def watching_floats():
    """Records the sizes of the real float tensors that torch makes, and the most elements that were alive at once."""
    seen = SimpleNamespace(sizes=[], peak=0)
    alive = {}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            for tensor in tree_leaves((args, result)):
                if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.is_floating_point() and not tensor.is_meta:
                    seen.sizes.append(tensor.numel())
                    storage = torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())
                    alive[storage] = max(tensor.numel(), alive.get(storage, 0))
            seen.peak = max(seen.peak, sum(size for storage, size in alive.items() if not storage.expired()))
            return result

    with Watch():
        yield seen
