"""What the engine has to be told about a family of models, and the built-in policies by their `model_type`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.families import MIXTRAL_NAMES, QWEN3_MOE_NAMES
from moekit.transformers_internals import SPLIT_QKV


@dataclass(frozen=True, kw_only=True)
class Split:
    """A module, such as an attention or an MLP, whose inner width is split over the `tp` ranks.

    Its first argument goes to the `columns`, whose outputs are split. The outputs of the `rows` are summed.
    """

    columns: tuple[str, ...]
    rows: tuple[str, ...]
    heads: tuple[str, ...] = ()  # fields of the config that `tp` must divide
    divide: tuple[str, ...] = ()  # attributes of the module that are divided by `tp`
    per_head: tuple[str, ...] = ()  # keyword arguments of the shape [batch · heads, ...]
    dropout: str | None = None  # the config's field for any dropout between the columns and the rows
    fused: Callable[..., Any] | None = None  # the forward method under `fused_attention`


@dataclass(frozen=True, kw_only=True)
class SparseMLP:
    """A family's own MoE block. Its gate returns logits, weights and ids, and its experts are transformers' usual."""

    path: str = "mlp"
    gate: str = "gate"
    experts: str = "experts"
    # Where a layer's tensors have other names on disk. `{}` is an expert's id, and several names are joined by rows.
    stored_as: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Paths start at the base model, and those in `splits` and `moe` at a layer. Any head is on the last stage."""

    embedding: str  # on the first stage, and split by vocabulary
    first: tuple[str, ...] = ()  # what else only the first stage holds
    layers: str
    layers_return_tuples: bool = False  # with the hidden states first
    last: tuple[str, ...]  # what only the last stage holds, in the order in which it runs
    splits: Mapping[str, Split]  # where a layer has an MoE block at such a path, that is spread instead
    moe: SparseMLP | None = None
    lm_head: str = "lm_head"  # beside the base model. It is split as the embedding is, and may be tied to it
    requires: Mapping[str, Any] = field(default_factory=dict)  # values that the config must have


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
