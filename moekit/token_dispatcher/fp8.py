"""FP8 on the wire. Rows that go out to the experts are quantised: x in forward, and dY in backward.

The sums that come back keep the tokens' dtype. So the results are those of the plain dispatcher for an x and a dY
that were rounded beforehand. The routing weights travel as they are.
"""

from typing import NamedTuple

from torch import Tensor

from moekit.distributed.collectives import Collective, Wait
from moekit.kernels import eager
from moekit.kernels.permute.fp8 import quantise_rows, restore_rows
from moekit.kernels.permute.permutation import unpermute


class Quantised(NamedTuple):
    """Gathers tokens [T, H] into FP8 rows, and sends those by `outward`. Reversed, it returns each token's sum."""

    outward: Collective
    backend: str
    row_to_token: Tensor
    slot_to_row: Tensor
    is_reversed: bool = False

    def reversed(self) -> "Quantised":
        return eager.replaced(self, is_reversed=not self.is_reversed)

    @eager.uncompiled
    def start(self, rows: Tensor) -> Wait:
        if self.is_reversed:
            returned = self.outward.reversed().start(rows)
            return lambda: unpermute(returned(), self.row_to_token, self.slot_to_row, self.backend)
        width = rows.shape[1]
        dtype = rows.dtype
        wait = self.outward.start(quantise_rows(rows, self.row_to_token, self.backend))
        return lambda: restore_rows(wait(), width, dtype, self.backend)
