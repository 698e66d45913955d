"""Merges a peft adapter, such as LoRA, into its base model's weights, and saves them as a plain checkpoint."""

import dataclasses
import json
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from qbench_quantizers.checkpoint import files, models
from qbench_quantizers.checkpoint.files import ADAPTER_CONFIG, CONFIG, WEIGHTS, read_table
from qbench_quantizers.checkpoint.tensors import Stored, float_tensors, read_header, read_tensors, stored_dtype
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.compat.model_building import meta_model

_PREFIX = "base_model.model."  # peft's, before the base model's own names
_TASK_CLASSES = {
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "SEQ_2_SEQ_LM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
}
_CLASSIFIERS = ("classifier.out_proj.weight", "classifier.weight", "classifier.1.weight", "score.weight")
_SIDE_SHARD = "model-side.safetensors"
_MERGE_IT = "Merge it yourself with peft, and name the merged model."


def merge_adapter(adapter: Path, base: Path, out: Path, trust_remote_code: bool) -> None:
    """Write the merged config and weights to `out`, in the base's dtype. `base` has no adapter in its folder."""
    from peft import PeftModel

    settings = _settings(adapter)
    tensors = {name.removeprefix(_PREFIX): one for name, one in read_header(files.adapter_weights(adapter)).items()}
    with at("the adapter's base model"):
        model = _base_model(adapter, base, settings, tensors, trust_remote_code)
    side, head = models.left_out(model), model.get_output_embeddings()
    is_tied = head is not None and head.weight is model.get_input_embeddings().weight
    try:
        with warnings.catch_warnings(action="ignore"):
            options = {"config": settings, "torch_device": "cpu", "strict_adapter_check": "error"}
            adapted = PeftModel.from_pretrained(model, str(adapter), **options)
            if is_tied:  # or a change to one of the two would be merged into both
                head.weight = torch.nn.Parameter(head.weight.detach().clone())
            model = adapted.merge_and_unload(safe_merge=True)
    except MemoryError:
        raise
    except Exception as error:  # peft raises many kinds
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise QbenchError(
            f"peft cannot merge the adapter: {cause}. Check that {ADAPTER_CONFIG} was saved with these weights, and "
            "names their base model."
        ) from None
    if is_tied:
        _tie_if_equal(model)
    model.save_pretrained(out)
    if not tensors.keys() & _CLASSIFIERS:  # which takes the place of the base's head
        _copy_side_tensors([name for name in side if models.side_module(model, name)], base, out)


def _settings(adapter: Path) -> Any:
    """Return peft's config of the adapter. Refuse an adapter that cannot be merged into weights."""
    from peft import PEFT_TYPE_TO_CONFIG_MAPPING

    table = read_table(adapter / ADAPTER_CONFIG)
    if (kind := PEFT_TYPE_TO_CONFIG_MAPPING.get(str(table.get("peft_type")))) is None:
        raise QbenchError(f'{ADAPTER_CONFIG}: peft has no adapter of type "{table.get("peft_type")}". Upgrade peft.')
    known = {field.name for field in dataclasses.fields(kind)}
    # peft would pass over a setting that it does not know, and so compute something else.
    if unknown := next((key for key, value in table.items() if value and key not in known), None):
        raise QbenchError(f"{ADAPTER_CONFIG}: peft does not know the setting {unknown}. Upgrade peft, or remove it.")
    if table.get("megatron_config"):  # it names a module to import
        raise QbenchError(f"{ADAPTER_CONFIG}: the adapter needs Megatron. {_MERGE_IT}")
    if table.get("layer_replication"):
        raise QbenchError(
            f"{ADAPTER_CONFIG}: layer_replication shares weights between layers, so none can be merged into. "
            "Save the larger model as a plain checkpoint, and name that."
        )
    with models.refusing(f"{ADAPTER_CONFIG} cannot be read"), warnings.catch_warnings(action="ignore"):
        settings = kind.from_pretrained(str(adapter))
    if settings.is_prompt_learning or settings.is_adaption_prompt or table.get("alora_invocation_tokens"):
        raise QbenchError(
            f"the adapter ({table['peft_type']}) acts on prompts, so no weights can stand for it. Name its base model."
        )
    return settings


def _base_model(adapter: Path, base: Path, settings: Any, tensors: Mapping[str, Stored], trust: bool) -> Any:
    """Load the base model as the adapter was trained on it: in that class, with that many labels and tokens."""
    config, stored = models.read_config(base, trust), float_tensors(base)
    dtype = stored_dtype(stored) or torch.float32
    if classifier := next((tensors[name] for name in _CLASSIFIERS if name in tensors), None):
        config.num_labels = classifier.shape[0]
        own = read_table(adapter / CONFIG) if (adapter / CONFIG).is_file() else {}
        config.problem_type = own.get("problem_type", config.problem_type)
        if len(own.get("id2label") or ()) == config.num_labels:
            config.id2label = {int(index): label for index, label in own["id2label"].items()}
            config.label2id = {label: index for index, label in config.id2label.items()}
    kind = _trained_class(base, config, settings, tensors, trust)
    # A new head comes from the adapter. No figure passes through a bare encoder's pooler.
    has_no_pooler = not any("pooler." in name for name in stored) and classifier is None
    optional = (*tensors, *["pooler."] * has_no_pooler)
    model = models.read_model(kind, base, optional=optional, config=config, dtype=dtype, trust_remote_code=trust)
    if has_no_pooler and getattr(model, "pooler", None) is not None:
        model.pooler = None
    for path, module in model.named_modules():
        if isinstance(module, torch.nn.Embedding) and module is model.get_input_embeddings():
            saved = tensors.get(f"{path}.weight") or tensors.get(f"{path}.base_layer.weight")
            if saved is not None and saved.shape[0] != module.num_embeddings:
                model.resize_token_embeddings(saved.shape[0], mean_resizing=False)
            break
    return model


def _trained_class(base: Path, config: Any, settings: Any, names: Collection[str], trust: bool) -> Any:
    """Return the model class in which the most of the adapter's tensors find their modules."""
    import transformers

    with models.refusing(f"no model can be built from its {CONFIG}"):
        kinds = [models.saved_class(base, config, trust)]
    for name in filter(None, (_TASK_CLASSES.get(settings.task_type), "MODEL_MAPPING")):
        if type(config) in (mapping := getattr(transformers, name)) and isinstance(mapping[type(config)], type):
            kinds.append(mapping[type(config)])
    named = getattr(transformers, str((settings.auto_mapping or {}).get("base_model_class")), None)
    if isinstance(named, type) and getattr(named, "config_class", None) is type(config):
        kinds.append(named)

    def fit(kind: Any) -> int:
        is_text_only = kind.config_class is not type(config) and kind.config_class is type(config.get_text_config())
        skeleton = meta_model(kind, config.get_text_config() if is_text_only else config, torch.float32)
        return sum(models.depth_in(skeleton, name.split(".")) for name in names)

    return max(dict.fromkeys(kinds), key=fit)


def _tie_if_equal(model: Any) -> None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if is_tied := torch.equal(embedding.weight, head.weight):
        head.weight = embedding.weight
    elif model.config.is_encoder_decoder:  # the same setting ties the encoder's table and the decoder's
        raise QbenchError(f"the adapter changes only one of the model's tied embeddings. {_MERGE_IT}")
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied


def _copy_side_tensors(names: Collection[str], base: Path, out: Path) -> None:
    """Adds a shard of the base's tensors that transformers does not load, such as those of an extra predictor."""
    tensors = {name: one.clone() for name, one in read_tensors(base, names)} if names else {}
    if not tensors:
        return
    shards = files.weight_files(out)
    if shards == [out / WEIGHTS[0]]:  # transformers would read it alone
        shards = [shards[0].rename(out / "model-main.safetensors")]
    save_file(tensors, out / _SIDE_SHARD, {"format": "pt"})
    index = {name: path.name for path in (*shards, out / _SIDE_SHARD) for name in read_header(path)}
    (out / WEIGHTS[1]).write_text(json.dumps({"metadata": {}, "weight_map": index}), encoding="utf-8")
