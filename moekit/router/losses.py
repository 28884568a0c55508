"""The router's losses: which of them apply, over which ranks' tokens and how heavily, and then their formulas."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moekit.config import Config, balance_coefficients
from moekit.distributed.collectives import summed
from moekit.kernels import eager
from moekit.kernels.permute.permutation import count_slots
from moekit.kernels.route.routing import fill_padding, probabilities, top_k
from moekit.router.loss_scale import LossScale, attach_loss, follow_loss_scaling
from moekit.router.options import Batch, Count
from moekit.router.recompute import is_recompute
from moekit.torch_internals import assert_async


class GateLosses(Protocol):
    """A gate's own losses, which train in the place of `aux_loss`."""

    names: tuple[str, ...]

    def __call__(self, batch: Batch, sequence_group: ProcessGroup | None) -> dict[str, Tensor]:
        """This rank's part of each, in the order of `names`."""


class Balancer:
    """Computes the losses that are switched on, weighs them, and attaches them to the routing weights.

    `sequence_group` holds the ranks that split the same sequences, and `batch_group` all that share a batch.
    A loss over a group's tokens is the sum of its ranks' parts.
    """

    def __init__(self, config: Config, sequence_group: ProcessGroup | None, batch_group: ProcessGroup | None) -> None:
        self.sequence_group = sequence_group
        self.batch_group = batch_group
        self.splits = 1 if sequence_group is None else sequence_group.size()
        self.config = config
        self.has_expert_bias = config.moe_router_enable_expert_bias
        self.scale = LossScale()
        with torch.inference_mode(False):  # they change in place, in any mode
            # For `global_aux_loss`: a count per expert since the step began, and then Megatron's `ga_steps`.
            self.step_counts = torch.zeros(config.num_moe_experts + 1, dtype=torch.int64, device="cpu")

    @property
    def has_collectives(self) -> bool:
        is_global = "global_aux_loss" in self.config.moe_router_load_balancing_type  # a name or a list of them
        return self.splits > 1 or (is_global and "global_aux_loss" in balance_coefficients(self.config))

    def move_to(self, device: torch.device) -> None:
        self.scale.value = self.scale.value.to(device)
        self.step_counts = self.step_counts.to(device)

    def __call__(self, weights: Tensor, batch: Batch, gate_losses: GateLosses | None) -> tuple[Tensor, list[Tensor]]:
        """`weights` with the losses attached, and for the statistics this rank's balance, z and gate losses."""
        sums = batch.top_k
        k = batch.rule.k
        counts = sums.free_counts
        group_tokens = batch.num_tokens
        if self.splits > 1:
            counts = summed(counts, self.sequence_group)
            group_tokens = counts.sum() // k
        coefficients = batch.options.loss_coefficients
        losses = {
            "aux_loss": sums.prob_sums.dot(balance_slopes(counts, k, sums.prob_sums.dtype, group_tokens)),
            "z_loss": sums.square_sum / at_least_one(self.z_divisor(batch, group_tokens)),
        }
        if gate_losses is not None:
            losses |= gate_losses(batch, self.sequence_group)
            if "aux_loss" in coefficients:
                coefficients = dict(coefficients)
                coefficients |= dict.fromkeys(gate_losses.names, coefficients.pop("aux_loss"))
        if self.splits == 1:
            for_statistics = [loss.detach() for loss in losses.values()]
        else:
            for_statistics = self._for_mean_over_ranks(losses, batch)

        if "seq_aux_loss" in coefficients:
            losses["seq_aux_loss"] = self._by_sequence(batch)
        self.log_first_pass({name: losses[name] for name in coefficients if name in losses})
        if "global_aux_loss" in coefficients:
            eager.refuse_export("global_aux_loss in training mode")
            all_counts = summed(sums.free_counts, self.batch_group)  # in any grad mode, since ranks may differ in it
            if torch.is_grad_enabled():
                losses["global_aux_loss"] = self._over_the_step(batch, all_counts)

        total = None
        for name, coefficient in coefficients.items():
            if name in losses and (losses[name].requires_grad or torch.compiler.is_exporting()):
                term = losses[name] * (coefficient * self.factor(name, batch, group_tokens))
                total = term if total is None else total + term
        return weights if total is None else self.attach(weights, total), for_statistics

    def _for_mean_over_ranks(self, losses: dict[str, Tensor], batch: Batch) -> list[Tensor]:
        """The ranks' `losses` add up to the group's, but `collect_stats` takes their mean."""
        z_loss = batch.top_k.square_sum.detach() / at_least_one(batch.num_tokens)
        return [z_loss if name == "z_loss" else loss.detach() * self.splits for name, loss in losses.items()]

    def _by_sequence(self, batch: Batch) -> Tensor:
        logits = batch.logits.to(batch.top_k.weights.dtype)
        rule = batch.rule
        free_ids = batch.top_k.ids
        if rule.limits_groups or self.has_expert_bias:
            free_ids = fill_padding(top_k(logits.detach(), rule.k), batch.padding, -1)
        positions, length = self.positions(batch.shape, logits.device)
        if batch.cu_seqlens is None:
            sequences = positions // (length or 1)
            count = self.num_sequences(batch.shape)
        else:
            _check_boundaries(batch.cu_seqlens, len(logits))
            sequences = torch.searchsorted(batch.cu_seqlens.to(positions), positions, right=True) - 1
            count = len(batch.cu_seqlens)  # tokens past the last boundary make one more sequence
        probs = fill_padding(probabilities(logits, rule), batch.padding)
        return sequence_balance_loss(probs, free_ids, sequences, count, self.sequence_group)

    @eager.uncompiled  # which would look past the cache that makes a micro-batch count once
    def _over_the_step(self, batch: Batch, counts: Tensor) -> Tensor:
        """The balance loss with each expert's share of all ranks' routes in the step so far."""
        prob_sums = batch.top_k.prob_sums.detach()
        k = batch.rule.k

        def take_slopes() -> Tensor:
            routes = self.step_counts[:-1].add_(counts)
            self.step_counts[-1] += 1
            shares = routes.to(prob_sums.dtype) / routes.sum().clamp(min=1)
            slopes = shares * len(shares) / at_least_one(counts.sum() // k)
            self.log("global_aux_loss", (prob_sums * slopes).sum())
            return slopes

        if eager.is_transformed():
            with eager.outside_transforms(prob_sums, counts) as (prob_sums, counts):
                slopes = take_slopes()
            return (batch.top_k.prob_sums * slopes).sum()
        return _RunningBalance.apply(batch.top_k.prob_sums, take_slopes)

    # The rest follows plain PyTorch's conventions. Megatron's balancer and `shard`'s override some of it.

    def positions(self, shape: torch.Size, device: torch.device) -> tuple[Tensor, int]:
        """Each token's place [T] if the sequences are laid end to end, and their length. The input is [..., S, H]."""
        return torch.arange(math.prod(shape), device=device), shape[-1] if shape else 1

    def num_sequences(self, shape: torch.Size) -> int:
        return math.prod(shape[:-1])

    def z_divisor(self, batch: Batch, group_tokens: Count) -> Count:
        return group_tokens

    def factor(self, name: str, batch: Batch, group_tokens: Count) -> Tensor | float:
        """What multiplies the loss `name`, beside its coefficient. A per-token loss is a sum, and not a mean."""
        return group_tokens if batch.options.per_token_loss else 1

    def attach(self, carrier: Tensor, loss: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            follow_loss_scaling()
        return attach_loss(carrier, loss, self.scale.value)

    def set_scale(self, scale: float | Tensor) -> None:
        self.scale.set(scale)

    def log_first_pass(self, losses: dict[str, Tensor]) -> None:
        """Called in every pass, with this rank's parts of the losses. Only Megatron has a log."""

    def log(self, name: str, loss: Tensor) -> None:
        """Called once for a micro-batch."""


def _check_boundaries(cu_seqlens: Tensor, num_tokens: int) -> None:
    rule = f"cu_seqlens must be integers that rise from 0 to at most the {num_tokens} tokens"
    if cu_seqlens.ndim != 1 or not len(cu_seqlens) or cu_seqlens.is_floating_point():
        raise ValueError(f"{rule}, but is {cu_seqlens.dtype} {list(cu_seqlens.shape)}.")
    valid = (cu_seqlens[0] == 0) & (cu_seqlens.diff() >= 0).all() & (cu_seqlens[-1] <= num_tokens)
    if not cu_seqlens.is_cpu or torch.compiler.is_compiling():
        assert_async(valid, "cu_seqlens must rise from 0 to at most the number of tokens")
    elif not valid:
        raise ValueError(f"{rule}, but is {cu_seqlens.tolist()}.")


def at_least_one(count: Count) -> Count:
    return count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1)


def balance_slopes(counts: Tensor, k: int, dtype: torch.dtype, num_tokens: Count | None = None) -> Tensor:
    """The Switch Transformer's loss `E · Σ f·P`, which is 1 under an even load, per unit of probability.

    f is each expert's share of the routes, from `counts` [..., E], and P its mean probability. So the loss is the sum
    of these slopes times the tokens' probabilities, and ranks that share the counts each have a part of that sum.
    """
    if num_tokens is None:
        num_tokens = counts.sum(-1, keepdim=True) // k
    experts_per_slot = counts.shape[-1] / k
    if isinstance(num_tokens, Tensor):
        return counts * (experts_per_slot / num_tokens.clamp(min=1).to(dtype) ** 2)
    slope = experts_per_slot / max(num_tokens, 1) ** 2
    if dtype == torch.get_default_dtype():
        return counts * slope
    # A scalar tensor on the host gives the product its dtype without a launch.
    return counts * torch.scalar_tensor(slope, dtype=dtype, device="cpu")


def sequence_balance_loss(
    probs: Tensor, ids: Tensor, sequences: Tensor, num_sequences: int, group: ProcessGroup | None
) -> Tensor:
    """The mean of each sequence's own balance loss, over those that are not all padding.

    `probs` [T, E] are 0 and `ids` [T, k] are -1 for padding. `sequences` [T] says which one each token is in.
    """
    num_experts = probs.shape[1]
    k = ids.shape[1]
    cells = torch.where(ids < 0, -1, sequences[:, None] * num_experts + ids)
    counts = summed(count_slots(cells, num_sequences * num_experts), group).view(num_sequences, num_experts)
    slopes = balance_slopes(counts, k, probs.dtype) / counts.any(1).sum().clamp(min=1)
    return (probs * slopes[sequences]).sum()


def squared_variation(amounts: Tensor, group: ProcessGroup | None) -> Tensor:
    """This rank's part of variance / mean², over the experts' `amounts` [E] summed across the group."""
    totals = summed(amounts.detach(), group) + (amounts - amounts.detach())
    whole = totals.var(correction=0) / totals.mean().square().clamp(min=1e-10)
    return whole if group is None else whole - whole.detach() * (1 - 1 / group.size())


class _RunningBalance(torch.autograd.Function):
    """`Σ prob_sums · take_slopes()`, where `take_slopes` adds this micro-batch to a running count.

    That must happen once. So a recompute returns 0, and leaves it to backward. Backward goes through a recompute only
    under reentrant checkpointing, whose first pass has no graph and so has not counted.
    """

    @staticmethod
    def forward(ctx: Any, prob_sums: Tensor, take_slopes: Callable[[], Tensor]) -> Tensor:
        ctx.take_slopes = cache(take_slopes)
        return prob_sums.new_zeros(()) if is_recompute() else (prob_sums * ctx.take_slopes()).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.take_slopes(), None
