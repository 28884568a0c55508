"""Balancing without a loss: a bias that sways the choice of experts, and not their weights.

DeepSeek's rule (arXiv 2408.15664) moves the bias by a fixed rate after each step. Quantile balancing sets it to the
value at which every expert would have had the mean load. A token's cutoff is the value of the best expert that it did
not choose. An expert gets the tokens for which it beats the cutoff, so the bias that gives it k/E of them is a quantile
of its margins. The two scopes estimate that in different ways. Neither counts padding, or tokens that are not finite.

The router's tensors have Megatron's names, by which its `finalize_model_grads` finds and updates them.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from moekit.config import Config
from moekit.kernels import eager
from moekit.kernels.dtypes import working_dtype
from moekit.kernels.route.routing import TopKRule, choose_top_k
from moekit.router.options import Batch
from moekit.router.recompute import backward_may_follow, is_recompute

BIAS_BUFFERS = ("expert_bias", "qb_beta", "qb_bin_bounds")  # fp32: in 16 bits their small steps would round to nothing
BIAS_COUNTS = ("local_tokens_per_expert", "qb_beta_accum", "qb_beta_count", "qb_histogram")  # since the last update


def update_by_load(bias: Tensor, load: Tensor, rate: float, group: ProcessGroup | None) -> None:
    """Raise the `bias` [E] of each expert that had less than the mean load, lower the others', and zero `load` [E].

    Here and below, `group` has the ranks whose tokens count, and is None for all.
    """
    if dist.is_initialized():
        dist.all_reduce(load, group=group)
    bias.add_((load.sum() - load * len(load)).sign(), alpha=rate)
    load.zero_()


class MicroBatchQuantiles:
    """A token takes the top k of `logits - qb_beta`. The step's `qb_beta` is the mean of exact quantiles."""

    def initial_state(self, config: Config, device: torch.device | str | None) -> dict[str, Tensor]:
        beta = torch.zeros(config.num_moe_experts, dtype=torch.float32, device=device)
        count = torch.zeros((), dtype=torch.int64, device=device)
        return {"qb_beta": beta, "qb_beta_accum": torch.zeros_like(beta), "qb_beta_count": count}

    def __call__(self, router: Any, batch: Batch) -> Tensor:
        k = batch.rule.k
        logits = batch.logits.detach()
        ids = choose_top_k(logits, None, -router.qb_beta, batch.options.backend, TopKRule(k, losses=False)).ids
        if _may_count(batch):
            logits = logits.to(working_dtype(logits.dtype))
            margins = logits - _cutoffs(logits - router.qb_beta, ids)
            margins = margins.masked_fill(~_counted(margins, batch), -torch.inf)
            quantiles, is_known = _quantiles(_gathered(margins, router.router_parts.balancer.sequence_group), k)
            _add_once([router.qb_beta_accum, router.qb_beta_count], [quantiles, is_known])
        return ids

    def update(self, router: Any, is_frozen: bool, group: ProcessGroup | None) -> None:
        totals = torch.cat([router.qb_beta_accum, router.qb_beta_count.float().reshape(1)])
        if dist.is_initialized():
            dist.all_reduce(totals, group=group)
        count = totals[-1]
        if not is_frozen:
            beta = (totals[:-1] / count.clamp(min=1)).lerp(
                router.qb_beta, router.config.moe_router_quantile_balancing_ema
            )
            router.qb_beta.copy_(torch.where(count > 0, beta - beta.mean(), router.qb_beta))
        router.qb_beta_accum.zero_()
        router.qb_beta_count.zero_()


class GlobalBatchQuantiles:
    """Kimi K3's. The router's own top-k follows `expert_bias`, which is read from a histogram of the whole step."""

    def initial_state(self, config: Config, device: torch.device | str | None) -> dict[str, Tensor]:
        shape = (config.num_moe_experts, config.moe_router_qb_num_bins)
        return {
            "expert_bias": torch.zeros(config.num_moe_experts, dtype=torch.float32, device=device),
            "qb_bin_bounds": torch.tensor([-1, 1], dtype=torch.float32, device=device),
            "qb_histogram": torch.zeros(shape, dtype=torch.int32, device=device),
        }

    def __call__(self, router: Any, batch: Batch) -> None:
        if not _may_count(batch) or router.frozen_expert_bias:
            return
        scores = batch.logits.detach().float().sigmoid()
        needed = _cutoffs(scores + router.expert_bias, batch.top_k.ids.clamp(min=0)) - scores  # to be chosen
        num_bins = router.qb_histogram.shape[1]
        low, high = router.qb_bin_bounds.unbind()
        bins = ((needed - low) * (num_bins / (high - low))).floor().nan_to_num().clamp(0, num_bins - 1).long()
        ones = _counted(needed, batch).int().expand_as(bins)
        _add_once([router.qb_histogram], [torch.zeros_like(router.qb_histogram).scatter_add(1, bins.T, ones.T)])

    def update(self, router: Any, is_frozen: bool, group: ProcessGroup | None) -> None:
        histogram = router.qb_histogram.long()
        router.qb_histogram.zero_()
        if dist.is_initialized():
            dist.all_reduce(histogram, group=group)
        if is_frozen:
            return
        num_experts, num_bins = histogram.shape
        num_tokens = histogram[0].sum()
        # A bin lies below the quantile by the share of its tokens that are still wanted when it is reached.
        wanted = num_tokens.double() * router.config.moe_router_topk / num_experts - (histogram.cumsum(1) - histogram)
        below = torch.where(histogram > 0, (wanted / histogram).clamp(0, 1), wanted > 0).sum(1)
        low, high = router.qb_bin_bounds.unbind()
        bias = (below - below.mean()) * (high - low) / num_bins
        bounds = torch.stack([bias.min() - 1, bias.max() + 1])  # a margin of sigmoids is within 1 of a bias
        router.expert_bias.copy_(torch.where(num_tokens > 0, bias, router.expert_bias))
        router.qb_bin_bounds.copy_(torch.where(num_tokens > 0, bounds, router.qb_bin_bounds))


# Each has `initial_state`, a call that counts a batch and may return other ids [T, k], and `update` to end a step.
Quantiles = MicroBatchQuantiles | GlobalBatchQuantiles
QUANTILES_BY_SCOPE: dict[str | None, Quantiles | None] = {
    None: None,
    "micro_batch": MicroBatchQuantiles(),
    "global_batch": GlobalBatchQuantiles(),
}


def _may_count(batch: Batch) -> bool:
    """The grad mode is not asked, since it may differ between the ranks that must all join a collective."""
    if not batch.training:
        return False
    eager.refuse_export("quantile balancing in training mode")
    if eager.is_transformed():
        raise NotImplementedError("Quantile balancing cannot count under torch.func. Put the router in eval mode.")
    return torch.compiler.is_compiling() or not is_recompute()


def _cutoffs(values: Tensor, ids: Tensor) -> Tensor:
    """[T, 1]: the best of each token's `values` [T, E] outside its `ids` [T, k]."""
    return values.scatter(1, ids, -torch.inf).amax(1, keepdim=True)


def _counted(margins: Tensor, batch: Batch) -> Tensor:
    """[T, 1] bool."""
    is_finite = margins.isfinite().all(1, keepdim=True)
    return is_finite if batch.padding is None else is_finite & ~batch.padding[:, None]


def _gathered(margins: Tensor, group: ProcessGroup | None) -> Tensor:
    if group is None or group.size() == 1:
        return margins
    whole = margins.new_empty(margins.shape[0] * group.size(), margins.shape[1])
    dist.all_gather_into_tensor(whole, margins.contiguous(), group=group)
    return whole


def _quantiles(margins: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The margin [E] that k/E of the tokens beat, and whether there is any token. Rows of -inf are no tokens."""
    count, num_experts = margins.shape
    if not count:
        return margins.new_zeros(num_experts), margins.new_zeros((), dtype=torch.bool)
    num_tokens = margins[:, 0].isfinite().sum()
    largest = margins.topk(count * k // num_experts + 1, dim=0).values
    quantiles = largest.index_select(0, (num_tokens * k // num_experts).reshape(1))[0]
    return quantiles.masked_fill(num_tokens == 0, 0), num_tokens > 0


def _add_once(totals: list[Tensor], amounts: list[Tensor]) -> None:
    if eager.is_plain(amounts[0]):
        _add(totals, amounts, False)
    else:  # as in `RunningStats.add`: a graph that was traced with gradients on is one that backward may follow
        _add_op(totals, amounts, torch.compiler.is_compiling() and torch.is_grad_enabled())


def _add(totals: list[Tensor], amounts: list[Tensor], has_graph: bool) -> None:
    if not is_recompute() and (has_graph or backward_may_follow()):
        for total, amount in zip(totals, amounts, strict=True):
            total.add_(amount)


# An op, so that the questions are asked at each run and not once, when a graph is traced.
_add_op = torch.library.custom_op("moekit::add_to_quantiles", _add, mutates_args=("totals",))
