"""All of a model but its experts: the stack of pre-norm layers, attention, RoPE, MTP and Granite's multipliers.

RoPE is written in transformers 4's spelling, which 5 reads too. Megatron names YaRN's values one way for latent
attention and another way for all other attention.
"""

from typing import Any

from moekit.families.fields import Args, Fields, Setting, count, number, opposite, rate

_LAYER_TYPES = ("full_attention", "sliding_attention")  # by whether a layer has a window
# Megatron's rescaling has these built in.
_LLAMA3 = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
_PARTIAL = "partial_rotary_factor"
_ORIGINAL = "original_max_position_embeddings"

DECODER = (
    count("num_hidden_layers", "num_layers"),
    count("hidden_size"),
    count("intermediate_size", "ffn_hidden_size"),
    count("num_attention_heads"),
    count("max_position_embeddings"),
    count("vocab_size"),
    number("rms_norm_eps", "layernorm_epsilon"),
    opposite("tie_word_embeddings", "untie_embeddings_and_output_weights"),
    rate("attention_dropout", "attention_dropout"),
)


def _read_groups(fields: Fields) -> dict[str, Any]:
    heads = fields.count("num_attention_heads")
    groups = fields.count("num_key_value_heads", heads)
    if heads % groups:
        raise fields.refusal("num_key_value_heads", f"they cannot share {heads} attention heads evenly")
    return {
        "group_query_attention": groups != heads,
        "num_query_groups": groups,
        "kv_channels": fields.count("head_dim", fields.count("hidden_size") // heads),
    }


def _write_groups(args: Args) -> dict[str, Any]:
    return {"num_key_value_heads": args.get("num_query_groups"), "head_dim": args.get("kv_channels")}


GROUPED_QUERIES = Setting(_read_groups, _write_groups)


def _read_latent(fields: Fields) -> dict[str, Any]:
    heads = fields.count("num_attention_heads")
    fields.require("num_key_value_heads", (heads, None))
    return {
        "q_lora_rank": None if fields.get("q_lora_rank") is None else fields.count("q_lora_rank"),
        "kv_channels": fields.count("v_head_dim"),
    }


def _write_latent(args: Args) -> dict[str, Any]:
    return {"q_lora_rank": args.get("q_lora_rank"), "num_key_value_heads": args["num_attention_heads"]}


LATENT_ATTENTION = (
    Setting(_read_latent, _write_latent),
    count("kv_lora_rank"),
    count("qk_nope_head_dim", "qk_head_dim"),
    count("qk_rope_head_dim", "qk_pos_emb_head_dim"),
    count("v_head_dim"),
)


def window(switch: str | None = None) -> Setting:
    """One sliding window for all layers. With a `switch`, it counts only if that field is true."""

    def read(fields: Fields) -> dict[str, Any]:
        is_used = fields.get("sliding_window") is not None and (switch is None or fields.flag(switch))
        return {"window_size": (fields.count("sliding_window") - 1, 0) if is_used else None}

    def write(args: Args) -> dict[str, Any]:
        size = args.get("window_size")  # the tokens before and after, without the token itself
        return {"sliding_window": size[0] + 1 if size else None} | ({switch: bool(size)} if switch else {})

    return Setting(read, write)


def _read_layer_types(fields: Fields) -> dict[str, Any]:
    layers = fields.count("num_hidden_layers")
    kinds = fields.get("layer_types") or [_LAYER_TYPES[layer % 2 == 0] for layer in range(layers)]
    if not isinstance(kinds, list) or len(kinds) != layers or not all(kind in _LAYER_TYPES for kind in kinds):
        raise fields.wrong_kind("layer_types", f"{' or '.join(_LAYER_TYPES)} for each of {layers} layers")
    has_window = list(map(_LAYER_TYPES.index, kinds))
    if not any(has_window):
        return {"window_size": None}
    return {"window_size": (fields.count("sliding_window") - 1, 0), "window_attn_skip_freq": has_window}


def _write_layer_types(args: Args) -> dict[str, Any]:
    size = args.get("window_size")
    has_window = args.get("window_attn_skip_freq") or [bool(size)] * args["num_layers"]
    return {"layer_types": [_LAYER_TYPES[each] for each in has_window]} | (
        {"sliding_window": size[0] + 1} if size else {}
    )


WINDOW_BY_LAYER = Setting(_read_layer_types, _write_layer_types)


def _read_rope(fields: Fields) -> dict[str, Any]:
    rope = _rope_parameters(fields, ("default", "llama3", "yarn"))
    rope.require(_PARTIAL, (1, None))
    args = {"position_embedding_type": "rope", "rotary_base": _rope_base(rope), "use_rope_scaling": False}
    if rope["rope_type"] == "llama3":
        for name, value in _LLAMA3.items():
            if rope.get(name) != value:
                raise rope.refusal(name, f"Megatron scales as Llama 3.1 does, with {value}")
        return args | {"use_rope_scaling": True, "rope_scaling_factor": rope.number("factor")}
    if rope["rope_type"] == "yarn":
        rounding = {"yarn_correction_range_round_to_int": rope.flag("truncate")}
        return args | {"position_embedding_type": "yarn"} | _read_yarn(rope, "yarn_") | rounding
    return args


def _write_rope(args: Args) -> dict[str, Any]:
    scaling = None
    if args.get("use_rope_scaling"):
        scaling = {"rope_type": "llama3", "factor": args["rope_scaling_factor"], **_LLAMA3}
    elif args["position_embedding_type"] == "yarn":
        scaling = _write_yarn(args, "yarn_") | {"truncate": args.get("yarn_correction_range_round_to_int")}
    return {"rope_theta": float(args["rotary_base"]), "rope_scaling": scaling}


ROPE = Setting(_read_rope, _write_rope)


def _read_partial_rope(fields: Fields) -> dict[str, Any]:
    rope = _rope_parameters(fields, ("default",))
    if rope.number(_PARTIAL) > 1:
        raise rope.wrong_kind(_PARTIAL, "at most 1")
    return {"position_embedding_type": "rope", "rotary_base": _rope_base(rope), "rotary_percent": rope.number(_PARTIAL)}


def _write_partial_rope(args: Args) -> dict[str, Any]:
    return {"rope_theta": float(args["rotary_base"]), "rope_scaling": None, _PARTIAL: args["rotary_percent"]}


PARTIAL_ROPE = Setting(_read_partial_rope, _write_partial_rope)  # of only the first channels of each head


def _read_latent_rope(fields: Fields) -> dict[str, Any]:
    rope = _rope_parameters(fields, ("default", "yarn"))
    rope.require(_PARTIAL, (1, None))
    rope.require("truncate", (True,))
    args = {"position_embedding_type": "rope", "rotary_base": _rope_base(rope)}
    if rope["rope_type"] == "yarn":
        return args | {"rope_type": "yarn"} | _read_yarn(rope, "")
    return args | {"rope_type": "rope", "rotary_scaling_factor": 1.0}


def _write_latent_rope(args: Args) -> dict[str, Any]:
    scaling = _write_yarn(args, "") if args.get("rope_type") == "yarn" else None
    return {"rope_theta": float(args["rotary_base"]), "rope_scaling": scaling}


LATENT_ROPE = Setting(_read_latent_rope, _write_latent_rope)


def _rope_parameters(fields: Fields, kinds: tuple[str, ...]) -> Fields:
    """In one place, whichever version of transformers wrote them."""
    name = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    given = fields.get(name) or fields.get("default_rope_parameters") or {}
    if not isinstance(given, dict):
        raise fields.wrong_kind(name, "an object")
    outside = {each: fields.get(each) for each in ("rope_theta", _PARTIAL)}
    usual = {"rope_type": given.get("type", "default"), "truncate": True}
    usual[_ORIGINAL] = fields.get("max_position_embeddings")
    # transformers lets this one field outrank its namesake among the parameters.
    original = {_ORIGINAL: fields[_ORIGINAL]} if _ORIGINAL in fields else {}
    rope = Fields(usual | outside | given | original, f"{name} of {fields.label}")
    if rope["rope_type"] not in kinds:
        raise rope.refusal("rope_type", f"for this family Megatron has only {', '.join(kinds)}")
    return rope


def _rope_base(rope: Fields) -> float:
    base = rope.number("rope_theta")
    return int(base) if base == int(base) else base


def _read_yarn(rope: Fields, prefix: str) -> dict[str, Any]:
    rope.require("attention_factor", (None,))
    scale = rope.rate("mscale")
    scale_of_all = rope.rate("mscale_all_dim")
    if not (scale and scale_of_all) and (scale_of_all or scale not in (0, 1)):
        raise rope.refusal("mscale", "transformers and Megatron agree only if both it and mscale_all_dim are set")
    return {
        "rotary_scaling_factor": rope.number("factor"),
        f"{prefix}{_ORIGINAL}": rope.count(_ORIGINAL),
        f"{prefix}beta_fast": rope.rate("beta_fast") or 32,
        f"{prefix}beta_slow": rope.rate("beta_slow") or 1,
        "mscale": scale or 1.0,
        "mscale_all_dim": scale_of_all,
    }


def _write_yarn(args: Args, prefix: str) -> dict[str, Any]:
    scaling = {"rope_type": "yarn", "factor": args["rotary_scaling_factor"]}
    scaling |= {name: args.get(prefix + name) for name in (_ORIGINAL, "beta_fast", "beta_slow")}
    if args["mscale_all_dim"]:
        scaling |= {name: args[name] for name in ("mscale", "mscale_all_dim")}
    return scaling


def _read_mtp(fields: Fields) -> dict[str, Any]:
    name = "num_nextn_predict_layers" if "num_nextn_predict_layers" in fields else "num_mtp_layers"
    return {"mtp_num_layers": fields.count(name, 0, least=0) or None}


def _write_mtp(args: Args) -> dict[str, Any]:
    return {"num_nextn_predict_layers": args.get("mtp_num_layers") or 0}


MULTI_TOKEN_PREDICTION = Setting(_read_mtp, _write_mtp)


def _read_multipliers(fields: Fields) -> dict[str, Any]:
    """Megatron's options for muP are three of Granite's four. It has none for the blocks' outputs, and needs none.

    Its residual stream is Granite's divided by `residual_multiplier`. Only RMS norms read that stream, and with their
    epsilon scaled to match they give what they gave before. So no weight changes, and nor does any gradient.
    """
    residual = fields.number("residual_multiplier")
    head = GROUPED_QUERIES.read(fields)["kv_channels"]
    return {
        "layernorm_epsilon": fields.number("rms_norm_eps") / residual**2,
        "mup_embedding_mult": fields.number("embedding_multiplier") / residual,
        "mup_output_mult": 1 / fields.number("logits_scaling"),
        # The scale of the scores has no flag. It is the root of this, divided by the head's size.
        "mup_base_head_dim": float(fields.number("attention_multiplier") * head) ** 2,
    }


def _write_multipliers(args: Args) -> dict[str, Any]:
    return {
        "residual_multiplier": 1.0,
        "embedding_multiplier": args["mup_embedding_mult"],
        "logits_scaling": 1 / args["mup_output_mult"],
        "attention_multiplier": args["softmax_scale"] or args["kv_channels"] ** -0.5,
    }


MULTIPLIERS = Setting(_read_multipliers, _write_multipliers)  # goes after DECODER, whose epsilon it replaces
