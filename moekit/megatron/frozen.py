"""Fixes to Megatron for a model that is mostly frozen, as it is for LoRA.

Its recompute is reentrant: the parameters inside get a gradient only if the input needs one, which a frozen embedding's
output does not. And it chains one optimizer for the experts to one for the rest, and fails to save one that is empty.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject
from megatron.core.optimizer import ChainedOptimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import Tensor

from moekit.megatron.compat import SYNCHRONIZE_STEPS
from moekit.megatron.fallbacks import fix_torch_adam
from moekit.megatron.patching import override_attrs, wrap_permanently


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


def let_empty_optimizers_save() -> None:
    fix_torch_adam()  # first, so that the wrappers below are around that one's
    wrap_permanently(DistributedOptimizer, "state_dict", _no_state)
    wrap_permanently(DistributedOptimizer, "load_state_dict", _no_state)
    wrap_permanently(DistributedOptimizer, "sharded_state_dict", _placeholder)
    wrap_permanently(ChainedOptimizer, SYNCHRONIZE_STEPS, _without_empty_links)


def _no_state(method: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    return {} if optimizer.is_stub_optimizer else method(optimizer, *args, **kwargs)


def _placeholder(method: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """An empty dictionary would not come back from a load, and the chain counts its entries."""
    if optimizer.is_stub_optimizer:
        return {"is_empty": LocalNonpersistentObject(True)}
    return method(optimizer, *args, **kwargs)


def _without_empty_links(method: Callable[..., Any], chain: Any) -> Any:
    links = [each for each in chain.chained_optimizers if not getattr(each, "is_stub_optimizer", False)]
    with override_attrs(chain, chained_optimizers=links):
        return method(chain)
