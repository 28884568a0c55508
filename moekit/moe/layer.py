"""The MoE layer: route, dispatch, compute, combine."""

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moekit.config import Config
from moekit.kernels.fused import autocast_input
from moekit.moe.experts import Experts, GroupedMLP, SequentialMLP
from moekit.router.router import Router
from moekit.token_dispatcher import Dispatcher, build_dispatcher


class MoELayer(nn.Module):
    """A Mixture-of-Experts feed-forward layer, with its experts spread over the ranks of `ep_group`.

    Every rank of the group holds the whole router, passes its own tokens, and must call the layer, and
    backward, as often as the others do.
    """

    def __init__(self, config: Config, ep_group: ProcessGroup | None = None) -> None:
        super().__init__()
        ep_rank, ep_size = (0, 1) if ep_group is None else (ep_group.rank(), ep_group.size())
        experts = GroupedMLP if config.moe_grouped_gemm else SequentialMLP
        self.config = config
        self.router = Router(config, ep_size=ep_size)
        self.token_dispatcher = build_dispatcher(config.num_moe_experts, ep_group, getattr(config, "backend", "auto"))
        self.experts = experts(config, ep_rank=ep_rank, ep_size=ep_size)

    def forward(self, x: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        """[..., H] -> [..., H]. `padding_mask` is `x.shape[:-1]`; True marks padding, whose output is zero."""
        return run_moe(self.router, self.token_dispatcher, self.experts, x, padding_mask)


def run_moe(router: Router, dispatcher: Dispatcher, experts: Experts, x: Tensor, padding_mask: Tensor | None) -> Tensor:
    """The forward pass of this layer and of Megatron's."""
    x = x.contiguous()  # so that the router and the experts keep one tensor between them
    routing = router(x, padding_mask, as_ids=True)
    tokens, _ = autocast_input(x.view(-1, x.shape[-1]))  # before the network, which then carries half
    experts_train = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in experts.parameters())

    work = dispatcher.dispatch(tokens, routing, experts_train)
    results = experts(work.rows, work.expert_ids, work.weights, work.num_routes)
    return dispatcher.combine(results, work.handle).view(x.shape)
