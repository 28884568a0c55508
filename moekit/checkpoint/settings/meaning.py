"""The settings that decide what a model computes, each spelt in one way.

Two descriptions are of the same model if their `meaning` is the same. Choosing a transformers family and `verify` both
rest on that, so a setting that is listed here cannot be lost in silence.
"""

from collections.abc import Mapping
from typing import Any

from moekit.checkpoint.model import names
from moekit.checkpoint.model.view import Checkpoint
from moekit.io.messages import RunError

Args = Mapping[str, Any]

# Megatron's `HybridModel` takes its pipeline stages from this argument. In `*E|*E/*E`, each letter is a layer, a bar
# ends a stage, and what follows a slash is an MTP depth.
HYBRID_PATTERN = "hybrid_layer_pattern"
HYBRID_PATTERN_NAMES = (HYBRID_PATTERN, "hybrid_override_pattern")  # the second is its older name

# Each table gives the value that Megatron takes for an argument that is None, or that an older version lacks.
_NEEDED: Any = object()  # it takes none that can be trusted
_OF_ALL = {
    **dict.fromkeys(("num_layers", "hidden_size", "num_attention_heads", "layernorm_epsilon"), _NEEDED),
    **dict.fromkeys(("normalization", "swiglu", "position_embedding_type", "rotary_base"), _NEEDED),
    **dict.fromkeys(("untie_embeddings_and_output_weights", "add_bias_linear", "add_qkv_bias", "qk_layernorm"), False),
    **dict.fromkeys(("multi_latent_attention", "quick_geglu", "use_rope_scaling"), False),
    **dict.fromkeys(("num_experts", "mtp_num_layers", "window_size", "activation_func_clamp_value"), None),
    **{"rotary_percent": 1.0, "softmax_type": "vanilla", "glu_linear_offset": 0.0},
}
_OF_GROUPED_QUERIES = dict.fromkeys(("num_query_groups", "kv_channels"), _NEEDED)
_OF_LATENT_ATTENTION = {
    **dict.fromkeys(("kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"), _NEEDED),
    **{"q_lora_rank": None, "rope_type": "yarn"},
}
_OF_LLAMA3 = {"rope_scaling_factor": _NEEDED, "low_freq_factor": 1, "high_freq_factor": 4, "old_context_len": 8192}
_OF_YARN = {"rotary_scaling_factor": _NEEDED, "mscale": 1.0, "mscale_all_dim": 0.0}
_YARN_RANGE = {"original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1}
_OF_EXPERTS = {
    **dict.fromkeys(("moe_ffn_hidden_size", "moe_router_topk"), _NEEDED),
    **dict.fromkeys(("moe_shared_expert_intermediate_size", "moe_router_num_groups", "moe_router_group_topk"), None),
    **dict.fromkeys(("moe_shared_expert_gate", "moe_router_enable_expert_bias"), False),
    **{"moe_layer_freq": 1, "moe_router_score_function": "softmax", "moe_router_topk_scaling_factor": 1.0},
}
# No family has these. Options that bring tensors of their own are not listed: those have no place, and are refused.
_OFF_IN_ALL = (
    *("rotary_interleaved", "rotary_seq_len_interpolation_factor", "no_rope_freq", "qk_l2_norm"),
    *("apply_layernorm_1p", "layernorm_zero_centered_gamma", "apply_residual_connection_post_layernorm"),
    *("squared_relu", "activation_func_tanh_clamp_scale", "activation_func_tanh_clamp_scale_linear"),
    *("attention_output_gate", "attn_logit_softcapping", "experimental_attention_variant", "mtp_use_repeated_layer"),
    *("heterogeneous_block_specs", "enable_mhc_connections", "model_provider"),
)
_OFF_IN_EXPERTS = (
    *("moe_router_topk_limited_devices", "moe_apply_probs_on_input", "moe_expert_capacity_factor", "moe_latent_size"),
    *("moe_num_hash_layers", "moe_shortcut_connection", "moe_router_force_load_balancing", "moe_router_force_biased"),
)
_OF_MULTIPLIERS = (
    *("softmax_scale", "use_mup", "mup_embedding_mult", "mup_output_mult", "mup_base_hidden_size"),
    *("mup_base_head_dim", "mup_attn_scale_power"),
)
_OF_PLAIN_YARN = {f"yarn_{name}": usual for name, usual in _YARN_RANGE.items()}
_OF_PLAIN_YARN["yarn_correction_range_round_to_int"] = True
SETTINGS = frozenset().union(
    *(_OF_ALL, _OF_GROUPED_QUERIES, _OF_LATENT_ATTENTION, _OF_LLAMA3, _OF_YARN, _YARN_RANGE, _OF_PLAIN_YARN),
    *(_OF_EXPERTS, _OF_MULTIPLIERS, _OFF_IN_ALL, _OFF_IN_EXPERTS, ("moe_router_pre_softmax", "window_attn_skip_freq")),
)
_BUILT_INTO_MEGATRON = ("low_freq_factor", "high_freq_factor", "old_context_len")  # only Bridge has had them as fields
_NOT_NUMBERS = {
    *("normalization", "position_embedding_type", "softmax_type", "rope_type", "moe_router_score_function"),
    *("window_size", "moe_layer_freq"),
}


def described(checkpoint: Checkpoint) -> dict[str, Any]:
    """The checkpoint's arguments, and in their place whatever its tensors show."""
    args = checkpoint.args | _shown_by_tensors(checkpoint)
    if args.get("norm_epsilon"):  # its older name
        args["layernorm_epsilon"] = args["norm_epsilon"]
    if (heads := args.get("num_attention_heads")) and args.get("hidden_size"):
        args["kv_channels"] = args.get("kv_channels") or args["hidden_size"] // heads
        args["num_query_groups"] = args.get("num_query_groups") if args.get("group_query_attention") else heads
    return args


def overruled(checkpoint: Checkpoint, given: Args) -> dict[str, Any]:
    """What the tensors show, where that is not what is `given`."""
    shown = _shown_by_tensors(checkpoint)
    del shown["moe_layer_freq"], shown["add_qkv_bias"]  # which can be said in more than one way
    return {name: each for name, each in shown.items() if name in given and (given[name] or None) != (each or None)}


def missing(args: Args) -> list[str]:
    """The settings that cannot be done without."""
    lacking = [name for name, usual in _relevant(args).items() if usual is _NEEDED and args.get(name) is None]
    is_derived = _OF_GROUPED_QUERIES if "num_attention_heads" in lacking else ()
    return [name for name in lacking if name not in is_derived]


def assumed(args: Args) -> dict[str, Any]:
    """The settings that `args` does not mention, with the values that `meaning` gives them."""
    known = {*args, *_BUILT_INTO_MEGATRON}
    return {name: usual for name, usual in _relevant(args).items() if name not in known}


def meaning(args: Args) -> dict[str, Any]:
    """What is `missing` is left out, and so is whatever has no effect on this model."""
    found = {name: usual if args.get(name) is None else args[name] for name, usual in _relevant(args).items()}
    found = {name: value for name, value in found.items() if value is not _NEEDED}
    for name, value in found.items():
        if name not in _NOT_NUMBERS and not isinstance(value, int | float | None):
            raise RunError(f"{name} is {value!r}, but should be a number, true or false. Correct it with --arg.")
    found |= {name: args.get(name) or None for name in _OFF_IN_ALL}
    found[HYBRID_PATTERN] = (hybrid_pattern(args) or "").replace("|", "") or None  # whatever its stages
    found["spec"] = _foreign_spec(args)
    found |= _windows(args) | _multipliers(args)
    if args.get("multi_latent_attention"):
        found["rope_type"] = "yarn" if _has_yarn(args) else "rope"
        found.setdefault("mscale_all_dim", 0.0)
        if found.get("position_embedding_type") == "none":  # latent attention rotates by itself
            found["position_embedding_type"] = "rope"
    return found | _routing(args, found) if args.get("num_experts") else found


def differences(ours: Args, theirs: Args) -> list[str]:
    """Between two meanings. A setting that only one has follows from another that differs, or is `missing`."""
    return [name for name in ours if name in theirs and ours[name] != theirs[name]]


def hybrid_pattern(args: Mapping[str, Any]) -> str | None:
    pattern = next(filter(None, map(args.get, HYBRID_PATTERN_NAMES)), None)
    if not isinstance(pattern, str | None):
        raise RunError(
            f"{HYBRID_PATTERN} is {pattern!r}, but should have a letter for each layer. Correct it with --arg."
        )
    return pattern


def _relevant(args: Args) -> dict[str, Any]:
    is_latent = args.get("multi_latent_attention")
    relevant = _OF_ALL | (_OF_LATENT_ATTENTION if is_latent else _OF_GROUPED_QUERIES)
    if args.get("use_rope_scaling"):
        relevant |= _OF_LLAMA3
    if is_latent:
        # The softmax's scale follows YaRN's values even where the rotation is plain.
        is_rescaled = args.get("rotary_scaling_factor") not in (None, 1) and args.get("mscale_all_dim")
        relevant |= _OF_YARN | _YARN_RANGE if is_rescaled or _has_yarn(args) else {}
    elif args.get("position_embedding_type") == "yarn":
        relevant |= _OF_YARN | _OF_PLAIN_YARN
    if args.get("num_experts"):
        relevant |= _OF_EXPERTS
        if args.get("moe_router_score_function") in (None, "softmax"):
            relevant["moe_router_pre_softmax"] = _NEEDED
    if not args.get("num_experts") or 0 in _by_layer(args):
        relevant["ffn_hidden_size"] = _NEEDED
    return relevant


def _foreign_spec(args: Args) -> str | None:
    """Layers that other code builds may compute anything."""
    spec = args.get("spec")
    text = " ".join(map(str, spec)) if isinstance(spec, list | tuple) else str(spec or "local")
    return None if text == "local" or text.startswith(("megatron.core.", "moekit.")) else text


def _has_yarn(args: Args) -> bool:
    """In latent attention, where it is the default, and where a factor of 1 does nothing."""
    return args.get("rope_type") in (None, "yarn") and args.get("rotary_scaling_factor") != 1


def _by_layer(args: Args) -> list[int]:
    """Whether each layer has experts."""
    pattern: Any = args.get("moe_layer_freq") or 1
    if type(pattern) not in (int, list):
        raise RunError(f"moe_layer_freq is {pattern!r}, but should be a whole number, or 0 or 1 for each layer.")
    return [int(layer % pattern == 0) for layer in range(args["num_layers"])] if type(pattern) is int else pattern


def _windows(args: Args) -> dict[str, Any]:
    size = args.get("window_size")
    if size and not (isinstance(size, list | tuple) and [type(each) for each in size] == [int, int]):
        raise RunError(f"window_size is {size!r}, but should be the tokens before and after, such as [4095, 0].")
    layers = args["num_layers"]
    skip = args.get("window_attn_skip_freq") or layers + 1
    has_window = [layer % skip != 0 for layer in range(1, layers + 1)] if type(skip) is int else skip
    if not isinstance(has_window, list) or len(has_window) != layers:
        raise RunError(f"window_attn_skip_freq is {skip!r}, but should be a whole number, or 0 or 1 for each layer.")
    if not size or not any(has_window):
        return {"window_size": None, "window_attn_skip_freq": None}
    pattern = None if all(has_window) else [int(bool(each)) for each in has_window]
    return {"window_size": tuple(size), "window_attn_skip_freq": pattern}


def _multipliers(args: Args) -> dict[str, Any]:
    """Of the embedding, the attention scores and the logits, as `TransformerConfig` works them out under muP."""
    for name in _OF_MULTIPLIERS:
        if (value := args.get(name)) is not None and not (isinstance(value, int | float) and value >= 0):
            raise RunError(f"{name} is {value!r}, but should be a number that is not negative. Correct it with --arg.")
    hidden = args.get("hidden_size") or 1
    head = args.get("kv_channels") or hidden // (args.get("num_attention_heads") or 1) or 1
    scores = args.get("softmax_scale")
    embedding = logits = 1.0
    if args.get("use_mup"):
        embedding = args.get("mup_embedding_mult") or 1.0
        logits = args.get("mup_output_mult") or 1.0
        if logits == 1:
            logits = (args.get("mup_base_hidden_size") or hidden) / hidden
        if not scores:
            power = 1.0 if args.get("mup_attn_scale_power") is None else args["mup_attn_scale_power"]
            scores = (args.get("mup_base_head_dim") or 1.0) ** 0.5 / head**power
    if scores and not args.get("multi_latent_attention") and _rounded(scores) == _rounded(head**-0.5):
        scores = None
    return {
        "softmax_scale": _rounded(scores) if scores else None,
        "mup_embedding_mult": _rounded(embedding),
        "mup_output_mult": _rounded(logits),
        # These two follow from the others. They name the flags that a job has left out.
        "use_mup": bool(scores or embedding != 1 or logits != 1) or None,
        "mup_base_head_dim": _rounded((_rounded(scores) * head) ** 2) if scores else None,
    }


def _rounded(number: float) -> float:
    """Far finer than fp32, and coarse enough that the reciprocal of a reciprocal is the number again."""
    return float(f"{number:.12g}")


def _routing(args: Args, found: Args) -> dict[str, Any]:
    routing = {name: args.get(name) or None for name in _OFF_IN_EXPERTS}
    routing["moe_layer_freq"] = _by_layer(args)
    is_sinkhorn = "sinkhorn" in str(args.get("moe_router_load_balancing_type"))  # the other types only add a loss
    routing["moe_router_load_balancing_type"] = "sinkhorn" if is_sinkhorn else None
    chosen = found["moe_router_group_topk"]
    if not chosen or chosen == found["moe_router_num_groups"]:
        routing |= {"moe_router_num_groups": None, "moe_router_group_topk": None}
    return routing


def _shown_by_tensors(checkpoint: Checkpoint) -> dict[str, Any]:
    shapes = {}  # by a name's end, within its layer
    sparse = set()
    predictors = set()
    for name, weight in checkpoint.weights.items():
        if name.startswith("mtp.layers."):
            predictors.add(name.split(".")[2])
        elif (layer := names.layer_of(name)) is not None and not names.expert_of(name):
            shapes[name.split(".", 3)[3]] = weight.shape
            sparse |= {layer} if names.of_experts(name) else set()

    def has(end: str) -> bool:
        return end in shapes

    def columns(module: str) -> int | None:
        return shapes[f"{module}.weight"][-1] if has(f"{module}.weight") else None

    layers = sum(checkpoint.layout.stage_layers)
    sizes = {
        "hidden_size": columns("input_layernorm"),
        "ffn_hidden_size": columns("mlp.linear_fc2"),
        "moe_ffn_hidden_size": columns("mlp.experts.0.linear_fc2"),
        "kv_lora_rank": columns("self_attention.linear_kv_up_proj"),
    }
    return {name: size for name, size in sizes.items() if size} | {
        "num_layers": layers,
        "mtp_num_layers": len(predictors) or None,
        "untie_embeddings_and_output_weights": not checkpoint.is_tied,
        "add_bias_linear": has("self_attention.linear_proj.bias"),
        "add_qkv_bias": has("self_attention.linear_qkv.bias"),
        "qk_layernorm": has("self_attention.k_layernorm.weight") or has("self_attention.kv_layernorm.weight"),
        "multi_latent_attention": has("self_attention.linear_kv_up_proj.weight"),
        "q_lora_rank": columns("self_attention.linear_q_up_proj"),
        **({"softmax_type": "learnable"} if has("self_attention.core_attention.softmax_offset") else {}),
        "num_experts": checkpoint.num_experts if sparse else None,
        "moe_layer_freq": [int(layer in sparse) for layer in range(layers)],
        "moe_router_enable_expert_bias": has("mlp.router.expert_bias"),
        "moe_shared_expert_intermediate_size": columns("mlp.shared_experts.linear_fc2"),
        "moe_shared_expert_gate": has("mlp.shared_experts.gate_weight"),
    }
