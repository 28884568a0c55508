"""The gates of the sparse-MoE papers. Their noise, random skips and capacity apply in training mode only."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moekit.kernels.activations import working_dtype
from moekit.kernels.permutation import count_slots
from moekit.kernels.routing import fill_padding
from moekit.router.balancer import Batch, Noise
from moekit.router.capacity import over_capacity
from moekit.router.gating import gate
from moekit.router.losses import balance_slopes, squared_variation, summed
from moekit.router.router import Router

_LEAST_NOISE = 0.01  # the load loss divides by the noise's spread


class NoisyRouter(Router):
    """Shazeer et al. (arXiv 1701.06538): top-k of logits with learned Gaussian noise, from weights that start at 0."""

    _gate_loss_names = ("importance_loss", "load_loss")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.noise_weight = nn.Parameter(torch.zeros_like(self.weight))
        vars(self.noise_weight).update(vars(self.weight))  # Megatron's marks: it is reduced as the weight is

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        for parameter in self.parameters():
            parameter.zero_()

    def _add_noise(self, logits: Tensor, tokens: Tensor, padding: Tensor | None) -> tuple[Tensor, Noise | None]:
        if not self.training:
            return logits, None
        wide = working_dtype(logits.dtype)
        spread = F.softplus(gate(tokens, self.noise_weight, None, padding, logits.dtype).to(wide)) + _LEAST_NOISE
        return logits + torch.randn_like(spread) * spread, Noise(logits.to(wide), spread)

    def _gate_losses(self, batch: Batch) -> list[Tensor]:
        assert batch.noise is not None
        (clean, spread), (ids, weights, *_), k = batch.noise, batch.routed, batch.rule.k
        gates = torch.zeros_like(clean).scatter_add(1, ids.clamp(min=0), weights)
        # An expert's chance of being chosen if its own noise were drawn again: it must beat the k-th of the others.
        best = F.pad(batch.logits, (0, 1), value=-1e9).topk(k + 1).values  # with k = E there is nobody to beat
        rival = torch.where(batch.logits > best[:, k:], best[:, k:], best[:, k - 1 : k])
        chances = fill_padding(torch.special.ndtr((clean - rival) / spread), batch.padding)
        return [squared_variation(each.sum(0), self._balancer.sequence_group) for each in (gates, chances)]


class SwitchRouter(Router):
    """Fedus et al. (arXiv 2101.03961). Its maths are all options of the config, which `GATES` sets."""

    def _drop(self, ids: Tensor, weights: Tensor, num_tokens: Tensor) -> tuple[Tensor, Tensor]:
        return super()._drop(ids, weights, num_tokens) if self.training else (ids, weights)


class GShardRouter(Router):
    """Lepikhin et al. (arXiv 2006.16668): top-2, in which a light second expert is likely to be skipped."""

    _gate_loss_names = ("first_choice_loss",)

    def _drop(self, ids: Tensor, weights: Tensor, num_tokens: Tensor) -> tuple[Tensor, Tensor]:
        if not self.training:
            return ids, weights
        first, second = weights.detach().unbind(1)
        skipped = torch.rand_like(second) * (first + second) >= 2 * second
        dropped = F.pad(skipped[:, None], (1, 0))
        if self.config.moe_expert_capacity_factor is not None:  # transposed, so that all first choices queue first
            queue, policy = ids.masked_fill(dropped, -1).T, self.config.moe_token_drop_policy
            dropped = dropped | over_capacity(queue, weights.T, self._capacity(num_tokens), policy).T
        return ids.masked_fill(dropped, -1), weights.masked_fill(dropped, 0)

    def _gate_losses(self, batch: Batch) -> list[Tensor]:
        routed = batch.routed
        counts = summed(count_slots(routed.ids[:, :1], len(self.weight)), self._balancer.sequence_group)
        return [(routed.prob_sums * balance_slopes(counts, 1, routed.prob_sums.dtype)).sum()]


class Gate(NamedTuple):
    router: type[Router]
    fields: dict[str, Any]  # of the config


GATES = {
    "naive": Gate(Router, {}),
    "noisy": Gate(NoisyRouter, {}),
    "switch": Gate(
        SwitchRouter,
        {
            "moe_router_topk": 1,
            "moe_router_pre_softmax": True,
            "moe_input_jitter_eps": 0.01,
            "moe_expert_capacity_factor": 1.25,
            "moe_token_drop_policy": "position",
        },
    ),
    "gshard": Gate(
        GShardRouter, {"moe_router_topk": 2, "moe_expert_capacity_factor": 1.0, "moe_token_drop_policy": "position"}
    ),
}


def router_class(gate: object) -> type[Router]:
    if isinstance(gate, str) and gate in GATES:
        return GATES[gate].router
    if isinstance(gate, type) and issubclass(gate, Router):
        return gate
    raise ValueError(f"gate={gate!r} is not known. Use {', '.join(map(repr, GATES))}, or a subclass of moekit.Router.")
