"""The heads of attention, and the tokens that each layer sees."""

from typing import Any

from moekit.families.fields import Fields
from moekit.families.settings import Args, Setting, count

_KINDS = ("full_attention", "sliding_attention")  # by whether a layer has a window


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
    kinds = fields.get("layer_types") or [_KINDS[layer % 2 == 0] for layer in range(layers)]
    if not isinstance(kinds, list) or len(kinds) != layers or not all(kind in _KINDS for kind in kinds):
        raise fields.wrong_kind("layer_types", f"{' or '.join(_KINDS)} for each of {layers} layers")
    has_window = list(map(_KINDS.index, kinds))
    if not any(has_window):
        return {"window_size": None}
    return {"window_size": (fields.count("sliding_window") - 1, 0), "window_attn_skip_freq": has_window}


def _write_layer_types(args: Args) -> dict[str, Any]:
    size = args.get("window_size")
    has_window = args.get("window_attn_skip_freq") or [bool(size)] * args["num_layers"]
    return {"layer_types": [_KINDS[each] for each in has_window]} | ({"sliding_window": size[0] + 1} if size else {})


WINDOW_BY_LAYER = Setting(_read_layer_types, _write_layer_types)
