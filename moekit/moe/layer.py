"""The MoE layer: route, dispatch, compute, combine."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moekit.config.megatron_fields import ONLY_UNDER_MEGATRON
from moekit.config.options import Config, check_values
from moekit.kernels.fused import autocast_input
from moekit.moe.data_parallel import check_not_replicated
from moekit.moe.experts import GroupedMLP, SequentialMLP
from moekit.moe.shared import SharedExpert
from moekit.router.router import Router
from moekit.token_dispatcher import Dispatcher, build_dispatcher
from moekit.token_dispatcher.passes import run_earlier_passes


class MoELayer(nn.Module):
    """A Mixture-of-Experts feed-forward layer, with its experts spread over the ranks of `ep_group`.

    Every rank of the group holds the whole router, passes its own tokens, and must call the layer, and
    backward, as often as the others do. The router's losses are taken over the tokens of `sequence_group`, the
    ranks that split the same sequences, and `global_aux_loss` over those of `batch_group`, by default `ep_group`.
    `router` is `Router`, or a subclass that takes its arguments.
    """

    def __init__(
        self,
        config: Config,
        ep_group: ProcessGroup | None = None,
        *,
        sequence_group: ProcessGroup | None = None,
        batch_group: ProcessGroup | None = None,
        router: type[Router] = Router,
    ) -> None:
        super().__init__()
        check_values(config, ONLY_UNDER_MEGATRON, "Outside moekit.megatron, moekit")
        ep_rank, ep_size = (0, 1) if ep_group is None else (ep_group.rank(), ep_group.size())
        experts = GroupedMLP if config.moe_grouped_gemm else SequentialMLP
        self.config, self._most_rows = config, getattr(config, "max_rows_per_pass", None)
        batch_group = batch_group or ep_group or sequence_group
        self.router = router(config, ep_size=ep_size, sequence_group=sequence_group, batch_group=batch_group)
        backend = getattr(config, "backend", "auto")
        self.token_dispatcher = build_dispatcher(config, ep_group, backend, in_passes=bool(self._most_rows))
        self.experts = experts(config, ep_rank=ep_rank, ep_size=ep_size)
        self.shared_experts = SharedExpert(config) if config.moe_shared_expert_intermediate_size else None

    def forward(
        self,
        x: Tensor,
        padding_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        expert_ids: Tensor | None = None,
    ) -> Tensor:
        """[..., H] -> [..., H]. Padding's output is zero. `Router.route` describes the other arguments."""
        check_not_replicated(self.experts, self.token_dispatcher.group)
        parts = Parts(
            self.router, self.token_dispatcher, self.experts, self.experts, self.shared_experts, self._most_rows
        )
        return run_moe(parts, x, padding_mask, cu_seqlens=cu_seqlens, expert_ids=expert_ids)


class Parts(NamedTuple):
    router: Router
    dispatcher: Dispatcher
    experts: nn.Module
    compute: Callable[..., Tensor]  # runs `experts` on the fields of a `Delivery`
    shared: Callable[[Tensor], Tensor] | None
    max_rows_per_pass: int | None


def run_moe(parts: Parts, x: Tensor, padding_mask: Tensor | None, **routing_options: Any) -> Tensor:
    """The forward pass of this layer and of Megatron's."""
    router, dispatcher, experts, compute, shared, most_rows = parts
    x = x.contiguous()  # so that the router and the experts keep one tensor between them
    if router._balancer.has_collectives:
        dispatcher.check_agreement(x.device)
    routing = router(x, padding_mask, as_ids=True, **routing_options)
    parcel = dispatcher.pack(as_tokens(x), routing, is_training(experts), most_rows)

    padding_mask = None if router._serves_padding else padding_mask
    if router.config.moe_shared_expert_overlap:
        arrival, extra = dispatcher.send(parcel), _run_shared(shared, x, padding_mask)
    else:
        extra, arrival = _run_shared(shared, x, padding_mask), dispatcher.send(parcel)
    earlier = run_earlier_passes(dispatcher, parcel, compute, experts)
    del parcel

    work = dispatcher.open(arrival())
    rows = dispatcher.send_back(compute(work.rows, work.expert_ids, work.weights, work.num_routes), work.handle)
    y = dispatcher.unpack(rows if earlier is None else torch.cat([earlier, rows]), work.handle).view(x.shape)
    return y if extra is None else y + extra


def as_tokens(x: Tensor) -> Tensor:
    """[T, H], cast for autocast before the network, which then carries half."""
    return autocast_input(x.reshape(-1, x.shape[-1]))[0]


def is_training(experts: nn.Module) -> bool:
    return torch.is_grad_enabled() and any(parameter.requires_grad for parameter in experts.parameters())


def without_padding(x: Tensor, padding_mask: Tensor | None) -> Tensor:
    return x if padding_mask is None else x.masked_fill(padding_mask[..., None], 0)


def _run_shared(shared: Callable[[Tensor], Tensor] | None, x: Tensor, padding_mask: Tensor | None) -> Tensor | None:
    return None if shared is None else without_padding(shared(without_padding(x, padding_mask)), padding_mask)
