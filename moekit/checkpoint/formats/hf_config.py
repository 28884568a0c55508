"""A transformers config.json as Megatron's arguments, and back."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from moekit.checkpoint.names import layer_of
from moekit.io.messages import RunError

_CLASSES = {"llama": "Llama", "mixtral": "Mixtral", "qwen2_moe": "Qwen2Moe", "qwen3_moe": "Qwen3Moe"}
# What transformers takes for a field that the file leaves out. The sizes that tensors have must be given.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mixtral": {"max_position_embeddings": 2**17, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts_per_tok": 2},
    "qwen2_moe": {"num_experts_per_tok": 4, "qkv_bias": True},
    "qwen3_moe": {"num_experts_per_tok": 8, "sliding_window": 4096},
}
_SHARED_DEFAULTS = {"max_position_embeddings": 2**15, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "decoder_sparse_step": 1}
_SIZES = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
    "max_position_embeddings": "max_position_embeddings",
    "vocab_size": "vocab_size",
}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
_REQUIRED = {"normalization": "RMSNorm", "swiglu": True, "position_embedding_type": "rope"}
# These change what a model computes, leave no trace in its tensors, and have no match in the four families.
_NEUTRAL = {
    **{"rotary_percent": 1.0, "moe_router_score_function": "softmax", "moe_router_topk_scaling_factor": 1.0},
    **dict.fromkeys(("moe_router_group_topk", "moe_router_topk_limited_devices", "moe_apply_probs_on_input"), False),
    **dict.fromkeys(("rotary_interleaved", "rotary_seq_len_interpolation_factor", "no_rope_freq"), False),
    **dict.fromkeys(("apply_layernorm_1p", "layernorm_zero_centered_gamma", "squared_relu", "quick_geglu"), False),
    **dict.fromkeys(("apply_residual_connection_post_layernorm", "window_attn_skip_freq", "qk_l2_norm"), False),
    **dict.fromkeys(("activation_func_clamp_value", "activation_func_tanh_clamp_scale", "glu_linear_offset"), False),
    **dict.fromkeys(("softmax_scale", "use_mup", "attention_output_gate", "multi_latent_attention"), False),
    "softmax_type": "vanilla",
}
MAX_LAYERS_BY_EXPERTS = 2**20


def family_of(config: Mapping[str, Any], label: object) -> str:
    family = config.get("model_type")
    if not isinstance(family, str) or family not in _CLASSES:
        raise RunError(f"{label} has model_type {json.dumps(family)}, but only {', '.join(_CLASSES)} are converted.")
    return family


def to_args(config: Mapping[str, Any], label: object) -> dict[str, Any]:
    family = family_of(config, label)
    fields = _Fields(_SHARED_DEFAULTS | _DEFAULTS[family] | dict(config), label)
    for name in ("quantization_config", "auto_map", "per_layer_config", "attention_bias", "mlp_bias"):
        if fields.get(name):
            raise RunError(f"{label} has {name}, and such a model is not converted.")
    if fields.get("hidden_act", "silu") not in ("silu", "swish"):
        raise RunError(f"{label} has hidden_act {json.dumps(fields['hidden_act'])}, but only silu is converted.")
    args: dict[str, Any] = {ours: fields.count(theirs) for ours, theirs in _SIZES.items()}
    heads = args["num_attention_heads"]
    groups = fields.count("num_key_value_heads", heads)
    if heads % groups:
        raise RunError(f"{label} has {heads} attention heads, which {groups} num_key_value_heads cannot share evenly.")
    args |= _REQUIRED | {
        "ffn_hidden_size": fields.count("intermediate_size"),
        "group_query_attention": groups != heads,
        "num_query_groups": groups,
        "kv_channels": fields.count("head_dim", args["hidden_size"] // heads),
        "layernorm_epsilon": fields.number("rms_norm_eps"),
        "add_bias_linear": False,
        "add_qkv_bias": family == "qwen2_moe" and fields.flag("qkv_bias"),
        "qk_layernorm": family == "qwen3_moe",
        "untie_embeddings_and_output_weights": not fields.flag("tie_word_embeddings"),
        "window_size": _window(fields, family),
    }
    return args | _rope_args(fields) | ({"num_experts": None} if family == "llama" else _expert_args(fields, family))


def to_config(args: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """`names`, those of the weights, say which family and which layers have experts."""
    for name, neutral in _NEUTRAL.items():
        if args.get(name) not in (None, neutral):
            raise RunError(f"The model has {name}={args[name]}, which no transformers family here can express.")
    if "sinkhorn" in str(args.get("moe_router_load_balancing_type")):
        raise RunError("The model has moe_router_load_balancing_type=sinkhorn, which transformers cannot express.")
    saved = _Saved(args)
    for name, needed in _REQUIRED.items():
        if saved[name] != needed:
            raise RunError(f"The model has {name}={saved[name]}, but the transformers families here have {needed}.")
    heads = saved["num_attention_heads"]
    window = args.get("window_size")
    if window and not (isinstance(window, list | tuple) and [type(each) for each in window] == [int, int]):
        raise RunError(f"window_size is {window!r}, but should be the tokens before and after, such as [4095, 0].")
    family = _family(names)
    scaling = _LLAMA3 | {"factor": saved["rope_scaling_factor"]} if args.get("use_rope_scaling") else None
    config = {
        "architectures": [f"{_CLASSES[family]}ForCausalLM"],
        "model_type": family,
        **{theirs: saved[ours] for ours, theirs in _SIZES.items()},
        "intermediate_size": saved["ffn_hidden_size"],
        "num_key_value_heads": saved["num_query_groups"] if args.get("group_query_attention") else heads,
        "head_dim": args.get("kv_channels") or saved["hidden_size"] // heads,
        "hidden_act": "silu",
        "rms_norm_eps": args.get("norm_epsilon") or saved["layernorm_epsilon"],
        "rope_theta": float(saved["rotary_base"]),  # transformers 4's spelling, which 5 reads too
        "rope_scaling": scaling,
        "tie_word_embeddings": "output_layer.weight" not in names,
    }
    if window and (family not in ("mixtral", "qwen3_moe") or window[1] != 0):
        raise RunError(f"The model has window_size={window}, which {_CLASSES[family]} cannot express.")
    if family != "llama":
        config |= {"sliding_window": window[0] + 1 if window else None} | _expert_fields(saved, names, family)
    return config


def _family(names: Collection[str]) -> str:
    def has(part: str) -> bool:
        return any(part in name for name in names)

    if not has(".router."):
        return "llama"
    if has(".q_layernorm."):
        return "qwen3_moe"
    return "qwen2_moe" if has(".shared_experts.") or has(".linear_qkv.bias") or has(".mlp.linear_fc1.") else "mixtral"


def _expert_args(fields: "_Fields", family: str) -> dict[str, Any]:
    layers = fields.count("num_hidden_layers")
    experts = fields.count("num_experts" if "num_experts" in fields else "num_local_experts")
    if layers * experts > MAX_LAYERS_BY_EXPERTS:
        raise RunError(f"{fields.label} is over the limit of {MAX_LAYERS_BY_EXPERTS:,} experts in all layers.")
    sparse = [1] * layers
    shared = None
    if family != "mixtral":
        step = fields.count("decoder_sparse_step")
        dense = fields.get("mlp_only_layers") or []
        if not isinstance(dense, list):
            raise RunError(f"{fields.label} has mlp_only_layers {json.dumps(dense)}, which should be a list.")
        sparse = [int(layer not in dense and (layer + 1) % step == 0) for layer in range(layers)]
    if family == "qwen2_moe" and fields.get("shared_expert_intermediate_size") != 0:
        shared = fields.count("shared_expert_intermediate_size")
    return {
        "num_experts": experts,
        "moe_ffn_hidden_size": fields.count("intermediate_size" if family == "mixtral" else "moe_intermediate_size"),
        "moe_layer_freq": 1 if all(sparse) else sparse,
        "moe_router_topk": fields.count("num_experts_per_tok"),
        # A softmax over the chosen logits is the whole softmax, normalised over the chosen.
        "moe_router_pre_softmax": family != "mixtral" and not fields.flag("norm_topk_prob"),
        "moe_shared_expert_intermediate_size": shared,
        "moe_shared_expert_gate": shared is not None,
    }


def _expert_fields(saved: "_Saved", names: Collection[str], family: str) -> dict[str, Any]:
    width = saved.get("moe_ffn_hidden_size") or saved["ffn_hidden_size"]
    pre_softmax = saved["moe_router_pre_softmax"]
    fields = {"num_experts_per_tok": saved["moe_router_topk"]}
    if family == "mixtral" and not pre_softmax:
        return fields | {"num_local_experts": saved["num_experts"], "intermediate_size": width}
    if family == "mixtral":  # which always normalises. Qwen2-MoE is the same model with a choice
        family = "qwen2_moe"
        fields |= {"model_type": family, "architectures": ["Qwen2MoeForCausalLM"]}
        if saved.get("window_size"):
            raise RunError("No transformers family here has both window_size and moe_router_pre_softmax.")
    if family == "qwen2_moe":
        fields["shared_expert_intermediate_size"] = saved.get("moe_shared_expert_intermediate_size") or 0
        fields["qkv_bias"] = any(name.endswith(".linear_qkv.bias") for name in names)
    return fields | {
        "num_experts": saved["num_experts"],
        "moe_intermediate_size": width,
        "norm_topk_prob": not pre_softmax,
        "mlp_only_layers": [layer_of(name) for name in names if name.endswith(".mlp.linear_fc1.weight")],
        "use_sliding_window": bool(saved.get("window_size")),
    }


def _rope_args(fields: "_Fields") -> dict[str, Any]:
    given = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise RunError(f"{fields.label} has rope parameters {json.dumps(given)}, which should be an object.")
    rope = _Fields(
        {"rope_type": given.get("type", "default"), "rope_theta": fields["rope_theta"]} | given, fields.label
    )
    is_scaled = rope["rope_type"] != "default"
    if (is_scaled and not _LLAMA3.items() <= rope.items()) or (fields | rope).get("partial_rotary_factor", 1) != 1:
        raise RunError(
            f"{fields.label} has rope parameters {json.dumps(given)}, but only whole-head rotation is converted, "
            "plain or scaled as in Llama 3.1."
        )
    base = rope.number("rope_theta")
    args = {"rotary_base": int(base) if base == int(base) else base, "use_rope_scaling": is_scaled}
    return args | ({"rope_scaling_factor": rope.number("factor")} if is_scaled else {})


def _window(fields: "_Fields", family: str) -> tuple[int, int] | None:
    if family == "qwen2_moe" and fields.flag("use_sliding_window"):
        raise RunError(f"{fields.label} has use_sliding_window, which for Qwen2-MoE is not converted.")
    is_used = family == "mixtral" or (family == "qwen3_moe" and fields.flag("use_sliding_window"))
    return (fields.count("sliding_window") - 1, 0) if is_used and fields.get("sliding_window") is not None else None


class _Fields(dict):
    def __init__(self, fields: dict[str, Any], label: object) -> None:
        super().__init__(fields)
        self.label = label

    def count(self, name: str, default: int | None = None) -> int:
        value = default if self.get(name) is None else self[name]
        if type(value) not in (int, float) or not 0 < value < 2**31 or value % 1:  # type: ignore[operator]
            raise self._refusal(name, "a positive whole number")
        return int(value)  # type: ignore[arg-type]

    def number(self, name: str) -> float:
        if type(self.get(name)) not in (int, float) or not 0 < self[name] < 1e300:
            raise self._refusal(name, "a positive number")
        return self[name]

    def flag(self, name: str) -> bool:
        if self.get(name) not in (None, True, False):
            raise self._refusal(name, "true or false")
        return bool(self.get(name))

    def _refusal(self, name: str, kind: str) -> RunError:
        return RunError(f"{self.label} needs {name} to be {kind}, and has {json.dumps(self.get(name))}.")


class _Saved(dict):
    def __missing__(self, name: str) -> Any:
        raise RunError(f"config.json needs {name}, which the checkpoint does not say. Give it as --arg {name}=VALUE.")
