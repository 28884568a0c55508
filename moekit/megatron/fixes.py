"""Patches for faults of Megatron's that a real job meets: without Transformer Engine and Apex, or mostly frozen."""

import copy
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.optimizer import ChainedOptimizer, distrib_optimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.transformer import multi_token_prediction
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import Tensor

from moekit.megatron.compat import GET_OPTIMIZER_STATES, SET_OPTIMIZER_STATES, SYNCHRONIZE_STEPS, UNDEFINED_NAMES
from moekit.megatron.patching import Patches, applied, override_attrs, wrap_permanently, wrapped


@contextmanager
def torch_fallbacks() -> Iterator[None]:
    """Fix what Megatron falls back on, on any device, when Transformer Engine and Apex are missing.

    Without this, torch's norms refuse sequence parallelism, and multi-token prediction does not build.
    It includes `fix_torch_adam`. Blocks may overlap.
    """
    with _MODULE_FALLBACKS, _ADAM:
        yield


@functools.cache
def fix_torch_adam() -> None:
    """For the whole process. Without it, a resumed distributed optimizer that falls back on torch's Adam diverges."""
    _ADAM.__enter__()


class _SharedPatches:
    """Patches that are applied once, and undone when the last block that uses them ends, in any order."""

    def __init__(self, patches: Callable[[], Patches]) -> None:
        self._patches = patches
        self._undo = ExitStack()
        self._users = 0

    def __enter__(self) -> None:
        if not self._users:
            self._undo.enter_context(applied(self._patches()))
        self._users += 1

    def __exit__(self, *error: object) -> None:
        self._users -= 1
        if not self._users:
            self._undo.close()


def _modules() -> Patches:
    real_new = WrappedTorchNorm.__new__

    def new_norm(cls: type, config: Any, *args: Any, **kwargs: Any) -> torch.nn.Module:
        """A norm works on any slice of the sequence, provided that its gradients are summed over the slices."""
        unsplit = copy.copy(config)
        unsplit.sequence_parallel = False
        norm = real_new(cls, unsplit, *args, **kwargs)
        for parameter in norm.parameters():
            parameter.sequence_parallel = config.sequence_parallel  # finalize_model_grads sums these
        return norm

    yield WrappedTorchNorm, "__new__", new_norm
    for module, name in UNDEFINED_NAMES:
        yield module, name, None
    # 0.21's multi-token prediction asks whether a module is of two classes that only Transformer Engine brings.
    if not HAVE_TE and hasattr(multi_token_prediction, "is_inference_column_parallel_linear"):
        yield multi_token_prediction, "is_inference_column_parallel_linear", lambda module: False


def _adam() -> Patches:
    """The distributed optimizer assumes a fused Adam's single step count. torch's has one per parameter."""
    if distrib_optimizer.HAVE_APEX_OR_TE:
        return

    def step_with_ready_grads(real_step: Callable[..., Any], self: Any) -> Any:
        self._steps_taken = getattr(self, "_steps_taken", 0) + 1
        return real_step(self)

    def state_dict(real_save: Callable[..., Any], self: Any) -> Any:
        """Loading starts by asking for the state, which torch's Adam lacks until its first step.

        The experts' optimizer on a dense stage never has any, and yet rank 0's step count is saved for all ranks.
        """
        if not any(group["params"] for group in self.optimizer.param_groups):
            with mock.patch.dict(self.optimizer.state, none={"step": torch.tensor(getattr(self, "_steps_taken", 0.0))}):
                return real_save(self)
        if not self.optimizer.state:
            for group in self.optimizer.param_groups:
                for parameter in group["params"]:
                    moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                    self.optimizer.state[parameter] = {"step": torch.tensor(0.0), **moments}
        return real_save(self)

    def load_state_dict(real_load: Callable[..., Any], self: Any, state_dict: Any) -> None:
        """Megatron gives all parameters one step tensor, which each of them would then advance."""
        real_load(self, state_dict)
        self._steps_taken = state_dict["optimizer"]["param_groups"][0]["step"]
        for state in self.optimizer.state.values():
            state["step"] = state["step"].clone()

    @torch.no_grad()  # in fp32 the main parameter is a view of the real one
    def set_states(real_set: Callable[..., Any], self: Any, model_param: Any, tensors: dict[str, Any]) -> Any:
        """Keep the step just loaded: among a parameter's tensors, Megatron has none or a placeholder."""
        step = getattr(self, GET_OPTIMIZER_STATES)(model_param).get("step")
        return real_set(self, model_param, tensors if step is None else tensors | {"step": step})

    yield from wrapped(DistributedOptimizer, "step_with_ready_grads", step_with_ready_grads)
    yield from wrapped(DistributedOptimizer, "state_dict", state_dict)
    yield from wrapped(DistributedOptimizer, "load_state_dict", load_state_dict)
    yield from wrapped(DistributedOptimizer, SET_OPTIMIZER_STATES, set_states)


_MODULE_FALLBACKS = _SharedPatches(_modules)
_ADAM = _SharedPatches(_adam)


# For a model that is mostly frozen, as it is for LoRA.


def keep_gradients_under_recompute() -> None:
    """Megatron's recompute is reentrant: the parameters inside get a gradient only if the input needs one, which a
    frozen embedding's output does not. The fix is for the whole process, since a layer does not know its block."""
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
    """Megatron chains one optimizer for the experts to one for the rest, and fails to save one that is empty."""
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
