"""What the kernels use of Gluon, under names that hold from Triton 3.6 to 3.9. Descriptors are cached."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton._C.libtriton import ir
from triton.backends.nvidia import driver
from triton.experimental import gluon
from triton.experimental.gluon import language
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from moekit.kernels.launch import launch as launch

jit = gluon.jit
warp_specialize = language.warp_specialize
arange = language.arange
zeros = language.zeros
BlockedLayout = language.BlockedLayout
SliceLayout = language.SliceLayout
MmaLayout = language.NVMMADistributedLayout
convert_layout = language.convert_layout

sync = getattr(language, "barrier", None) or language.thread_barrier  # of the threads of one warp group
fence = hopper.fence_async_shared
wait = mbarrier.wait
arrive = mbarrier.arrive
expect = mbarrier.expect

tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
tma_store_wait = tma.store_wait
gather = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
arrive_after_gathers = async_copy.mbarrier_arrive

mma = hopper.warpgroup_mma
mma_init = hopper.warpgroup_mma_init
mma_wait = hopper.warpgroup_mma_wait


@builtin
def _tma_add(descriptor: Any, place: Any, source: Any, _semantic: Any = None) -> None:
    """Before 3.8, Triton compiles this operation but has no name for it."""
    coordinates = _semantic._convert_to_ir_values(place, require_i64=False)
    _semantic.builder.create_async_tma_reduce(
        ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, coordinates, source.handle
    )


tma_add = getattr(tma, "async_atomic_add", _tma_add)


@jit
def barriers(COUNT: tl.constexpr, ARRIVALS: tl.constexpr) -> Any:
    made = language.allocate_shared_memory(tl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in tl.static_range(COUNT):
        mbarrier.init(made.index(index), count=ARRIVALS)
    return made


@jit
def box_buffers(descriptor: "Any", COUNT: tl.constexpr) -> Any:
    """Shared memory for COUNT of a descriptor's boxes."""
    return language.allocate_shared_memory(descriptor.dtype, [COUNT] + descriptor.block_type.shape, descriptor.layout)  # noqa: RUF005


@jit
def gather_buffers(DTYPE: tl.constexpr, COUNT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Any:
    return language.allocate_shared_memory(DTYPE, [COUNT, ROWS, COLUMNS], language.NVMMASharedLayout(128, 16, rank=2))


@jit
def load_like(buffer: "Any", like: tl.tensor) -> tl.tensor:
    """Each thread gets the elements that it holds of `like`."""
    return buffer.load(like.type.layout)


class _Address(NamedTuple):
    """All that a descriptor needs of its tensor, which a cached one must not keep alive."""

    value: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.value


def describe(base: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...]) -> Any:
    """A TMA descriptor. It is kept by address, since torch's allocator hands out the same ones at each step."""
    return _describe(base.data_ptr(), base.dtype, shape, strides, box)


@lru_cache(4096)
def _describe(
    address: int, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...]
) -> Any:
    layout = language.NVMMASharedLayout(min(128, box[-1] * dtype.itemsize), 8 * dtype.itemsize, rank=len(box))
    descriptor = TensorDescriptor(_Address(address, dtype), list(shape), list(strides), list(box), layout)
    descriptor.kind = (dtype, box)  # all that a kernel is specialised on, for `launch`
    descriptor.encoded = {}
    return descriptor


def _encode_once(descriptor: Any, metadata: dict | None, *rest: Any) -> list:
    """Triton has the CUDA driver encode each descriptor anew at every launch. Ours never change, so they keep that.

    The result also depends on `metadata`, which belongs to one parameter of one compiled kernel.
    """
    encoded = getattr(descriptor, "encoded", None)
    if encoded is None:  # another library's descriptor
        return encode(descriptor, metadata, *rest)
    if id(metadata) not in encoded:
        encoded[id(metadata)] = (encode(descriptor, metadata, *rest), metadata)  # kept alive, so that its id is its own
    return encoded[id(metadata)][0]


encode = driver.make_tensordesc_arg
driver.make_tensordesc_arg = _encode_once
