"""Checkpoints of sentence-transformers, beside that library's own embeddings."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer, SimilarityFunction
from sentence_transformers.sentence_transformer import modules

import qbench
from qbench.artifacts.models import ModelRef
from qbench.backends.onnxruntime.files import write_file
from qbench.backends.onnxruntime.model import OnnxModel
from qbench.backends.torch.loading.modules import WorkloadModule
from qbench.protocols.inputs import LoadOptions
from qbench.workloads.built_in import Embeddings
from qbench.workloads.items import passes
from qbench_kernels.errors import QbenchError
from suite_files import tiny_tokenizer, write_suite
from workload_files import entry, save_bert, save_rows, save_t5, texts

TEXTS = [*texts(7), "LONG " * 80, "  spaces around it \n"]


def save_sentence_model(pooling="mean", layers=(), include_prompt=True, encoder="bert", **options):
    save_t5(encoder) if encoder == "t5" else save_bert(encoder, hf.BertModel)
    pooled = modules.Pooling(64, pooling, include_prompt)
    model = SentenceTransformer(modules=[modules.Transformer(encoder), pooled, *layers], device="cpu", **options)
    model.save("sentences", create_model_card=False)


def dense_layers():
    torch.manual_seed(1)
    norm = modules.LayerNorm(32)
    norm.norm.weight.data.normal_()
    last = modules.Dense(32, 24, bias=False, activation_function=torch.nn.Identity(), use_residual=True)
    return [modules.Dense(64, 32), norm, modules.Dropout(), last, modules.Normalize()]


def embeddings(workload="embeddings"):
    ref = ModelRef("sentences", "./sentences", Path("sentences"), workload=workload)
    model = WorkloadModule(LoadOptions(ref, ref.folder, None, "cpu", False, None, None))
    feeds = map(model.processor.tokens, TEXTS)
    return passes.vectors_of(model.run, Embeddings(), feeds, len(TEXTS), None, lambda _: None)


def theirs(items=TEXTS):
    return SentenceTransformer("sentences", device="cpu").encode(items)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_gives_the_librarys_embeddings(project, include_prompt):
    prompt = {"prompts": {"query": "Find this:"}, "default_prompt_name": "query"}
    save_sentence_model(modules.Pooling.POOLING_MODES, include_prompt=include_prompt, **prompt)
    np.testing.assert_allclose(embeddings(), theirs(), atol=1e-4)


@pytest.mark.parametrize("encoder", ["bert", "t5"])
def test_dense_layers_normalization_and_truncation_give_the_librarys_embeddings(project, encoder):
    save_sentence_model("cls", dense_layers(), encoder=encoder, truncate_dim=20)
    np.testing.assert_allclose(embeddings(), theirs(), atol=1e-5)


def test_an_older_checkpoints_settings_are_read(project):
    save_sentence_model(layers=[modules.Normalize()])
    shutil.rmtree("sentences/2_Normalize")
    switches = {"word_embedding_dimension": 64, "pooling_mode_max_tokens": True, "pooling_mode_cls_token": True}
    Path("sentences/1_Pooling/config.json").write_text(json.dumps(switches | {"pooling_mode_mean_tokens": False}))
    Path("sentences/sentence_bert_config.json").write_text('{"max_seq_length": 9, "do_lower_case": true}')
    np.testing.assert_allclose(embeddings(), theirs(), atol=1e-5)
    first = theirs()[:, :64] / np.linalg.norm(theirs()[:, :64], axis=1, keepdims=True)
    np.testing.assert_allclose(embeddings("embeddings:pooling=cls"), first, atol=1e-5)


def test_a_module_that_cannot_be_run_is_refused_by_name(project):
    save_sentence_model()
    listed = json.loads(Path("sentences/modules.json").read_text())
    Path("sentences/modules.json").write_text(json.dumps([*listed, {"path": "2_Own", "type": "own.Dense"}]))
    with pytest.raises(QbenchError, match=r"cannot run own\.Dense"):
        embeddings()


@pytest.mark.parametrize("similarity", ["cosine", "dot", "euclidean", "manhattan"])
def test_neighbours_go_by_the_checkpoints_similarity(similarity):
    floats = np.random.default_rng(0).lognormal(size=(30, 4)).astype(np.float32)
    both, workload = (floats + np.roll(floats, 1, 0) / 3, floats), Embeddings(neighbours=3)
    workload.similarity, similar = similarity, SimilarityFunction.to_similarity_fn(similarity)
    own, other = (similar(one, one).fill_diagonal_(-torch.inf).topk(3).indices.tolist() for one in both)
    expected = [len({*first} & {*second}) / 3 for first, second in zip(own, other, strict=True)]
    assert workload.score(*both, None)["neighbours"].tolist() == pytest.approx(expected)


@pytest.mark.slow
def test_the_dense_layers_are_counted_packed_calibrated_and_exported(project, cli):
    save_sentence_model("cls", dense_layers())
    save_rows("notes", text=texts())
    save_rows("notes", "train", text=texts(60)[40:])
    tables = "[scheme.ort]\nweights = 'int3'\nruntime = 'onnxruntime'\n[scheme.own]\nweights = 'int3'\n"
    tables += "[scheme.gptq]\nweights = 'int3'\nmethod = 'gptq'\n"
    suite = write_suite(
        ".", tables, models=[entry("./sentences", "embeddings", "'notes'")], schemes=["own", "ort", "gptq"]
    )
    results = qbench.run(suite)
    assert results.passed, [cell.reason for cell in results.cells]
    baseline, own, ort, _ = results.cells
    parameters = SentenceTransformer("sentences", device="cpu").named_parameters()
    assert baseline.value("weight_bytes") == sum(one.nbytes for name, one in parameters if "pooler" not in name)

    assert cli("export", "sentences", "suite.toml::ort", "--to", "onnx", "-o", "out.onnx").code == 0
    batch = tiny_tokenizer("added")(texts(), padding=True, return_tensors="np")
    feed = {name: batch[name] for name in ("input_ids", "attention_mask")}
    (exported,) = onnxruntime.InferenceSession("out.onnx").run(["sentence_embedding"], feed)
    cosine = (exported * theirs(texts())).sum(1).mean()
    assert [own.value("notes.cosine"), ort.value("notes.cosine")] == pytest.approx([cosine, cosine], abs=1e-4)
    assert cosine < 0.999

    Path("sentences/1_Pooling/config.json").write_text('{"embedding_dimension": 64, "pooling_mode": "max"}')
    assert qbench.run(suite, keyword="own").cells[1].value("notes.cosine") != own.value("notes.cosine")


def test_an_onnx_files_token_states_go_through_its_processors_modules(project):
    save_sentence_model("cls", dense_layers())
    ref = ModelRef("bert", "./bert", Path("bert"), workload="embeddings")
    setup = LoadOptions(ref, ref.folder, None, "cpu", False, None, None)
    write_file(setup, Embeddings(), None, Path("states.onnx"))
    setup = setup._replace(ref=replace(ref, file="states.onnx"), folder=Path(), processor=Path("sentences"))
    model = OnnxModel(setup.file, setup)
    np.testing.assert_allclose(model.forward(model.processor.tokens(TEXTS[0])), theirs(TEXTS[:1]), atol=1e-5)
