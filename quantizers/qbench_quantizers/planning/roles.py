"""What a parameter does in a model, and what llama.cpp would call it."""

import math
import re
from dataclasses import dataclass
from enum import StrEnum

from qbench_quantizers.forms import Form, Kind
from qbench_quantizers.planning.matching import Location


class Role(StrEnum):
    """The matmul roles are spelt as in GGUF."""

    ATTN_Q = "attn_q"
    ATTN_K = "attn_k"
    ATTN_V = "attn_v"
    ATTN_QKV = "attn_qkv"
    ATTN_OUTPUT = "attn_output"
    FFN_GATE = "ffn_gate"
    FFN_UP = "ffn_up"
    FFN_DOWN = "ffn_down"
    SSM_IN = "ssm_in"
    SSM_X = "ssm_x"
    SSM_DT = "ssm_dt"
    SSM_OUT = "ssm_out"
    MATMUL = "matmul"  # any other weight that is known to be multiplied by
    HEAD = "head"  # with the token embedding, when they are tied
    EMBEDDING = "embedding"
    POSITION_EMBEDDING = "position_embedding"
    LOOKUP = "lookup"  # an embedding of anything but tokens and positions
    ROUTER = "router"
    EXPERTS = "experts"
    CONVOLUTION = "convolution"
    SHORT_CONVOLUTION = "short_convolution"  # depthwise along a language model's tokens, as in Mamba
    TOWER = "tower"  # a weight of an encoder of images or sound beside a language model, or of its projector
    NORM = "norm"
    BIAS = "bias"
    OTHER = "other"


@dataclass(frozen=True)
class ParameterInfo:
    """All that planning needs to know about one unique parameter."""

    locations: tuple[Location, ...]
    shape: tuple[int, ...]
    dtype: str
    itemsize: int
    role: Role
    kind: Kind
    form: Form
    layer: int | None = None
    functional: bool = False  # a bare matrix that a user's own forward is seen to multiply by
    obstacle: str | None = None  # why no scheme can pack it

    @property
    def name(self) -> str:
        return self.locations[0].name

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def out_by_in(self) -> tuple[int, ...]:
        """The shape that is packed: [out, in], or [matrices, out, in]."""
        return self.form.packed_shape

    @property
    def has_inputs(self) -> bool:
        """Whether it is known to multiply inputs, which can then be quantized."""
        if self.obstacle or (self.kind == Kind.BARE and not self.functional) or self.role == Role.SHORT_CONVOLUTION:
            return False
        return any("Embedding" not in place.classes[-1] for place in self.locations)


_ATTENTION = r"(.*\.)?(self_attn|self_attention|attention|attn|mixer|temporal_block)\."
_FEED_FORWARD = r"(.*\.)?(\w*mlp\w*|ffn|feed_forward|mixer|shared_experts?|experts\.\w+)\."
_STATE_SPACE = r"(mixer|mamba)\."

# Each is a full match on a module's name within its layer, such as "self_attn.v_proj".
_MATMUL_NAMES = {
    Role.ATTN_Q: _ATTENTION + r"(q_proj|self\.query|wq)",
    Role.ATTN_K: _ATTENTION + r"(k_proj|self\.key|wk)",
    Role.ATTN_V: _ATTENTION + r"(v_proj|self\.value|wv)",
    Role.ATTN_QKV: _ATTENTION + r"(c_attn|qkv_proj|query_key_value|Wqkv|wqkv)|linear_attn\.in_proj_qkvz?",
    Role.SSM_IN: _STATE_SPACE + "in_proj",
    Role.SSM_X: _STATE_SPACE + "x_proj",
    Role.SSM_DT: _STATE_SPACE + "dt_proj",
    Role.SSM_OUT: _STATE_SPACE + r"out_proj|linear_attn\.out_proj",
    Role.ATTN_OUTPUT: _ATTENTION + r"(o_proj|out_proj|c_proj|dense|output\.dense|wo|Wo)",
    Role.FFN_GATE: _FEED_FORWARD + "(gate_proj|w1)",
    Role.FFN_UP: _FEED_FORWARD
    + r"(up_proj|gate_up_proj|c_fc|fc_in|fc1|dense_h_to_4h|w3|input_linear|Wi)|fc1|intermediate\.dense",
    Role.FFN_DOWN: _FEED_FORWARD + r"(down_proj|c_proj|fc_out|fc2|dense_4h_to_h|w2|output_linear|Wo)|fc2|output\.dense",
}
# A file has the gate and the up projection apart, and every mix gives the two the same type.
_EXPERT_NAMES = {
    Role.FFN_UP: r".*\.(gate_up_proj|up_proj|(mlp|block_sparse_moe)\.input_linear\.weight)",
    Role.FFN_DOWN: r".*\.(down_proj|(mlp|block_sparse_moe)\.output_linear\.weight)",
}
_LAYER_INDEX = re.compile(r"(?:^|\.)(\d+)\.")


def split_at_layer(name: str) -> tuple[str, int, str] | None:
    """The stack, the index and the rest: "model.layers", 3 and "mlp.up_proj.weight", say."""
    found = _LAYER_INDEX.search(name)
    return (name[: found.start()], int(found[1]), name[found.end() :]) if found else None


def matmul_role(name_within_layer: str) -> Role:
    module = name_within_layer.removesuffix(".weight")
    return next((role for role, names in _MATMUL_NAMES.items() if re.fullmatch(names, module)), Role.MATMUL)


def gguf_name(parameter: ParameterInfo) -> str | None:
    """The tensor that holds this parameter in a GGUF file, or None if its role is not one that a mix knows."""
    if parameter.role == Role.HEAD:
        return "output.weight"
    if parameter.role == Role.EMBEDDING:
        return "per_layer_token_embd.weight" if "per_layer" in parameter.name else "token_embd.weight"
    if parameter.role == Role.EXPERTS and parameter.layer is not None:
        role = next((role for role, names in _EXPERT_NAMES.items() if re.fullmatch(names, parameter.name)), None)
        return role and f"blk.{parameter.layer}.{role}_exps.weight"
    if parameter.role not in _MATMUL_NAMES or parameter.layer is None:
        return None
    suffix = ""
    if parameter.role.startswith("ffn_") and "expert" in parameter.name:
        suffix = "_shexp" if "shared_expert" in parameter.name else "_exps"
    return f"blk.{parameter.layer}.{parameter.role}{suffix}.weight"
