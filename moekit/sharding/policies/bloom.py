"""BLOOM. Its fused QKV matrix is ordered by head, so it splits as any other does."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.sharding.policy import Policy, Split


def fused_attention(
    attention: Any, hidden_states: Tensor, residual: Tensor, alibi: Tensor, attention_mask: Tensor, **_: Any
) -> tuple[Tensor, None]:
    """ALiBi as the additive mask of `scaled_dot_product_attention`, a path that transformers lacks for BLOOM."""
    query, key, value = attention._reshape(attention.query_key_value(hidden_states))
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
            fused=fused_attention,
        ),
        "mlp": Split(columns=("dense_h_to_4h",), rows=("dense_4h_to_h",)),
    },
    requires={"slow_but_exact": False},  # which slices the rows' weights itself, and leaves out their biases
)
