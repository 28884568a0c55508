"""What the engine has to be told about a family of models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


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
