"""The fused decode step against transformers' own. Without a GPU its kernels are interpreted, and not captured."""

import copy

import pytest
import torch

from gpu_device import ON_GPU

pytest.importorskip("pydantic")
pytest.importorskip("transformers")
pytest.importorskip("triton", reason="Triton is built for Linux only")

from transformers import AutoConfig, AutoModelForCausalLM

from graph_loops import record
from qbench.backends.torch.decode import loops
from qbench.backends.torch.decode.graph_loop import CannotCaptureError, FusedLoop
from qbench_kernels.gpu import fused_step
from qbench_quantizers.dispatch import quantize
from tiny_models import tiny_config, tiny_model, token_ids

STEPS = 3
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # The interpreter's numpy, on masked values.


def lively(architecture, device, dtype=torch.float32, **overrides):
    """Its norms' gains are random too, since ones would hide a dropped norm weight."""
    model = tiny_model(architecture, initializer_range=0.1, **overrides).requires_grad_(False)
    for number, (name, parameter) in enumerate(model.named_parameters()):
        if "norm" in name:
            parameter += 0.3 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(number))
    return model.to(device, dtype)


def draw(device, dtype, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def error(found, exact):
    return float((found.double() - exact).norm() / exact.norm())


@pytest.mark.parametrize(
    ("architecture", "options"),
    [("llama", {}), ("qwen2", {}), ("qwen3", {"head_dim": 32}), ("mistral", {"sliding_window": 4})],
)
def test_it_gives_the_tokens_of_transformers_generate(device, architecture, options):
    model = lively(architecture, device, **options)
    plain, loop = copy.deepcopy(model), FusedLoop(model, token_ids().to(device), STEPS, record=record)
    ids = token_ids(seed=1).to(device)
    assert loop.name == "fused-cuda-graph"
    assert loop.run(ids, STEPS).tokens.tolist() == loops.GenerateLoop(plain).run(ids, STEPS).tokens.tolist()
    torch.testing.assert_close(model(ids).logits, plain(ids).logits)


@pytest.mark.parametrize("scheme", ["int8-w8a8", *(["int4", "q4_k_m", "fp8-w8a8", "nvfp4"] * ON_GPU)])
def test_a_packed_bfloat16_model_passes_its_checks(device, scheme):
    sizes = {"hidden_size": 512, "intermediate_size": 768} if ON_GPU else {"num_hidden_layers": 1}
    model = lively("llama", "cpu", torch.bfloat16, **sizes)
    quantize(model, scheme)
    ids = token_ids(batch=1).to(device)
    assert FusedLoop(model.to(device), ids, 2, record=record).run(ids, 2).tokens.shape == (1, 3)


def like_llama(architecture, **options):
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    shared = {
        name: getattr(tiny_config("llama"), name) for name in (*sizes, "pad_token_id", "bos_token_id", "eos_token_id")
    }
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, num_hidden_layers=1, initializer_range=0.1, **shared | options)
    return AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("architecture", "options", "cause"),
    [
        ("gpt2", {}, "its decoder also has"),
        ("gemma2", {"head_dim": 16}, "a norm is no plain RMSNorm"),
        ("phi3", {}, "a block also has"),
        ("llama", {"hidden_act": "gelu"}, "its activation function is not SiLU"),
        ("llama", {"head_dim": 24}, "its heads are not all rotated whole"),
        # These have Llama's modules, and other arithmetic.
        ("granite", {"residual_multiplier": 0.8}, "its block computes something else"),
        ("granite", {"embedding_multiplier": 2.0}, "its embedding computes something else"),
        ("granite", {"logits_scaling": 2.0}, "its head computes something else"),
        ("helium", {"head_dim": 16}, "its cache computes something else"),
    ],
)
def test_other_architectures_are_refused_with_the_cause(device, architecture, options, cause):
    model = like_llama(architecture, **options).to(device, torch.bfloat16)
    with pytest.raises(CannotCaptureError, match=cause):
        FusedLoop(model, token_ids().to(device), STEPS, record=record)


@pytest.mark.parametrize("keys", [{"kv_cache": "int8"}, {"matmuls": "int8"}], ids=str)
def test_a_quantizer_that_the_step_would_skip_is_refused(device, keys):
    model = lively("llama", "cpu")
    quantize(model, {"weights": "int8", **keys})
    with pytest.raises(CannotCaptureError, match="its attention"):
        FusedLoop(model.to(device), token_ids().to(device), STEPS, record=record)


@pytest.mark.parametrize(
    ("dtype", "group", "dim", "length", "now", "window"),
    [
        (torch.bfloat16, 4, 128, 200, 130, None),
        (torch.float16, 7, 64, 1100, 1099, 100),
        (torch.float32, 1, 16, 70, 0, None),
        (torch.float32, 17, 32, 40, 39, None),
    ],
)
def test_attention_against_float64(device, dtype, group, dim, length, now, window):
    batch, heads = 2, 2 if ON_GPU else 1
    qkv, cache = (
        draw(device, dtype, batch, heads * (group + 2) * dim),
        draw(device, dtype, 2, batch, heads, length, dim),
    )
    angles = draw(device, torch.float32, length, dim // 2).repeat(1, 2)
    cos, sin, exact = angles.cos().to(dtype), angles.sin().to(dtype), cache.to(torch.float64, copy=True)
    cache[..., now:, :] = torch.nan
    parts = qkv.split([heads * group * dim, heads * dim, heads * dim], 1)
    attend = fused_step.Attention(
        tuple(cache), torch.tensor(now, device=device), (cos, sin), fused_step.HeadNorms(), 0.1, window
    )
    found = attend(*parts)

    q, k, v = (part.double().view(batch, heads, -1, dim) for part in parts)
    q, k = (x * cos[now] + torch.cat([-x[..., dim // 2 :], x[..., : dim // 2]], -1) * sin[now] for x in (q, k))
    exact[0, :, :, now], exact[1, :, :, now] = k[:, :, 0], v[:, :, 0]
    keys, values = exact[..., max(0, now + 1 - (window or length)) : now + 1, :]
    bound = max(1e-5, torch.finfo(dtype).eps)
    assert error(found, ((q @ keys.mT * 0.1).softmax(-1) @ values).view(batch, -1)) < bound
    assert error(cache[..., : now + 1, :], exact[..., : now + 1, :]) < bound
    assert cache[..., now + 1 :, :].isnan().all()
    assert all(torch.equal(found, attend(*parts)) for _ in range(200 if ON_GPU else 1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_norm_and_swiglu_against_torch(device, dtype):
    (hidden, update), gain = draw(device, dtype, 2, 3, 1100), draw(device, dtype, 1100)
    total, bound = hidden + update, max(1e-6, torch.finfo(dtype).eps)
    found = fused_step.add_and_normalize(hidden, update, gain, 0.5)
    assert torch.equal(hidden, total)
    assert error(found, torch.rms_norm(total.double(), [1100], gain.double(), 0.5)) < bound
    gate, up = draw(device, dtype, 3, 2200).chunk(2, 1)
    assert error(fused_step.swiglu(gate, up), torch.nn.functional.silu(gate.double()) * up) < bound


def test_the_next_token_is_the_first_largest_logit(device):
    logits = -draw(device, torch.bfloat16, 4, 20001).abs() - 1
    logits[0, [20000, 8192, 9000]], logits[1, 20000], logits[2] = -0.5, -0.5, -torch.inf
    tokens, position = torch.full((4, 1), -1, device=device), torch.tensor(7, device=device)
    fused_step.advance(tokens, position, logits)
    assert (tokens[:, 0].tolist(), position.item()) == (logits.argmax(1).tolist(), 8)
