"""Tokens to rows, and rows back to tokens. The twins are `gather_rows` and `sum_rows` in permutation.py."""

import triton
import triton.language as tl
from torch import Tensor

from moekit.kernels.triton.portable import cdiv, launch, next_power_of_2, rounded

_ELEMENTS = 2048  # per program
_MOST_COLUMNS = 512  # per program


def gather_rows(tokens: Tensor, row_to_token: Tensor) -> Tensor:
    return sum_rows(tokens, row_to_token[:, None])


def sum_rows(rows: Tensor, slot_to_row: Tensor) -> Tensor:
    count, k = slot_to_row.shape
    width = rows.shape[1]
    out = rows.new_empty(count, width)
    columns = min(next_power_of_2(width), _MOST_COLUMNS)
    height = min(_ELEMENTS // columns, 128)
    programs = cdiv(count, height) * cdiv(width, columns)
    sources = rows.contiguous(), slot_to_row.contiguous()
    launch(_sum_rows, programs, out, *sources, count, width, K=k, TOKENS=height, COLUMNS=columns)
    return out


@triton.jit(do_not_specialize=["count"])
def _sum_rows(
    out: tl.tensor,
    source: tl.tensor,
    slot_to_row: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    K: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    blocks = tl.cdiv(width, COLUMNS)
    tokens = (tl.program_id(0) // blocks).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    columns = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros([TOKENS, COLUMNS], tl.float32)
    for slot in range(K):
        rows = tl.load(slot_to_row + tokens * K + slot, tokens < count, other=-1).to(tl.int64)
        total += tl.load(source + rows * width + columns, (rows >= 0) & (columns < width), other=0).to(tl.float32)
    tl.store(out + tokens * width + columns, rounded(total, out), (tokens < count) & (columns < width))
