"""What the router's parts hand to each other, and what comes out."""

from typing import NamedTuple

import torch
from torch import Tensor

from moekit.kernels.activations import working_dtype
from moekit.kernels.routing import TopK, TopKRule
from moekit.router.options import RouterOptions

Count = int | Tensor  # a number on the host where it is known there, which saves small kernels


class Routing(NamedTuple):
    expert_ids: Tensor  # [T, k] int64, best first; -1 for padding and for a dropped route
    weights: Tensor  # [T, k] in at least fp32; 0 where the id is -1


Routing.__module__ = "moekit.router.router"  # the name in saved files, which torch's `safe_globals` must match


def widened(routing: Routing) -> Routing:
    """Another's router may give 16-bit weights. Ids and counts travel in the weights' dtype, and need more."""
    ids, weights = routing
    return Routing(ids, weights.to(working_dtype(weights.dtype)))


class Noise(NamedTuple):
    clean: Tensor  # [T, E], the logits before it
    spread: Tensor  # [T, E], its standard deviation


class Batch(NamedTuple):
    """One call's tokens, and what the gate and the top-k have made of them."""

    options: RouterOptions
    rule: TopKRule
    training: bool
    shape: torch.Size  # of the input, without H
    padding: Tensor | None  # [T]
    cu_seqlens: Tensor | None
    num_tokens: Count  # that are not padding
    logits: Tensor  # [T, E]
    noise: Noise | None
    top_k: TopK


def count_tokens(logits: Tensor, padding: Tensor | None) -> Count:
    """A traced graph gets a tensor, or it would hold on to one number of tokens.

    A dispatch mode does not. It may cover a forward pass and not its recompute, and both must save the same tensors.
    """
    if padding is not None:
        return (~padding).sum()
    count = logits.shape[0]
    is_traced = torch.compiler.is_compiling() or not isinstance(count, int)
    return logits.new_full((), count, dtype=torch.int64) if is_traced else count


def at_least_one(count: Count) -> Count:
    return count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1)


def check_input(x: Tensor, padding_mask: Tensor | None, weight: Tensor) -> None:
    """`x` [..., H] and `padding_mask` [...], for a router whose `weight` is [E, H]."""
    hidden = weight.shape[1]
    if x.shape[-1:] != (hidden,) or not x.is_floating_point():
        raise ValueError(f"The input must be floating point [..., {hidden}], but is {x.dtype} {list(x.shape)}.")
    if x.device != weight.device:
        raise ValueError(f"The input is on {x.device}, but the layer is on {weight.device}.")
    if padding_mask is not None and (padding_mask.shape != x.shape[:-1] or padding_mask.dtype != torch.bool):
        raise ValueError(
            f"padding_mask must be torch.bool {list(x.shape[:-1])}, with True for padding, "
            f"but is {padding_mask.dtype} {list(padding_mask.shape)}."
        )
