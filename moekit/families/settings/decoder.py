"""The stack of pre-norm layers, with RMS norms and a gated MLP, that every family has, and what some add to it."""

from typing import Any

from moekit.families.fields import Fields
from moekit.families.settings import Args, Setting, count, number, opposite, rate
from moekit.families.settings.attention import GROUPED_QUERIES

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
