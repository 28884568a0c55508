"""The router's losses, and how they join a backward pass without being added to the model's loss."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moekit.distributed.collectives import summed
from moekit.kernels import eager
from moekit.kernels.permutation import count_slots
from moekit.router.batch import Batch, Count
from moekit.router.recompute import is_recompute


class GateLosses:
    """A gate's own losses, which train in the place of `aux_loss`. The plain gate has none."""

    names: tuple[str, ...] = ()

    def __call__(self, batch: Batch, sequence_group: ProcessGroup | None) -> dict[str, Tensor]:
        """This rank's part of each, in the order of `names`."""
        return {}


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
    # A scalar on the host, which gives the product its dtype without a launch.
    return counts * torch.scalar_tensor(experts_per_slot / max(num_tokens, 1) ** 2, dtype=dtype, device="cpu")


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


class RunningBalance(torch.autograd.Function):
    """`Σ prob_sums · take_slopes()`, where `take_slopes` adds this micro-batch to a running count.

    That has to happen once. A recomputed pass does it only if backward comes its way, which means that the first
    pass had no graph and did not come here. Its value is then 0.
    """

    @staticmethod
    def forward(ctx: Any, prob_sums: Tensor, take_slopes: Callable[[], Tensor]) -> Tensor:
        ctx.take_slopes = cache(take_slopes)
        return prob_sums.new_zeros(()) if is_recompute() else (prob_sums * ctx.take_slopes()).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.take_slopes(), None


def attach_loss(carrier: Tensor, loss: Tensor, scale: Tensor) -> Tensor:
    """Returns `carrier`. Any backward pass through it also minimises `scale * loss`."""
    if torch.compiler.is_exporting():  # which keeps an op's backward, and drops a Function's
        return _attach_op(carrier, loss, scale)
    return (_AttachUnderTransforms if eager.is_transformed() else _AttachLoss).apply(carrier, loss, scale)


class _AttachLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, carrier: Tensor, loss: Tensor, scale: Tensor) -> Tensor:
        ctx.scale = scale  # not saved: it may still change, since a loss scaler may only know it by backward
        return carrier.view_as(carrier)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        read = _read_late if eager.is_plain(grad) else _read_late_op
        return grad, read(ctx.scale, grad), None


class _AttachUnderTransforms(torch.autograd.Function):
    """The same in the form that `torch.func` needs, which costs more host time."""

    generate_vmap_rule = True

    @staticmethod
    def forward(carrier: Tensor, loss: Tensor, scale: Tensor) -> Tensor:
        return carrier.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.scale = inputs[2]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, _read_late(ctx.scale, grad), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Tensor) -> Tensor:
        return tangent


def _read_late(scale: Tensor, grad: Tensor) -> Tensor:
    """`scale` in `grad`'s dtype. An op that takes a gradient is one that no compiler moves into the forward pass."""
    return scale.to(grad.dtype, copy=True)


_read_late_op = torch.library.custom_op("moekit::read_late", _read_late, mutates_args=())
_read_late_op.register_fake(lambda scale, grad: grad.new_empty(()))

_attach_op = torch.library.custom_op("moekit::attach_loss", _AttachUnderTransforms.forward, mutates_args=())
_attach_op.register_fake(_AttachUnderTransforms.forward)
_attach_op.register_autograd(_AttachLoss.backward, setup_context=_AttachUnderTransforms.setup_context)
