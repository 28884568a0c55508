"""Llama."""

from moekit.sharding.policy import Policy, Split

ATTENTION = Split(
    columns=("q_proj", "k_proj", "v_proj"),
    rows=("o_proj",),
    heads=("num_attention_heads", "num_key_value_heads"),
    dropout="attention_dropout",
)

LLAMA = Policy(
    embedding="embed_tokens",
    layers="layers",
    last=("norm",),
    splits={"self_attn": ATTENTION, "mlp": Split(columns=("gate_proj", "up_proj"), rows=("down_proj",))},
)
