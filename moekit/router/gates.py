"""The gates of the sparse-MoE papers. Their noise, random skips and capacity apply in training mode only."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moekit.distributed.collectives import summed
from moekit.kernels.dtypes import working_dtype
from moekit.kernels.permute.permutation import count_slots
from moekit.kernels.route.gating import gating_linear
from moekit.kernels.route.routing import fill_padding
from moekit.router.losses import balance_slopes, squared_variation
from moekit.router.options import Batch, Noise
from moekit.router.router import Router
from moekit.router.selection import over_capacity
from moekit.router.statistics import RunningStats

_LEAST_NOISE = 0.01  # the load loss divides by the noise's spread


class NoisyRouter(Router):
    """Shazeer et al. (arXiv 1701.06538): top-k of logits with learned Gaussian noise, from weights that start at 0."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.noise_weight = nn.Parameter(torch.zeros_like(self.weight))
        vars(self.noise_weight).update(vars(self.weight))  # Megatron's marks: it is reduced as the weight is
        self.compose(
            noise=_add_learned_noise,
            gate_losses=ImportanceAndLoad(),
            statistics=RunningStats(len(self.weight), ImportanceAndLoad.names),
        )

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        for parameter in self.parameters():
            parameter.zero_()


def _add_learned_noise(router: Any, logits: Tensor, tokens: Tensor, padding: Tensor | None) -> tuple[Tensor, Noise]:
    wide = working_dtype(logits.dtype)
    noise_logits = gating_linear(tokens, router.noise_weight, None, padding, logits.dtype)
    spread = F.softplus(noise_logits.to(wide)) + _LEAST_NOISE
    return logits + torch.randn_like(spread) * spread, Noise(logits.to(wide), spread)


class ImportanceAndLoad:
    names: tuple[str, ...] = ("importance_loss", "load_loss")

    def __call__(self, batch: Batch, sequence_group: ProcessGroup | None) -> dict[str, Tensor]:
        assert batch.noise is not None
        clean, spread = batch.noise
        k = batch.rule.k
        gates = torch.zeros_like(clean).scatter_add(1, batch.top_k.ids.clamp(min=0), batch.top_k.weights)
        # An expert's chance of being chosen if its own noise were drawn again: it must beat the k-th of the others.
        best = F.pad(batch.logits, (0, 1), value=-1e9).topk(k + 1).values  # with k = E there is nobody to beat
        rival = torch.where(batch.logits > best[:, k:], best[:, k:], best[:, k - 1 : k])
        chances = fill_padding(torch.special.ndtr((clean - rival) / spread), batch.padding)
        return {
            "importance_loss": squared_variation(gates.sum(0), sequence_group),
            "load_loss": squared_variation(chances.sum(0), sequence_group),
        }


class SwitchRouter(Router):
    """Fedus et al. (arXiv 2101.03961). Its maths are all options of the config, which `GATES` sets."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.compose(drop_rule=_over_capacity_in_training)


def _over_capacity_in_training(ids: Tensor, weights: Tensor, batch: Batch) -> Tensor | None:
    has_capacity = batch.training and batch.options.capacity_factor is not None
    return over_capacity(ids, weights, batch) if has_capacity else None


class GShardRouter(Router):
    """Lepikhin et al. (arXiv 2006.16668): top-2, in which a light second expert is likely to be skipped."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.compose(
            drop_rule=_skip_light_second_experts,
            gate_losses=FirstChoiceLoss(),
            statistics=RunningStats(len(self.weight), FirstChoiceLoss.names),
        )


def _skip_light_second_experts(ids: Tensor, weights: Tensor, batch: Batch) -> Tensor | None:
    if not batch.training:
        return None
    first, second = weights.detach().unbind(1)
    skipped = torch.rand_like(second) * (first + second) >= 2 * second
    dropped = F.pad(skipped[:, None], (1, 0))
    if batch.options.capacity_factor is None:
        return dropped
    queue = ids.masked_fill(dropped, -1).T  # transposed, so that all first choices queue first
    return dropped | over_capacity(queue, weights.T, batch).T


class FirstChoiceLoss:
    names: tuple[str, ...] = ("first_choice_loss",)

    def __call__(self, batch: Batch, sequence_group: ProcessGroup | None) -> dict[str, Tensor]:
        prob_sums = batch.top_k.prob_sums
        counts = summed(count_slots(batch.top_k.ids[:, :1], len(prob_sums)), sequence_group)
        return {"first_choice_loss": (prob_sums * balance_slopes(counts, 1, prob_sums.dtype)).sum()}


class NamedGate(NamedTuple):
    router: type[Router]
    fields: dict[str, Any]  # of the config
    loss_names: tuple[str, ...] = ()


GATES = {
    "naive": NamedGate(Router, {}),
    "noisy": NamedGate(NoisyRouter, {}, ImportanceAndLoad.names),
    "switch": NamedGate(
        SwitchRouter,
        {
            "moe_router_topk": 1,
            "moe_router_pre_softmax": True,
            "moe_input_jitter_eps": 0.01,
            "moe_expert_capacity_factor": 1.25,
            "moe_token_drop_policy": "position",
        },
    ),
    "gshard": NamedGate(
        GShardRouter,
        {"moe_router_topk": 2, "moe_expert_capacity_factor": 1.0, "moe_token_drop_policy": "position"},
        FirstChoiceLoss.names,
    ),
}


def gate_loss_names(router: type[Router]) -> tuple[str, ...]:
    """For a pipeline stage that has no such router to ask."""
    return tuple(name for gate in GATES.values() if issubclass(router, gate.router) for name in gate.loss_names)


def router_class(gate: object) -> type[Router]:
    if isinstance(gate, str) and gate in GATES:
        return GATES[gate].router
    if isinstance(gate, type) and issubclass(gate, Router):
        return gate
    raise ValueError(f"gate={gate!r} is not known. Use {', '.join(map(repr, GATES))}, or a subclass of moekit.Router.")
