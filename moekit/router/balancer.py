"""Which of the router's losses apply, over which ranks' tokens, and how heavily. losses.py has the formulas."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moekit.config.options import Config, balance_coefficients
from moekit.kernels.routing import Routed, Rule, fill_padding, probabilities, scores_of
from moekit.kernels.selection import top_k
from moekit.router.losses import AttachLoss, RunningBalance, balance_slopes, sequence_balance_loss, summed


class Noise(NamedTuple):
    clean: Tensor  # [T, E], the logits before it
    spread: Tensor  # [T, E], its standard deviation


class Batch(NamedTuple):
    """What the router has made of this rank's tokens."""

    shape: torch.Size  # of the input, without H
    logits: Tensor  # [T, E]
    padding: Tensor | None  # [T]
    cu_seqlens: Tensor | None
    num_tokens: Tensor  # that are not padding
    rule: Rule
    routed: Routed
    noise: Noise | None


class Balancer:
    """`sequence_group` holds the ranks that split the same sequences, and `batch_group` all that share a batch.

    A loss over a group's tokens is the sum of its ranks' parts. Megatron overrides the methods without an underscore.
    """

    def __init__(self, config: Config, sequence_group: ProcessGroup | None, batch_group: ProcessGroup | None) -> None:
        self.config, self.sequence_group, self.batch_group = config, sequence_group, batch_group
        self.splits = 1 if sequence_group is None else sequence_group.size()
        self.has_collectives = self.splits > 1 or "global_aux_loss" in balance_coefficients(config)
        self.scale = torch.ones((), dtype=torch.float64, device="cpu")
        # For `global_aux_loss`: a count per expert since the step began, and then the number of micro-batches.
        self.step_counts = torch.zeros(config.num_moe_experts + 1, dtype=torch.int64, device="cpu")

    def __call__(self, weights: Tensor, batch: Batch, gate_losses: dict[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        """`weights` with the losses attached, and for the statistics this rank's balance, z and `gate_losses`.

        A gate's own losses train in the place of `aux_loss`, each with its coefficient.
        """
        config, routed, k = self.config, batch.routed, batch.rule.k
        counts = summed(routed.free_counts, self.sequence_group)
        group_tokens = counts.sum() // k
        coefficients = balance_coefficients(config)
        if gate_losses and (shared := coefficients.pop("aux_loss", 0)):
            coefficients |= dict.fromkeys(gate_losses, shared)
        if config.moe_z_loss_coeff:
            coefficients["z_loss"] = config.moe_z_loss_coeff

        aux = (routed.prob_sums * balance_slopes(counts, k, routed.prob_sums.dtype)).sum()
        losses = {"aux_loss": aux, "z_loss": routed.square_sum / self.z_divisor(batch, group_tokens).clamp(min=1)}
        losses |= gate_losses
        if "seq_aux_loss" in coefficients:
            losses["seq_aux_loss"] = self._by_sequence(batch)
        self.log_first_pass({name: losses[name].detach() for name in coefficients if name in losses})
        if "global_aux_loss" in coefficients:
            all_counts = summed(routed.free_counts, self.batch_group)  # in any grad mode, which ranks may differ in
            if torch.is_grad_enabled():
                losses["global_aux_loss"] = self._over_the_step(batch, all_counts)

        for name, coefficient in coefficients.items():
            if name in losses and losses[name].requires_grad:
                # Megatron's per-token loss is a sum, which it divides by the token count after backward.
                times = self.tokens_for(name, batch, group_tokens) if config.calculate_per_token_loss else 1
                weights = self.attach(weights, name, coefficient * times * losses[name])
        z_loss = routed.square_sum.detach() / batch.num_tokens.clamp(min=1)
        whole_aux, *whole_others = (part.detach() * self.splits for part in (aux, *gate_losses.values()))
        return weights, [whole_aux, z_loss, *whole_others]

    def _by_sequence(self, batch: Batch) -> Tensor:
        logits, (_, _, padding, cu_seqlens, _, rule, routed, _) = batch.logits.to(batch.routed.weights.dtype), batch
        free_ids = routed.ids
        if rule.keep < rule.num_groups or self.config.moe_router_enable_expert_bias:
            free_ids = fill_padding(top_k(scores_of(logits.detach(), rule), rule.k), padding, -1)
        positions, length = self.positions(batch.shape, logits.device)
        if cu_seqlens is None:
            sequences, count = positions // max(length, 1), self.num_sequences(batch.shape)
        else:  # tokens past the last boundary make one more sequence
            _check_boundaries(cu_seqlens, len(logits))
            sequences, count = torch.searchsorted(cu_seqlens.to(positions), positions, right=True) - 1, len(cu_seqlens)
        probs = fill_padding(probabilities(logits, rule), padding)
        return sequence_balance_loss(probs, free_ids, sequences, count, self.sequence_group)

    def _over_the_step(self, batch: Batch, counts: Tensor) -> Tensor:
        """The balance loss with each expert's mean count over the step so far, on all ranks."""
        prob_sums, k = batch.routed.prob_sums.detach(), batch.rule.k

        def take_slopes() -> Tensor:
            self.step_counts[:-1] += counts
            self.step_counts[-1] += 1
            slopes = balance_slopes(self.step_counts[:-1], k, prob_sums.dtype, counts.sum() // k) / self.step_counts[-1]
            self.log("global_aux_loss", (prob_sums * slopes).sum())
            return slopes

        return RunningBalance.apply(batch.routed.prob_sums, take_slopes)

    def positions(self, shape: torch.Size, device: torch.device) -> tuple[Tensor, int]:
        """Each token's place [T] if the sequences are laid end to end, and their length. The input is [..., S, H]."""
        return torch.arange(shape.numel(), device=device), shape[-1] if shape else 1

    def num_sequences(self, shape: torch.Size) -> int:
        return shape[:-1].numel()

    def z_divisor(self, batch: Batch, group_tokens: Tensor) -> Tensor:
        return group_tokens

    def tokens_for(self, name: str, batch: Batch, group_tokens: Tensor) -> Tensor:
        """What turns the loss `name` from a mean into a sum."""
        return group_tokens

    def attach(self, carrier: Tensor, name: str, loss: Tensor) -> Tensor:
        return AttachLoss.apply(carrier, loss, self.scale)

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
