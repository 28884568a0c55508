"""Make Triton's interpreter refuse what a GPU would get wrong without a word.

That is an access outside the launch's tensors, int32 arithmetic that wraps, and two programs that write to one
place. A masked load with no `other` reads set bits, where the interpreter would read zeros.
And as on a GPU, a product gives a row the same bits at every place in a tile.
"""

import numpy as np
import torch
from triton.runtime import interpreter

from moekit.kernels.experts.triton import stack
from moekit.torch_internals import tree_leaves


class Launch:
    def __init__(self, tensors):
        spans = [_span(tensor) for tensor in tensors if tensor.numel()]
        spans = sorted(spans + [span for tensor in tensors for span in getattr(tensor, "spans_behind", ())])
        self.starts = np.array([0, *(start for start, _ in spans)], np.uint64)
        self.ends = np.maximum.accumulate(np.array([0, *(end for _, end in spans)], np.uint64))
        self.written = {}  # program -> arrays of addresses

    def check_bounds(self, pointers, mask):
        mask = np.asarray(mask.data).astype(bool)  # for a TMA load, Triton 3.6 passes a bare array
        addresses = pointers.data[np.broadcast_to(mask, pointers.data.shape)]
        if (addresses >= self.ends[np.searchsorted(self.starts, addresses, "right") - 1]).any():
            raise IndexError("an access is outside every tensor")
        return addresses

    def check_races(self):
        if len(self.written) > 1:
            addresses = np.concatenate([np.unique(np.concatenate(each)) for each in self.written.values()])
            addresses.sort()
            assert (addresses[1:] != addresses[:-1]).all(), "two programs write to one place"


def _span(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def install():
    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    launches = []

    def wrap(owner, name):
        original = getattr(owner, name)
        return lambda wrapper: setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    @wrap(stack, "table_of")
    def _(original, tensors):
        table, *rest = original(tensors)
        table.spans_behind = list(map(_span, tensors))
        return table, *rest

    @wrap(executor, "__call__")
    def _(original, self, *args, **kwargs):
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        launches[:] = [Launch(tensors)]
        with np.errstate(all="ignore"):
            original(self, *args, **kwargs)
        launches.pop().check_races()

    @wrap(builder, "create_masked_load")
    def _(original, self, pointers, mask, other, *args, **kwargs):
        launches[0].check_bounds(pointers, mask)
        if other is None and pointers.data.size > 1:  # for one element, the interpreter loses an `other` of 0
            dtype = interpreter._get_np_dtype(pointers.get_element_ty())
            ones = np.full(pointers.data.size * dtype.itemsize, 255, np.uint8).view(dtype)
            other = interpreter.TensorHandle(ones.reshape(pointers.data.shape), pointers.get_element_ty())
        return original(self, pointers, mask, other, *args, **kwargs)

    @wrap(builder, "create_masked_store")
    def _(original, self, pointers, value, mask, *args, **kwargs):
        launches[0].written.setdefault(self.grid_idx, []).append(launches[0].check_bounds(pointers, mask))
        return original(self, pointers, value, mask, *args, **kwargs)

    @wrap(builder, "create_dot")
    def _(original, self, left, right, total, *args):
        """Not `matmul`: OpenBLAS on AVX2 adds up six of every twelve rows in another order."""
        operands = (np.ascontiguousarray(each.data, total.data.dtype) for each in (left, right))
        return interpreter.TensorHandle(np.einsum("...ik,...kj", *operands) + total.data, total.dtype.scalar)

    @wrap(builder, "binary_op")
    def _(original, self, left, right, op):
        if left.data.dtype == right.data.dtype == np.int32 and op in (np.add, np.subtract, np.multiply):
            exact = op(left.data, right.data, dtype=np.int64)
            if (exact != exact.astype(np.int32)).any():
                raise OverflowError("int32 arithmetic wraps")
        return original(self, left, right, op)
