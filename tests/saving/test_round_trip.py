"""What is loaded computes what was saved, bit for bit."""

import copy
import importlib.util
import json
import pickle
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM

import qbench
from qbench import QbenchError
from qbench_quantizers.formats import format_names, get_format, needs_importance, registry
from qbench_quantizers.planning.scheme import parse_scheme
from qbench_quantizers.saving.manifest import read_manifest, saved_plan
from saved_models import NET_IDS, assert_same_state, files_in, meta_net, net, watching_floats
from suite_files import tiny_tokenizer
from tiny_models import images, picture_and_text, tiny_cnn, tiny_llama, tiny_model, tiny_qwen3_vl_moe, token_ids

EVERYTHING = {"weights": "int4", "head": "int8", "rules": [{"match": "mix", "weights": "fp8"}]}
TEXT = [token_ids(2, 16, seed) for seed in range(3)]


def through_a_folder(model, folder, *skeleton, **options):
    qbench.save(model, folder / "saved")
    return qbench.load(folder / "saved", *skeleton, **options)


def assert_same_logits(model, other):
    with torch.no_grad():
        assert torch.equal(model(token_ids()).logits, other(token_ids()).logits)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma2", "mamba", "mixtral", "gpt_oss"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_transformers_model_needs_no_skeleton(tmp_path, architecture, dtype):
    model = tiny_model(architecture).to(dtype)
    plan = qbench.quantize(model, {"weights": "int4", "head": "int8"})
    loaded = through_a_folder(model, tmp_path)
    assert (type(loaded), loaded.dtype, loaded.training, repr(loaded)) == (type(model), dtype, False, repr(model))
    assert_same_state(model, loaded)
    assert_same_logits(model, loaded)
    assert saved_plan(tmp_path / "saved") == plan
    assert read_manifest(tmp_path / "saved").scheme == parse_scheme({"weights": "int4", "head": "int8"}).to_dict()


def test_a_model_with_sub_configs_and_a_vision_tower(tmp_path):
    model = tiny_qwen3_vl_moe()
    qbench.quantize(model, "int8")
    assert torch.equal(
        through_a_folder(model, tmp_path)(**picture_and_text()).logits, model(**picture_and_text()).logits
    )


@pytest.mark.parametrize(
    "scheme",
    [
        {"weights": "int4", "method": "gptq"},
        {"weights": "int4", "method": "awq"},
        {"weights": "int4", "method": "awq:fold=never"},
        {"weights": "mxfp4", "method": "hadamard+gptq", "head": "int8"},
        {"weights": "int8", "activations": "int8:static", "method": "smoothquant"},
        {"weights": "fp8", "activations": "fp8:static", "kv_cache": "int8:static", "matmuls": "int8"},
        {"activations": "int8:static", "rules": [{"match": "*.mlp", "output": "fp8:static"}]},
    ],
    ids=str,
)
def test_what_calibration_learnt_survives(tmp_path, scheme):
    model = tiny_llama(tied=True)
    plan = qbench.quantize(model, scheme, calibration=TEXT)
    loaded = through_a_folder(model, tmp_path)
    assert_same_state(model, loaded)
    assert_same_logits(model, loaded)
    assert repr(loaded) == repr(model)
    assert saved_plan(tmp_path / "saved") == plan
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    steps = [torch.stack(one.generate(token_ids(), **options).logits) for one in (model, loaded)]
    assert torch.equal(*steps)


@pytest.mark.parametrize("name", [name for name in format_names() if name in registry.BUILT_IN])
def test_every_format(tmp_path, name):
    model, x = nn.Sequential(nn.Linear(256, 3)), torch.randn(2, 256)
    steered = needs_importance(get_format(name))
    qbench.quantize(
        model, {"weights": name, "method": "imatrix" if steered else "rtn"}, calibration=[x] if steered else None
    )
    assert torch.equal(through_a_folder(model, tmp_path, nn.Sequential(nn.Linear(256, 3, device="meta")))(x), model(x))


def test_a_plug_in_format_loads_where_it_is_installed(tmp_path, monkeypatch):
    spec = importlib.util.spec_from_file_location("nf4", Path(__file__).parents[2] / "examples/nf4/qbench_nf4.py")
    spec.loader.exec_module(plug_in := importlib.util.module_from_spec(spec))
    model, x = nn.Linear(64, 5), torch.randn(2, 64)
    with monkeypatch.context() as patch:
        patch.setitem(registry.BUILT_IN, "nf4", plug_in.NF4)
        qbench.quantize(model, "nf4")
        assert torch.equal(through_a_folder(model, tmp_path, nn.Linear(64, 5))(x), model(x))
    with pytest.raises(QbenchError, match=r'weight: unknown format "nf4".*plug-in'):
        qbench.load(tmp_path / "saved", nn.Linear(64, 5))


@pytest.mark.parametrize("skeleton", [meta_net, lambda: net(seed=1)], ids=["meta", "real"])
def test_any_module_fills_a_skeleton(tmp_path, skeleton):
    model, given = net(), skeleton()
    model.norm.weight.requires_grad_(False)
    qbench.quantize(model, EVERYTHING)
    assert through_a_folder(model, tmp_path, given) is given
    assert torch.equal(given(NET_IDS), model(NET_IDS))
    assert given.head.weight_packed is given.embed.weight_packed
    assert (given.norm.weight.requires_grad, given.norm.bias.requires_grad) == (False, True)
    assert given.state_dict().keys() == model.state_dict().keys()


def test_float_ties_stay_ties_and_are_stored_once(tmp_path):
    model = tiny_llama(tied=True)
    plan = qbench.quantize(model, "int8")
    loaded = through_a_folder(model, tmp_path)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    stored = load_file(next((tmp_path / "saved").glob("*.safetensors")))
    assert sum(one.nbytes for key, one in stored.items() if "rotary" not in key) == plan.nbytes


def test_a_channels_last_weight_keeps_its_order_in_memory(tmp_path):
    model = tiny_cnn().to(memory_format=torch.channels_last)
    qbench.quantize(model, {"weights": "int8", "rules": [{"match": "0", "weights": "keep"}]})
    loaded = through_a_folder(model, tmp_path, tiny_cnn(seed=1))
    assert loaded[0].weight.stride() == model[0].weight.stride()
    assert torch.equal(loaded(images()), model(images()))


def test_a_recurrent_layer_sees_its_loaded_weights(tmp_path):
    model, x = nn.ModuleDict({"lstm": nn.LSTM(32, 32), "out": nn.Linear(32, 4)}), torch.randn(3, 32)
    qbench.quantize(model, {"weights": "int8", "rules": [{"match": "lstm.weight_hh_l0", "weights": "int8"}]})
    with torch.device("meta"):
        skeleton = nn.ModuleDict({"lstm": nn.LSTM(32, 32), "out": nn.Linear(32, 4)})
    assert torch.equal(through_a_folder(model, tmp_path, skeleton).lstm(x)[0], model.lstm(x)[0])


def test_weights_that_a_model_rescales_itself_are_not_rescaled_twice(tmp_path):
    from transformers import RwkvConfig, RwkvForCausalLM

    model = RwkvForCausalLM(RwkvConfig(vocab_size=96, hidden_size=32, num_hidden_layers=3, rescale_every=1)).eval()
    qbench.quantize(model, "int8")
    assert_same_logits(model, through_a_folder(model, tmp_path))


def test_extra_state_survives_unless_it_needs_pickle(tmp_path):
    class Counter(nn.Linear):
        def get_extra_state(self):
            return self.kept

        def set_extra_state(self, state):
            self.restored = state

    model = Counter(32, 2)
    qbench.quantize(model, "int8")
    model.kept = {"calls": [3]}
    assert through_a_folder(model, tmp_path, Counter(32, 2)).restored == {"calls": [3]}
    model.kept = torch.arange(3)
    assert through_a_folder(model, tmp_path, Counter(32, 2)).restored.tolist() == [0, 1, 2]
    model.kept = object()
    with pytest.raises(QbenchError, match="only pickle"):
        qbench.save(model, tmp_path / "saved")


def test_generation_settings_attention_and_tokenizer_survive(tmp_path):
    model = tiny_llama()
    model.set_attn_implementation("eager")
    model.generation_config.update(max_new_tokens=3, repetition_penalty=1.5)
    qbench.quantize(model, "int8")
    qbench.save(model, tmp_path, tokenizer=tiny_tokenizer())
    loaded = qbench.load(tmp_path)
    assert (loaded.config._attn_implementation, loaded.generation_config.repetition_penalty) == ("eager", 1.5)
    assert torch.equal(loaded.generate(token_ids()), model.generate(token_ids()))
    assert AutoTokenizer.from_pretrained(tmp_path)("some text").input_ids == tiny_tokenizer()("some text").input_ids
    (tmp_path / "generation_config.json").write_text(json.dumps({"max_new_tokens": 1}))
    assert qbench.load(tmp_path).generate(token_ids()).shape == (2, 8)


def test_loading_makes_no_float_tensor_of_a_weights_size(tmp_path):
    model = tiny_model("mixtral")
    qbench.quantize(model, {"weights": "int4", "head": "int8"})
    qbench.save(model, tmp_path)
    with watching_floats() as seen:
        qbench.load(tmp_path)
    router = 8 * 64
    assert max(seen.sizes) == router


def test_a_loaded_model_is_an_ordinary_quantized_one(tmp_path):
    model = tiny_llama(tied=True)
    qbench.quantize(model, {"weights": "q4_0", "head": "q8_0"})
    loaded = through_a_folder(model, tmp_path)
    loaded.tie_weights()
    assert_same_logits(model, copy.deepcopy(loaded))
    assert_same_logits(model, pickle.loads(pickle.dumps(loaded)))
    qbench.save(loaded, tmp_path / "again")
    assert files_in(tmp_path / "again") == files_in(tmp_path / "saved")
    with pytest.raises(QbenchError, match=r"qbench\.save"):
        loaded.save_pretrained(tmp_path / "stock")


@pytest.mark.parametrize("loader", [AutoModelForCausalLM, LlamaForCausalLM])
def test_stock_transformers_refuses_the_folder(tmp_path, loader):
    model = tiny_llama()
    qbench.quantize(model, "int8")
    qbench.save(model, tmp_path)
    with pytest.raises(OSError, match=r"model\.safetensors"):
        loader.from_pretrained(tmp_path)


def test_dtype_casts_what_stays_float_but_not_rotary_frequencies(tmp_path):
    model = tiny_llama()
    qbench.quantize(model, "int8")
    loaded = through_a_folder(model, tmp_path, dtype="bfloat16")
    assert {parameter.dtype for parameter in loaded.parameters()} == {torch.bfloat16}
    assert torch.equal(loaded.model.rotary_emb.inv_freq, model.model.rotary_emb.inv_freq)
    torch.testing.assert_close(loaded(token_ids()).logits.float(), model(token_ids()).logits, atol=0.02, rtol=0)


def test_a_part_that_was_quantized_alone_and_a_compiled_wrapper(tmp_path):
    model = tiny_llama()
    qbench.quantize(model.model.layers[1], "int4")
    assert_same_logits(model, through_a_folder(torch.compile(model, backend="eager"), tmp_path))
    assert read_manifest(tmp_path / "saved").scheme is None
    assert sum(entry.format == "int4" for entry in saved_plan(tmp_path / "saved").entries) == 7


def test_a_large_model_is_split_over_files(tmp_path, monkeypatch):
    monkeypatch.setattr("qbench_quantizers.checkpoint.tensors.SHARD_BYTES", 30_000)
    model = tiny_llama()
    qbench.quantize(model, "int8")
    assert_same_logits(model, through_a_folder(model, tmp_path))
    assert len(list(tmp_path.glob("saved/*.safetensors"))) > 3


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    widths=st.lists(st.sampled_from([1, 7, 32, 33, 64]), min_size=2, max_size=4),
    name=st.sampled_from(["int8", "int3", "fp8:scale=tensor", "mx4", "q8_0"]),
    dtype=st.sampled_from([torch.float64, torch.float32, torch.float16, torch.bfloat16]),
    bias=st.booleans(),
)
def test_any_stack_of_layers(widths, name, dtype, bias):
    def build():
        return nn.Sequential(*(nn.Linear(*pair, bias) for pair in zip([64, *widths], widths, strict=False)))

    model, x = build().to(dtype), torch.randn(3, 64).to(dtype)
    qbench.quantize(model, name)
    with tempfile.TemporaryDirectory() as folder:
        assert torch.equal(through_a_folder(model, Path(folder), build())(x), model(x))


class TestCalibrationAlone:
    SCHEME = {"weights": "int8", "activations": "int8:static", "kv_cache": "fp8:static"}  # noqa: RUF012

    @pytest.fixture
    def calibrated(self, tmp_path):
        model = tiny_llama()
        qbench.quantize(model, self.SCHEME, calibration=TEXT)
        qbench.save(model, tmp_path, only="calibration")
        return model

    def test_it_calibrates_a_model_with_the_same_scheme(self, tmp_path, calibrated):
        fresh = tiny_llama()
        qbench.quantize(fresh, self.SCHEME)
        with pytest.raises(QbenchError, match="calibrat"):
            fresh(token_ids())
        assert qbench.load(tmp_path, model=fresh) is fresh
        assert_same_logits(calibrated, fresh)
        assert all(one.numel() <= 2 for one in load_file(next(tmp_path.glob("*.safetensors"))).values())

    @pytest.mark.parametrize("scheme", [{"activations": "fp8:static"}, {"kv_cache": "keep"}, {"weights": "int4"}])
    def test_another_scheme_is_refused(self, tmp_path, calibrated, scheme):
        other = tiny_llama()
        qbench.quantize(other, self.SCHEME | scheme)
        with pytest.raises(QbenchError, match="calibrated under the scheme"):
            qbench.load(tmp_path, model=other)

    def test_it_needs_a_model_and_a_model_needs_ranges(self, tmp_path, calibrated):
        with pytest.raises(QbenchError, match="calibration alone"):
            qbench.load(tmp_path)
        with pytest.raises(QbenchError, match="quantizer"):
            qbench.load(tmp_path, model=tiny_llama())
        with pytest.raises(QbenchError, match="no calibrated ranges"):
            qbench.save(tiny_llama(), tmp_path / "none", only="calibration")

    def test_an_uncalibrated_model_is_still_refused_after_loading(self, tmp_path):
        model = tiny_llama()
        qbench.quantize(model, self.SCHEME)
        with pytest.raises(QbenchError, match="calibrat"):
            through_a_folder(model, tmp_path)(token_ids())
