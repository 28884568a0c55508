"""Which of the router's losses apply, over which ranks' tokens, and how heavily. losses.py has the formulas."""

import math

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moekit.config import Config, balance_coefficients
from moekit.distributed.collectives import summed
from moekit.kernels import eager
from moekit.kernels.routing import fill_padding, probabilities
from moekit.kernels.selection import top_k
from moekit.router.batch import Batch, Count, Routing, at_least_one
from moekit.router.losses import GateLosses, RunningBalance, attach_loss, balance_slopes, sequence_balance_loss


class Balancer:
    """`sequence_group` holds the ranks that split the same sequences, and `batch_group` all that share a batch.

    A loss over a group's tokens is the sum of its ranks' parts.
    """

    def __init__(self, config: Config, sequence_group: ProcessGroup | None, batch_group: ProcessGroup | None) -> None:
        self.sequence_group = sequence_group
        self.batch_group = batch_group
        self.splits = 1 if sequence_group is None else sequence_group.size()
        self.config = config
        self.has_expert_bias = config.moe_router_enable_expert_bias
        with torch.inference_mode(False):  # these change in place, in any mode
            self.scale = torch.ones((), dtype=torch.float64, device="cpu")
            # For `global_aux_loss`: a count per expert since the step began, and then Megatron's `ga_steps`.
            self.step_counts = torch.zeros(config.num_moe_experts + 1, dtype=torch.int64, device="cpu")

    @property
    def has_collectives(self) -> bool:
        return self.splits > 1 or "global_aux_loss" in balance_coefficients(self.config)

    def move_to(self, device: torch.device) -> None:
        self.scale = self.scale.to(device)
        self.step_counts = self.step_counts.to(device)

    def __call__(self, routing: Routing, batch: Batch, gate_losses: GateLosses) -> tuple[Routing, list[Tensor]]:
        """`routing` with the losses attached, and for the statistics this rank's balance, z and gate losses."""
        sums = batch.top_k
        k = batch.rule.k
        counts = summed(sums.free_counts, self.sequence_group)
        group_tokens = batch.num_tokens if self.splits == 1 else counts.sum() // k
        losses = {
            "aux_loss": (sums.prob_sums * balance_slopes(counts, k, sums.prob_sums.dtype, group_tokens)).sum(),
            "z_loss": sums.square_sum / at_least_one(self.z_divisor(batch, group_tokens)),
            **gate_losses(batch, self.sequence_group),
        }
        for_statistics = self._as_if_alone(losses, batch)

        coefficients = dict(batch.options.loss_coefficients)
        if gate_losses.names and "aux_loss" in coefficients:  # they train in its place
            coefficients |= dict.fromkeys(gate_losses.names, coefficients.pop("aux_loss"))
        if "seq_aux_loss" in coefficients:
            losses["seq_aux_loss"] = self._by_sequence(batch)
        self.log_first_pass({name: losses[name] for name in coefficients if name in losses})
        if "global_aux_loss" in coefficients:
            eager.refuse_export("global_aux_loss in training mode")
            all_counts = summed(sums.free_counts, self.batch_group)  # in any grad mode, which ranks may differ in
            if torch.is_grad_enabled():
                losses["global_aux_loss"] = self._over_the_step(batch, all_counts)

        terms = [
            losses[name] * (coefficient * self.factor(name, batch, group_tokens))
            for name, coefficient in coefficients.items()
            if name in losses and (losses[name].requires_grad or torch.compiler.is_exporting())
        ]
        if terms:
            routing = Routing(routing.expert_ids, self.attach(routing.weights, sum(terms[1:], terms[0])))
        return routing, for_statistics

    def _as_if_alone(self, losses: dict[str, Tensor], batch: Batch) -> list[Tensor]:
        """Values whose mean over the ranks, and not whose sum, is the loss."""
        if self.splits == 1:
            return [loss.detach() for loss in losses.values()]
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

    def _over_the_step(self, batch: Batch, counts: Tensor) -> Tensor:
        """The balance loss with each expert's share of all ranks' routes in the step so far."""
        if torch.compiler.is_compiling():  # which would look past the cache that makes a micro-batch count once
            return torch.compiler.disable(self._over_the_step)(batch, counts)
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
        return RunningBalance.apply(batch.top_k.prob_sums, take_slopes)

    # The conventions of plain PyTorch. Megatron's balancer and `shard`'s have others.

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
        return attach_loss(carrier, loss, self.scale)

    def set_scale(self, scale: float | Tensor) -> None:
        # Through `data`, or a compiled backward pass would refuse a scale that was set after its forward pass.
        own = self.scale.data
        own.fill_(scale.to(own.device) if isinstance(scale, Tensor) else scale)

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
        torch._assert_async(valid, "cu_seqlens must rise from 0 to at most the number of tokens")
    elif not valid:
        raise ValueError(f"{rule}, but is {cu_seqlens.tolist()}.")
