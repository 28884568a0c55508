"""The dispatcher's sort, pack and combine, as torch ops. permutation.py says what the tensors mean."""

from typing import Any

import torch
from torch import Tensor

from moekit.kernels import backends, eager
from moekit.kernels.permutation import Permutation


def sort_slots(groups: Tensor, num_groups: int, backend: str) -> Permutation:
    """`groups` [T, k] -> a `Permutation` with a row for every slot."""
    sort = _sort_slots if eager.is_plain(groups) else _sort_slots_op
    return Permutation(*sort(groups, num_groups, backend))


def _sort_slots(groups: Tensor, num_groups: int, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    return tuple(backends.for_sorting(backend, groups).sort_slots(groups, num_groups, groups.numel()))


_sort_slots_op = torch.library.custom_op("moekit::sort_slots", _sort_slots, mutates_args=())


@_sort_slots_op.register_fake
def _sorted_shapes(groups: Tensor, num_groups: int, backend: str) -> tuple[Tensor, ...]:
    return tuple(groups.new_empty(shape, dtype=torch.int32) for shape in (groups.numel(), groups.shape, num_groups))


def _permute(tokens: Tensor, row_to_token: Tensor, slot_to_row: Tensor, backend: str) -> Tensor:
    """Tokens [T, H] -> rows [R, H]."""
    return backends.for_rows(backend, tokens, slot_to_row).gather_rows(tokens, row_to_token)


def _unpermute(rows: Tensor, row_to_token: Tensor, slot_to_row: Tensor, backend: str) -> Tensor:
    """Rows [R, H] -> their sum for each token [T, H]."""
    return backends.for_rows(backend, rows, slot_to_row).sum_rows(rows, slot_to_row)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, row_to_token, slot_to_row, ctx.backend = inputs
    ctx.save_for_backward(row_to_token, slot_to_row)


# Each of the two is the other's gradient.
permute: eager.DifferentiableOp = eager.DifferentiableOp(
    "moekit::permute",
    _permute,
    fake=lambda tokens, row_to_token, *_: tokens.new_empty(row_to_token.shape[0], tokens.shape[1]),
    save=_save,
    backward=lambda ctx, grad: (unpermute(grad, *ctx.saved_tensors, ctx.backend), None, None, None),
    schema="(Tensor tokens, Tensor row_to_token, Tensor slot_to_row, str backend) -> Tensor",
)
unpermute: eager.DifferentiableOp = eager.DifferentiableOp(
    "moekit::unpermute",
    _unpermute,
    fake=lambda rows, _, slot_to_row, __: rows.new_empty(slot_to_row.shape[0], rows.shape[1]),
    save=_save,
    backward=lambda ctx, grad: (permute(grad, *ctx.saved_tensors, ctx.backend), None, None, None),
    schema="(Tensor rows, Tensor row_to_token, Tensor slot_to_row, str backend) -> Tensor",
)
