"""The dispatcher's sort, pack and combine, as torch ops. permutation.py says what the tensors mean."""

from typing import Any

import torch
from torch import Tensor

from moekit.kernels import backends


@torch.library.custom_op("moekit::sort_slots", mutates_args=())
def sort_slots(groups: Tensor, num_groups: int, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the fields of a `Permutation` with a row for every slot."""
    return tuple(backends.for_sorting(backend, groups).sort_slots(groups, num_groups, groups.numel()))


@torch.library.custom_op("moekit::permute", mutates_args=())
def permute(tokens: Tensor, row_to_token: Tensor, slot_to_row: Tensor, backend: str) -> Tensor:
    """Tokens [T, H] -> rows [R, H]. Its gradient is `unpermute`."""
    return backends.for_rows(backend, tokens, slot_to_row).gather_rows(tokens, row_to_token)


@torch.library.custom_op("moekit::unpermute", mutates_args=())
def unpermute(rows: Tensor, row_to_token: Tensor, slot_to_row: Tensor, backend: str) -> Tensor:
    """Rows [R, H] -> their sum for each token [T, H]. Its gradient is `permute`."""
    return backends.for_rows(backend, rows, slot_to_row).sum_rows(rows, slot_to_row)


@sort_slots.register_fake
def _sorted_shapes(groups: Tensor, num_groups: int, backend: str) -> tuple[Tensor, ...]:
    return tuple(groups.new_empty(shape, dtype=torch.int32) for shape in (groups.numel(), groups.shape, num_groups))


permute.register_fake(lambda tokens, row_to_token, *_: tokens.new_empty(row_to_token.shape[0], tokens.shape[1]))
unpermute.register_fake(lambda rows, _, slot_to_row, __: rows.new_empty(slot_to_row.shape[0], rows.shape[1]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.backend = inputs[3]


def _through(opposite: Any) -> Any:
    return lambda ctx, grad: (opposite(grad, *ctx.saved_tensors, ctx.backend), None, None, None)


permute.register_autograd(_through(unpermute), setup_context=_save)
unpermute.register_autograd(_through(permute), setup_context=_save)
