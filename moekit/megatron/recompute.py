"""Recompute in a model whose embedding is frozen, as it is for LoRA.

Megatron's recompute is reentrant: the parameters inside it get a gradient only if its input needs one.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import Tensor

from moekit.megatron.patching import wrap_permanently


def keep_gradients_under_recompute() -> None:
    """For the whole process, since a layer does not know the block that recomputes it."""
    wrap_permanently(TransformerBlock, "forward", _with_input_in_graph)
    if hybrid := sys.modules.get("megatron.core.models.hybrid.hybrid_block"):
        wrap_permanently(hybrid.HybridStack, "forward", _with_input_in_graph)


def _with_input_in_graph(forward: Callable[..., Any], block: Any, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
    if block.config.recompute_granularity and block.training and torch.is_grad_enabled():
        if block.pre_process:
            hidden_states = _in_graph(hidden_states, block)
        else:
            block.input_tensor = _in_graph(block.input_tensor, block)
    return forward(block, hidden_states, *args, **kwargs)


def _in_graph(x: Any, block: torch.nn.Module) -> Any:
    if isinstance(x, Tensor) and not x.requires_grad and any(each.requires_grad for each in block.parameters()):
        return x.detach().requires_grad_()
    return x
