"""Adapters of classifiers and embedders in suites. The reference is the library's own adapted model, never merged."""

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import qbench
from qbench.store.cache import Cache
from suite_files import VOCABULARY, language_model, tiny_tokenizer, write_suite
from workload_files import BERT, entry, save_bert, save_rows, seeded, texts

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

DISTILBERT = {"vocab_size": VOCABULARY, "dim": 64, "hidden_dim": 128, "n_layers": 2, "n_heads": 2}
BASES = {
    "bert": lambda: seeded(hf.BertForPreTraining, hf.BertConfig(**BERT)),
    "roberta": lambda: seeded(hf.RobertaForMaskedLM, hf.RobertaConfig(**BERT)),
    "distilbert": lambda: seeded(hf.DistilBertForMaskedLM, hf.DistilBertConfig(**DISTILBERT)),
    "llama": lambda: language_model(tie_word_embeddings=True, pad_token_id=None),
}


def train(model):
    torch.manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval()


def cells_of(models, schemes):
    results = qbench.run(write_suite(".", models=models, schemes=schemes))
    assert results.passed, [cell.reason for cell in results.cells]
    return results.cells


def test_a_classifiers_adapter_gives_the_labels_that_peft_gives(project):
    models, tokenizer = [], tiny_tokenizer("added")
    for name, build in BASES.items():
        build().save_pretrained(name)
        tokenizer.save_pretrained(name)
        base = hf.AutoModelForSequenceClassification.from_pretrained(name, num_labels=5)
        adapted = train(peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", target_modules="all-linear")))
        adapted.save_pretrained(f"{name}-tuned")
        labels = [int(adapted(input_ids=torch.tensor([tokenizer.encode(text)])).logits.argmax()) for text in texts()]
        assert len(set(labels)) > 1
        save_rows(f"{name}-notes", text=texts(), label=labels)
        models.append(entry(f"./{name}-tuned", "text-classification", f"'{name}-notes'"))
    cells = cells_of(models, ["baseline"])
    assert [cell.value(f"{name}-notes.acc") for name, cell in zip(BASES, cells, strict=True)] == [1] * len(BASES)


@pytest.mark.parametrize("saved_by", ["sentence-transformers", "peft"])
def test_an_embedders_adapter_goes_through_its_pooling_and_dense_layers(project, saved_by):
    save_bert("bert", hf.BertModel)
    layers = [modules.Transformer("bert"), modules.Pooling(64, "cls"), modules.Dense(64, 32), modules.Normalize()]
    SentenceTransformer(modules=layers, device="cpu").save("base", create_model_card=False)
    model = SentenceTransformer("base", device="cpu")
    settings = peft.LoraConfig(task_type="FEATURE_EXTRACTION", target_modules=["query", "value"])
    if saved_by == "peft":
        train(peft.get_peft_model(model[0].auto_model, settings)).save_pretrained("tuned")
    else:
        model.add_adapter(settings)
        train(model).save("tuned", create_model_card=False)
    expected = model.encode(texts())
    assert abs(expected - SentenceTransformer("base", device="cpu").encode(texts())).max() > 0.1

    save_rows("notes", text=texts())
    baseline, cell = cells_of([entry("./tuned", "embeddings", "'notes'")], ["int8"])
    (recorded,) = (one for one in (Cache().folder / "references").rglob("*") if one.is_file())
    np.testing.assert_allclose(np.load(recorded), expected, atol=1e-4)
    assert 0.99 < cell.value("notes.cosine") < baseline.value("notes.cosine")
