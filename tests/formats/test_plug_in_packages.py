"""The NF4 example and a package of kernels, installed as a user would and run in a suite."""

from pathlib import Path

import pytest
import torch

import qbench
from qbench.testing._format_checks import CHECKS
from qbench.workers.client import ForkServer
from qbench_quantizers.formats import get_format
from suite_files import FIDELITY, SPEED, stored_cells, write_suite

EXAMPLE = Path(__file__).parents[2] / "examples" / "nf4"
KERNEL = """
import qbench

@qbench.register_kernel("linear", "int8")
def {name}(x, packed, bias):
    return {factor} * qbench.linear(x, packed, bias)
"""


def test_the_example_is_one_file_of_under_60_lines():
    (source,) = EXAMPLE.glob("*.py")
    assert len(source.read_text().splitlines()) < 60


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__.removeprefix("check_"))
def test_nf4_conforms(site, check):
    check(get_format("nf4"))


@pytest.mark.parametrize("block", [64, 32])
def test_nf4_has_torchaos_levels_and_codes(site, block):
    peer = pytest.importorskip("torchao.quantization.quantize_.workflows.nf4.nf4_tensor")
    weight = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    packed, theirs = qbench.encode(weight, f"nf4:block={block}"), peer.to_nf4(weight, block)
    peaks = weight.view(-1, block).abs().amax(1, keepdim=True)
    scaled, levels = (weight.view(-1, block) / peaks).flatten(), (packed.decode().view(-1, block) / peaks).flatten()
    codes, their_codes = (
        torch.stack([pairs >> 4, pairs & 15], -1).flatten() for pairs in (packed.planes["codes"], theirs.quantized_data)
    )
    # torchao keeps four decimals of each level, so a value that close to halfway can go the other way.
    assert (levels - theirs.nf4[codes.int()]).abs().max() < 5.1e-5
    halfway = (scaled[:, None] - (theirs.nf4[1:] + theirs.nf4[:-1]) / 2).abs().amin(1) < 5.1e-5
    assert ((codes == their_codes) | halfway).all()
    assert len(codes.unique()) == 16
    assert 8 * packed.nbytes == weight.numel() * (4 + 32 / block)


@pytest.mark.slow
def test_a_suite_runs_nf4_and_measures_each_change_of_a_kernel(site, project, measured, monkeypatch):
    # The shared server was started without the plug-ins on its path.
    server = ForkServer()
    monkeypatch.setattr(server, "close", lambda: None)
    monkeypatch.setattr("qbench.execute.engine.ForkServer", lambda: server)
    info = site / "own_kernels-1.dist-info"

    def run(scheme):
        measured.clear()
        assert qbench.run(write_suite(project, FIDELITY, SPEED, schemes=[scheme])).passed
        cell = stored_cells()[f"tiny::{scheme}"]
        return {name: metric["value"] for name, metric in cell["metrics"].items()}, str(cell)

    def install_kernel(**details):
        info.mkdir(exist_ok=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: own-kernels\nVersion: 1\n")
        (info / "entry_points.txt").write_text("[qbench.kernels]\nown = own_kernels\n")
        (site / "own_kernels.py").write_text(KERNEL.format(**details))

    try:
        nf4, _ = run("nf4")
        # Four bits leave about a hundredth of a normal weight's power as error.
        assert 19 < nf4["weight_sqnr_db"] < 22
        with qbench.register_kernel("linear", "int8", lambda *_: None), pytest.warns(UserWarning, match="this process"):
            plain, cell = run("int8")
        assert 0 < plain["kl"] < nf4["kl"]
        assert "user kernel" not in cell

        install_kernel(name="faithful", factor=1)
        same, cell = run("int8")
        assert ("tiny::int8", "speed") in measured
        assert "user kernel faithful" in cell
        assert same["kl"] == plain["kl"]

        install_kernel(name="halving", factor=0.5)
        wrong, cell = run("int8")
        assert ("tiny::int8", "speed") in measured
        assert "user kernel halving" in cell
        assert wrong["kl"] > nf4["kl"]
    finally:
        ForkServer.close(server)
