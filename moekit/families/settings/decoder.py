"""What every family has: a stack of pre-norm layers with RMS norms and a gated MLP."""

from typing import Any

from moekit.families.fields import Fields
from moekit.families.settings import Args, Setting, count, number, opposite, rate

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

SWIGLU_WITHOUT_BIASES = {"normalization": "RMSNorm", "swiglu": True, "add_bias_linear": False}
SILU = {"hidden_act": ("silu", "swish")}
OFF = (None, False)


def _read_mtp(fields: Fields) -> dict[str, Any]:
    name = "num_nextn_predict_layers" if "num_nextn_predict_layers" in fields else "num_mtp_layers"
    return {"mtp_num_layers": fields.count(name, 0, least=0) or None}


def _write_mtp(args: Args) -> dict[str, Any]:
    return {"num_nextn_predict_layers": args.get("mtp_num_layers") or 0}


MULTI_TOKEN_PREDICTION = Setting(_read_mtp, _write_mtp)
