"""How vLLM 0.36 reads a compressed-tensors checkpoint on an H100, from its config.json and its tensors alone."""

import re

import torch

JOINED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_PLAIN_STORAGE = ("naive-quantized", "int-quantized", "float-quantized")


class WrongInVllmError(Exception):
    """It fails to load the checkpoint, or computes something other than the config describes."""


def require(holds, rule):
    if not holds:
        raise WrongInVllmError(rule)


def group_of(config, module):
    """The config group of a module of the checkpoint, or None if vLLM builds it as floats."""

    def names(target):
        return re.match(target[3:], module) if target.startswith("re:") else target == module

    if any(map(names, config["ignore"])):
        return None
    groups = config["config_groups"].values()
    named = next((group for group in groups if any(map(names, group["targets"]))), None)
    if named or module.endswith(("lm_head", "embed_tokens")):  # neither is a Linear there
        return named
    return next((group for group in groups if "Linear" in group["targets"]), None)


def check_config(config, shapes):
    """`shapes` has the float model's [out, in] for each matrix, by its module's name in the checkpoint."""
    if cache := config["kv_cache_scheme"]:
        require((cache["type"], cache["num_bits"], cache["symmetric"]) == ("float", 8, True), "a cache is FP8")
        require(cache["strategy"] in ("tensor", "attn_head") and not cache["dynamic"], "a cache has stored scales")
    for group in config["config_groups"].values():
        require(group["weights"], "every group describes weights")
        if group["format"] in _PLAIN_STORAGE and not group["input_activations"]:
            require(group["weights"]["type"] == "float", "unpacked integers need quantized inputs")
    for module in shapes:
        if group := group_of(config, module):
            require(not module.endswith("embed_tokens"), "Llama's embedding is built as floats")
            (_check_experts if ".experts." in module else _check_linear)(group)
    for members in joined_sets(shapes):
        group, *others = (group_of(config, module) for module in members)
        require(all(other == group for other in others), "a joined matrix has one scheme")
        if group and group["weights"]["strategy"] == "block":
            require(all(shapes[module][0] % 128 == 0 for module in members[:-1]), "no block spans two projections")
        if group and (group["weights"]["type"], group["weights"]["strategy"]) == ("float", "tensor"):
            require(not group["input_activations"], "FP8 W8A8 rounds a joined matrix again under one scale")


def joined_sets(modules):
    found = []
    for module in modules:
        parent, _, layer = module.rpartition(".")
        found += [[f"{parent}.{one}" for one in layers] for layers in JOINED if layer == layers[0]]
    return [members for members in found if set(members) <= set(modules)]


def check_tensors(config, shapes, tensors):
    """Each module has the tensors that vLLM builds for it, and a joined matrix's single scales agree."""
    for module in shapes:
        is_quantized = f"{module}.weight_scale" in tensors
        require(is_quantized == bool(group_of(config, module)), f"{module} is stored as it is built")
        require(is_quantized or tensors[f"{module}.weight"].itemsize > 1, f"{module} holds floats")
    for members in joined_sets(shapes):
        for name in ("weight_global_scale", "input_scale", "input_zero_point"):
            values = {float(tensors[key]) for module in members if (key := f"{module}.{name}") in tensors}
            require(len(values) < 2, f"a joined matrix has one {name}")


def nvfp4_weight(tensors, members):
    """The joined matrix that vLLM multiplies by. It divides all of it by the largest of the global scales."""
    data = torch.cat([tensors[f"{module}.weight_packed"] for module in members]).long()
    values = _E2M1[torch.stack([data & 15, data >> 4], -1).flatten(1)]
    scales = torch.cat([tensors[f"{module}.weight_scale"].float() for module in members]).repeat_interleave(16, 1)
    return values * scales / max(tensors[f"{module}.weight_global_scale"] for module in members)


def _kind(arguments):
    """Such as "int4 group" or "float8 token", and "mx8" for a float with a power of two for each 32."""
    if arguments is None:
        return None
    if arguments.get("scale_dtype") == "torch.uint8":
        return f"mx{arguments['num_bits']}"
    return f"{arguments['type']}{arguments['num_bits']} {arguments['strategy']}"


def _check_small_floats(weights, inputs):
    takes = {
        "float4 tensor_group": (),
        "mx4": ("mx4", "float8 token", "float8 group"),  # it would give mx8 inputs float32 scales
        "mx6": ("mx8",),
        "mx8": ("mx8",),
    }
    if weights in takes:
        require(inputs is None or inputs in takes[weights], f"{weights} takes no {inputs} inputs")
    return weights in takes


def _is_w4a8_fp8(group):
    weights = group["weights"]
    kinds = _kind(weights), _kind(group["input_activations"])
    return kinds == ("int4 group", "float8 token") and weights["symmetric"] and weights["group_size"] == 128


def _check_linear(group):
    weights, inputs = group["weights"], group["input_activations"]
    if _check_small_floats(_kind(weights), _kind(inputs)) or _is_w4a8_fp8(group):
        return
    if group["format"] == "pack-quantized":
        require(weights["strategy"] in ("channel", "group"), "packed integers have scales by channel or group")
        if inputs:
            is_integer = inputs["type"] == "int" and inputs["num_bits"] in (4, 8)
            require(is_integer and inputs["symmetric"] and inputs["dynamic"], "their inputs are dynamic integers")
    elif weights["type"] == "int":
        require(_kind(weights) in ("int8 channel", "int8 tensor") and weights["symmetric"], "W8A8 weights are plain")
        require(_kind(inputs) in ("int8 token", "int8 tensor"), "W8A8 inputs have a scale by token or tensor")
    elif inputs and weights["strategy"] == "block":
        require((_kind(inputs), inputs.get("group_size")) == ("float8 group", 128), "FP8 blocks take blocks of 128")
    elif inputs:
        require(_kind(inputs) in ("float8 token", "float8 tensor"), "FP8 rounds inputs by token or tensor")


def _check_experts(group):
    weights, inputs = group["weights"], group["input_activations"]
    if _check_small_floats(_kind(weights), _kind(inputs)) or _is_w4a8_fp8(group):
        return
    if inputs is None:
        require(group["format"] == "pack-quantized", "experts with float inputs are packed integers")
        by_channel = _kind(weights) in ("int4 channel", "int8 channel")
        require(by_channel or weights["strategy"] == "group", "only Marlin's experts have scales by channel")
    else:
        pairs = [(f"{kind}8 channel", f"{kind}8 token") for kind in ("int", "float")]
        require((_kind(weights), _kind(inputs)) in pairs, "W8A8 experts have scales by channel and token")
