"""PEFT's LoRA on `target_parameters`, such as the stacked experts. This file does not import PEFT.

PEFT adds an adapter to the whole parameter, from outside its module, where a rank has only a shard. Here the adapter is
added inside the module, to the experts that this rank computes. The adapters themselves are dense weights.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moekit.kernels.eager import without_autocast
from moekit.sharding.layout import Layout
from moekit.sharding.parameters import Slot, slots_of, with_local_tensors, with_tensors, wrap
from moekit.sharding.plan import Plan, is_parameter_wrapper


def adapt_inside(model: nn.Module, plan: Plan, layout: Layout, partial_gradients: set[Slot]) -> None:
    experts = {each.experts for each in plan.sparse}
    wrapper: Any
    for wrapper in filter(is_parameter_wrapper, model.modules()):
        base = wrapper.get_base_layer()
        # Each `tp` rank has other experts, or sends them other tokens.
        is_partial = layout.tp.size() > 1 if base in experts else (base, wrapper.parameter_name) in partial_gradients
        factors = dict.fromkeys(slots_of(wrapper.lora_A) + slots_of(wrapper.lora_B), is_partial)
        share = layout.experts.get_local_rank() if base in experts else 0
        wrap(base, partial(_with_adapters, wrapper, factors, share))
        wrapper.forward = wrapper.base_layer.__call__


def _with_adapters(
    wrapper: Any, factors: dict[Slot, bool], share: int, forward: Callable, /, *args: Any, **kwargs: Any
) -> Any:
    base = wrapper.get_base_layer()
    weight = with_local_tensors(factors, _adapted, wrapper, share)
    return with_tensors({(base, wrapper.parameter_name): weight}, forward, *args, **kwargs)


def _adapted(wrapper: Any, share: int) -> Tensor:
    """The parameter with its active adapters. Of a stack of experts the module holds only the `share`-th run."""
    weight = wrapper.get_param()
    if wrapper.merged or wrapper.disable_adapters:
        return weight
    own = slice(share * len(weight), (share + 1) * len(weight))
    with without_autocast(weight):
        for name in filter(wrapper.lora_A.__contains__, wrapper.active_adapters):
            if weight.ndim == 3:
                left, right, scale = wrapper.get_delta_factors(name)
                weight = torch.baddbmm(weight, left[own], right[own], alpha=scale)
            else:
                weight = weight + wrapper.get_delta_weight(name)
    return weight
