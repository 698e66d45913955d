"""A language model's encoders of images stay float, unless a rule covers them."""

import qbench
from tiny_models import tiny_qwen3_vl_moe


def packed(scheme):
    return {entry.name for entry in qbench.quantize(tiny_qwen3_vl_moe(), scheme).entries if entry.format}


def test_a_plain_scheme_packs_the_language_model_alone():
    names = packed("int8")
    assert "model.language_model.layers.0.self_attn.q_proj.weight" in names
    assert not [name for name in names if "visual" in name]


def test_a_rule_packs_a_towers_matmuls_and_not_its_position_table():
    names = packed({"rules": [{"match": "*.visual", "weights": "int8"}]})
    assert {"model.visual.blocks.0.attn.qkv.weight", "model.visual.patch_embed.proj.weight"} < names
    assert "model.visual.pos_embed.weight" not in names
