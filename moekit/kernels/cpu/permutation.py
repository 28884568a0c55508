"""The functions of ../permutation.py for CPU tensors, whose indices NumPy can work on.

It sorts short keys in linear time, and its calls cost a fraction of torch's.
"""

import numpy as np
import torch
from torch import Tensor

from moekit.kernels.permutation import Permutation
from moekit.kernels.permutation import gather_rows as gather_rows


def sort_slots(groups: Tensor, num_groups: int, num_rows: int) -> Permutation:
    flat = groups.numpy().reshape(-1)
    keys = flat.astype(np.min_scalar_type(num_groups))  # unsigned, so that -1 sorts last
    order = keys.argsort(kind="stable")
    group_ends = np.bincount(flat + 1, minlength=num_groups + 1)[1:].cumsum(dtype=np.int32)
    used = int(group_ends[-1])
    slot_to_row = np.full(len(flat), -1, dtype=np.int32)
    slot_to_row[order[:used]] = np.arange(used, dtype=np.int32)
    fields = (order[:num_rows].astype(np.int32), slot_to_row.reshape(groups.shape), group_ends)
    return Permutation(*map(torch.from_numpy, fields))


def sum_rows(rows: Tensor, slot_to_row: Tensor) -> Tensor:
    """Leaves the unused slots out, and so needs no copy of `rows` with zeros for them to read."""
    flat = slot_to_row.numpy().reshape(-1)
    used = (flat >= 0).nonzero()[0]
    starts = used.searchsorted(np.arange(0, len(flat), slot_to_row.shape[1])).astype(flat.dtype)  # of each token's
    return torch.embedding_bag(rows.detach(), torch.from_numpy(flat[used]), torch.from_numpy(starts))[0]
