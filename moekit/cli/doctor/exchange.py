"""The check of the all-to-all dispatcher, on every rank of torch's default process group."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.autograd.profiler import profile

from moekit.cli.doctor.problems import (
    BF16,
    compare_with_exact,
    draw_routing,
    exact_experts,
    exact_step,
    layer_config,
    token_count,
    without_fallbacks,
)
from moekit.config import DispatchOptions
from moekit.distributed.placement import ExpertPlacement
from moekit.kernels.comparison import Mismatch
from moekit.moe.experts import GroupedMLP
from moekit.moe.routed import LocalExperts, RoutedExperts
from moekit.router.router import Routing
from moekit.token_dispatcher.all_to_all import AllToAllDispatcher


def matches_float64(device: torch.device) -> None:
    """Each rank works out the results for all tokens alone, and compares its share with what the exchange gives."""
    group = dist.group.WORLD
    assert group is not None
    config = layer_config("auto", device)
    exact = exact_experts(config, device)
    all_x, all_dy = torch.randn(2, token_count(device), config.hidden_size).to(device, BF16)
    all_routing = draw_routing(len(all_x), config, device)
    *by_token, exact_dweight1, exact_dweight2 = exact_step(exact, all_x, all_routing, all_dy)

    placement = ExpertPlacement.over(config.num_moe_experts, group)
    own_tokens = _share_of_tokens(len(all_x), group)
    own_experts = list(placement.local_experts)
    expected = [*(each[own_tokens] for each in by_token), exact_dweight1[own_experts], exact_dweight2[own_experts]]

    experts = GroupedMLP(config, ep_rank=placement.ep_rank, ep_size=placement.ep_size).to(device, BF16)
    experts.load_state_dict({name: stack[own_experts] for name, stack in exact.state_dict().items()})
    x = all_x[own_tokens].clone().requires_grad_()
    weights = all_routing.weights[own_tokens].clone().requires_grad_()
    routing = Routing(all_routing.expert_ids[own_tokens].clone(), weights)
    routed = RoutedExperts(placement, group, DispatchOptions())
    routed.dispatcher = all_to_all_dispatcher(placement, group)
    with without_fallbacks(), _requiring_collectives():
        y = routed(x, routing, LocalExperts(experts, experts))
        gradients = torch.autograd.grad(y, [x, weights, experts.weight1, experts.weight2], all_dy[own_tokens])
    compare_with_exact("the exchange", [y, *gradients], expected)


def _share_of_tokens(count: int, group: dist.ProcessGroup) -> slice:
    """The shares differ in size, so that to confuse what is sent with what is received cannot go unnoticed."""
    start, stop = (count * rank**2 // group.size() ** 2 for rank in (group.rank(), group.rank() + 1))
    return slice(start, stop)


def all_to_all_dispatcher(placement: ExpertPlacement, group: dist.ProcessGroup) -> AllToAllDispatcher:
    """A rank that is alone would skip the collectives. Here they are the point, so it keeps its group."""
    dispatcher = AllToAllDispatcher(placement, group)
    dispatcher.group = group
    dispatcher.count_exchange.group = group
    return dispatcher


@contextmanager
def _requiring_collectives() -> Iterator[None]:
    """The counts must be gathered, and rows must go out and back, in forward and again in backward."""
    with profile() as profiler:  # unlike a dispatch mode, it leaves the layer on its usual path
        yield
    calls = Counter(event.name for event in profiler.function_events)
    gathers = calls["c10d::_allgather_base_"]
    exchanges = calls["c10d::alltoall_base_"]
    if gathers < 1 or exchanges < 4:
        raise Mismatch(f"{gathers} all-gathers and {exchanges} all-to-alls ran, where at least 1 and 4 are needed")
