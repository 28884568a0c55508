"""The built-in policies, by the `model_type` of their family's config."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.families import MIXTRAL_NAMES, QWEN3_MOE_NAMES
from moekit.sharding.policy import Policy, SparseMLP, Split
from moekit.transformers_internals import SPLIT_QKV

_LLAMA_ATTENTION = Split(
    columns=("q_proj", "k_proj", "v_proj"),
    rows=("o_proj",),
    heads=("num_attention_heads", "num_key_value_heads"),
    dropout="attention_dropout",
)

LLAMA = Policy(
    embedding="embed_tokens",
    layers="layers",
    last=("norm",),
    splits={"self_attn": _LLAMA_ATTENTION, "mlp": Split(columns=("gate_proj", "up_proj"), rows=("down_proj",))},
)

# Llama with an MoE block in each layer.
MIXTRAL = replace(LLAMA, splits={"self_attn": _LLAMA_ATTENTION}, moe=SparseMLP(stored_as=MIXTRAL_NAMES.stored_as()))

# Llama with an MoE block in some layers or all. Its norms of each head need no rule.
QWEN3_MOE = replace(LLAMA, moe=SparseMLP(stored_as=QWEN3_MOE_NAMES.stored_as()))


def _fused_bloom_attention(
    attention: Any, hidden_states: Tensor, residual: Tensor, alibi: Tensor, attention_mask: Tensor, **_: Any
) -> tuple[Tensor, None]:
    """ALiBi as the additive mask of `scaled_dot_product_attention`, a path that transformers lacks for BLOOM."""
    query, key, value = getattr(attention, SPLIT_QKV)(attention.query_key_value(hidden_states))
    bias = alibi.unflatten(0, query.shape[:2]) + attention_mask
    # Padding on the left may see no key, and transformers then gives it the mean of all values. So does this, without
    # the huge scores from which fused kernels cannot rebuild the probabilities in backward.
    blind = (attention_mask <= torch.finfo(attention_mask.dtype).min).all(-1, keepdim=True)
    query = query.masked_fill(blind, 0)
    bias = bias.masked_fill(blind, 0).to(query.dtype)
    context = F.scaled_dot_product_attention(
        query, key, value, bias, attention.attention_dropout.p * attention.training
    )
    output = attention.dense(context.transpose(1, 2).flatten(2))
    return residual + F.dropout(output, attention.hidden_dropout, attention.training), None


# Its fused QKV matrix is ordered by head, so it splits as any other does.
BLOOM = Policy(
    embedding="word_embeddings",
    first=("word_embeddings_layernorm",),
    layers="h",
    layers_return_tuples=True,
    last=("ln_f",),
    splits={
        "self_attention": Split(
            columns=("query_key_value",),
            rows=("dense",),
            heads=("n_head",),
            divide=("num_heads",),
            per_head=("alibi",),
            dropout="attention_dropout",
            fused=_fused_bloom_attention,
        ),
        "mlp": Split(columns=("dense_h_to_4h",), rows=("dense_4h_to_h",)),
    },
    requires={"slow_but_exact": False},  # which slices the rows' weights itself, and leaves out their biases
)

POLICIES = {"bloom": BLOOM, "llama": LLAMA, "mixtral": MIXTRAL, "qwen3_moe": QWEN3_MOE}


def register_policy(model_type: str, policy: Policy) -> None:
    """Have `shard` use `policy` for the models whose config has this `model_type`."""
    if not (isinstance(model_type, str) and isinstance(policy, Policy)):
        raise ValueError(
            f"register_policy takes a config's model_type and a Policy, not {model_type!r} and {policy!r}."
        )
    POLICIES[model_type] = policy
