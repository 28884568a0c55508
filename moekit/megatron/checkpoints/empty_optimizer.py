"""Saving a distributed optimizer when only experts train, as with LoRA.

Megatron chains one optimizer for the experts to one for the rest, and fails when it asks the empty one for its state.
"""

from collections.abc import Callable
from typing import Any

from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject
from megatron.core.optimizer import ChainedOptimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

from moekit.megatron.compat import SYNCHRONIZE_STEPS
from moekit.megatron.fallbacks import fix_torch_adam
from moekit.megatron.patching import override_attrs, wrap_permanently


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
