"""Runs Hopper's kernels on CPU tensors, since Gluon has no interpreter. It has the names of hopper/gluon.py.

Triton's own interpreter computes the values. This adds a thread for each warp group, shared memory, and barriers with
their phases. One thread runs at a time, and at each barrier a seeded choice says which. Every asynchronous operation
takes as long as it may, and holds its shared memory until then. So these are errors:

- a deadlock, too many arrivals, or the wrong number of bytes
- a buffer that is written while an MMA or a store may still read it, or used while a load may still write it
- a write that TMA or an MMA reads with no fence or no sync between
- an arrival with no sync after the waits before it
- a program that ends with work in flight

It shows nothing of register layouts, of other races inside a warp group, or of speed.
"""

import random
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime.interpreter import TensorHandle

from moekit.kernels.launch import launch_through_jit

launch = launch_through_jit
jit = triton.jit
_STORAGE = {tl.bfloat16: np.uint16, tl.float16: np.float16, tl.float32: np.float32}  # as Triton's interpreter has them
_choices = random.Random(0)


class Hazard(Exception):
    """On a GPU this could hang, or give wrong values."""


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise Hazard(problem)


def _number(value: Any) -> int:
    value = value.value if isinstance(value, tl.constexpr) else value  # which may hold a tensor
    return int(value.handle.data.item() if isinstance(value, tl.tensor) else value)


def _tensor(data: np.ndarray, dtype: Any) -> tl.tensor:
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


# Layouts say which thread holds which value, and so change no value.


def _no_layout(*_: Any) -> None:
    return None


BlockedLayout = SliceLayout = MmaLayout = _no_layout


def arange(start: int, end: int, layout: None) -> tl.tensor:
    return tl.arange(start, end)


def zeros(shape: Sequence[int], dtype: Any, layout: None) -> tl.tensor:
    return tl.full(shape, 0, dtype)


def convert_layout(values: tl.tensor, layout: None, assert_trivial: bool) -> tl.tensor:
    return values


# Warp groups


@dataclass(eq=False)
class _Group:
    warps: int
    peers: list["_Group"]  # those that have not ended, with itself
    errors: list[BaseException]
    baton: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))
    can_go_on: Callable[[], bool] = lambda: True
    # What is in flight, as the functions that complete it.
    mmas: list[Callable[[], None]] = field(default_factory=list)
    stores: list[Callable[[], None]] = field(default_factory=list)
    gathers: list[Callable[[], None]] = field(default_factory=list)
    unfenced: bool = False  # it has written shared memory since its last fence
    unfenced_gathers: bool = False  # it has waited for gathers since then
    unsynced: bool = False  # its warps have each written or waited for something since they last met
    at_barrier: bool = False  # some of its warps may not yet have seen the end of the last phase that it waited for


_here = threading.local()


def warp_specialize(parts: Sequence[tuple[Callable[..., None], tuple]], warps: Sequence[int], registers: Any) -> None:
    groups: list[_Group] = []
    errors: list[BaseException] = []
    groups += [_Group(count, groups, errors) for count in (4, *warps)]
    threads = [threading.Thread(target=_run, args=(group, *part)) for group, part in zip(groups, parts, strict=True)]
    for thread in threads:
        thread.start()
    _choices.choice(groups).baton.release()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]


def _run(group: _Group, function: Callable[..., None], arguments: tuple) -> None:
    _here.group = group
    group.baton.acquire()
    try:
        with np.errstate(all="ignore"):
            function(*arguments)
        _require(not (group.mmas or group.stores or group.gathers), "a warp group ended with work in flight")
    except BaseException as error:
        group.errors.append(error)
    group.peers.remove(group)
    if group.peers:
        _hand_over(group)


def _hand_over(group: _Group) -> None:
    ready = group.peers if group.errors else [each for each in group.peers if each.can_go_on()]
    if not ready:
        group.errors.append(Hazard("every warp group waits for another: a deadlock"))
    _choices.choice(ready or group.peers).baton.release()


def _pause(until: Callable[[], bool] = lambda: True) -> None:
    group = _here.group
    group.can_go_on = until
    _hand_over(group)
    group.baton.acquire()
    _require(not group.errors, "another warp group failed")


def sync() -> None:
    _here.group.unsynced = False
    _here.group.at_barrier = False


def fence() -> None:
    if group := getattr(_here, "group", None):  # a kernel also fences before its groups start
        group.unsynced |= group.unfenced
        group.unfenced = False
        group.unfenced_gathers = False


def _complete(queue: list[Callable[[], None]], left_in_flight: int) -> None:
    while len(queue) > _number(left_in_flight):
        queue.pop(0)()
        _here.group.unsynced = True


# Shared memory


class _Shared(NamedTuple):
    data: np.ndarray
    users: np.ndarray  # for each element: how many operations in flight read it, or -1 if one writes it
    dtype: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def rank(self) -> int:
        return self.data.ndim

    @property
    def numel(self) -> int:
        return self.data.size

    def _view(self, view: Callable[[np.ndarray], np.ndarray]) -> "_Shared":
        return _Shared(view(self.data), view(self.users), self.dtype)

    def index(self, index: Any) -> "_Shared":  # type: ignore[override]
        _require(_number(index) >= 0, "a buffer has a negative index")
        return self._view(lambda array: array[_number(index)])

    def reshape(self, shape: Sequence[int]) -> "_Shared":
        return self._view(lambda array: array.reshape(list(map(_number, shape))))

    def permute(self, order: Sequence[int]) -> "_Shared":
        return self._view(lambda array: array.transpose(order))

    def slice(self, start: int, length: int, dim: int) -> "_Shared":
        return self._view(lambda array: array[(slice(None),) * dim + (slice(_number(start), _number(start + length)),)])

    def store(self, values: tl.tensor) -> None:
        _require(values.dtype == self.dtype, f"{values.dtype} is stored in a buffer of {self.dtype}")
        _require(not _here.group.unsynced or _here.group.unfenced, "a buffer is written with no sync after the wait")
        self.start_write(values)()
        _here.group.unfenced = True

    def start_write(self, values: tl.tensor) -> Callable[[], None]:
        _require(not self.users.any(), "a buffer is written while it is in use")
        self.users.fill(-1)

        def finish() -> None:
            self.data[...] = values.handle.data.reshape(self.shape)
            self.users.fill(0)

        return finish

    def start_read(self) -> Callable[[], tl.tensor]:
        _require(self.users.min() >= 0, "a buffer is read while a load may still write it")
        self.users[...] += 1

        def finish() -> tl.tensor:
            self.users[...] -= 1
            return _tensor(self.data.copy(), self.dtype)

        return finish


def _allocate(dtype: Any, *shape: Any) -> _Shared:
    """Every bit is set, which is a NaN."""
    sizes = list(map(_number, shape))
    data: np.ndarray = np.empty(sizes, _STORAGE[dtype])
    data.view(np.uint8).fill(255)
    return _Shared(data, np.zeros(sizes, np.int8), dtype)


def box_buffers(descriptor: "_Descriptor", count: int) -> _Shared:
    return _allocate(descriptor.dtype, count, *descriptor.box)


def gather_buffers(dtype: Any, count: int, rows: int, columns: int) -> _Shared:
    return _allocate(dtype, count, rows, columns)


def load_like(buffer: _Shared, like: tl.tensor) -> tl.tensor:
    return buffer.start_read()()


# Barriers


class _Barrier:
    def __init__(self, arrivals: int) -> None:
        self.arrivals = self.missing = arrivals
        self.phase = self.bytes = 0
        self.has_gathers = False
        self.copies: list[Callable[[], None]] = []  # those that this phase waits for
        self.landing: list[Callable[[], None]] = []  # those of phases that are over, which land when someone has waited

    def signal(self, arrivals: int = 0, bytes: int = 0) -> None:
        self.missing -= arrivals
        self.bytes += bytes
        _require(self.missing >= 0, "a barrier has too many arrivals")
        _require(self.bytes >= 0, "a barrier gets more bytes than it expects")
        if self.missing == self.bytes == 0:
            self.phase ^= 1
            self.missing = self.arrivals
            self.landing += self.copies
            self.copies = []


class _Barriers(list[_Barrier]):
    def index(self, index: Any) -> _Barrier:  # type: ignore[override]
        _require(_number(index) >= 0, "a barrier has a negative index")
        return self[_number(index)]


def barriers(count: int, arrivals: int) -> _Barriers:
    return _Barriers(_Barrier(_number(arrivals)) for _ in range(_number(count)))


def wait(barrier: _Barrier, phase: Any) -> None:
    _pause(until=lambda: barrier.phase != _number(phase))
    while barrier.landing:
        barrier.landing.pop(0)()
    _here.group.at_barrier = True
    _here.group.unfenced_gathers |= barrier.has_gathers


def arrive(barrier: _Barrier, pred: Any = True) -> None:
    if _number(pred):
        _require(
            not (_here.group.unsynced or _here.group.at_barrier), "one thread arrives for warps that it has not met"
        )
        barrier.signal(arrivals=1)
        _pause()


def expect(barrier: _Barrier, bytes: int) -> None:
    barrier.signal(arrivals=1, bytes=_number(bytes))


# Copies


class _Descriptor(NamedTuple):
    base: Any
    shape: list[int]  # lists, which Triton's interpreter leaves as they are
    strides: list[int]
    box: list[int]

    @property
    def dtype(self) -> Any:
        return self.base.dtype.element_ty

    def pointers(self, place: Sequence[Any]) -> tuple[tl.tensor, tl.tensor]:
        """To a box's elements, and which of them are inside the edges. Offsets wrap round 2⁶⁴, as addresses do."""
        _require(_number(place[-1]) * self.dtype.primitive_bitwidth % 128 == 0, "a box is not aligned to 16 bytes")
        axes = np.ix_(*(_number(first) + np.arange(size) for first, size in zip(place, self.box, strict=True)))
        offsets = np.zeros(self.box, np.int64)
        inside = np.ones(self.box, np.bool_)
        for axis, size, stride in zip(axes, self.shape, self.strides, strict=True):
            offsets += axis * stride
            inside &= (axis >= 0) & (axis < size)
        return self.base + _tensor(offsets, tl.int64), _tensor(inside, tl.int1)


def describe(base: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...]) -> _Descriptor:
    """With the limits of CUDA's `cuTensorMapEncodeTiled`."""
    steps = [stride * base.itemsize for stride in strides[:-1]]
    _require(base.data_ptr() % 16 == 0, "a descriptor's base is not aligned to 16 bytes")
    _require(all(step % 16 == 0 and 0 < step < 2**40 for step in steps), f"TMA does not take the strides {strides}")
    _require(all(0 < size < 2**31 for size in shape) and max(box) <= 256, f"TMA does not take {box} of {shape}")
    return _Descriptor(base, list(shape), list(strides), list(box))


def tma_load(descriptor: _Descriptor, place: Sequence[Any], barrier: _Barrier, target: _Shared) -> None:
    _require(list(target.shape) == descriptor.box, "a buffer does not have the shape of its box")
    _require(not _here.group.unsynced, "a load is started with no sync after the wait for its buffer")
    barrier.copies.append(target.start_write(tl.load(*descriptor.pointers(place), other=0)))
    barrier.signal(bytes=-target.data.nbytes)


def tma_store(descriptor: _Descriptor, place: Sequence[Any], source: _Shared, add: bool = False) -> None:
    group = _here.group
    _require(not group.unfenced and not group.unsynced, "TMA reads a buffer with no fence and sync after its writing")
    pointers, inside = descriptor.pointers(place)
    read = source.start_read()
    group.stores.append(
        lambda: tl.store(pointers, read() + tl.load(pointers, inside, other=0) if add else read(), inside)
    )


def tma_add(descriptor: _Descriptor, place: Sequence[Any], source: _Shared) -> None:
    tma_store(descriptor, place, source, add=True)


def tma_store_wait(left_in_flight: int) -> None:
    _complete(_here.group.stores, left_in_flight)


def gather(target: _Shared, pointers: tl.tensor, mask: tl.tensor) -> None:
    _here.group.gathers.append(target.start_write(tl.load(pointers, mask, other=0)))


def arrive_after_gathers(barrier: _Barrier, increment_count: bool) -> None:
    group = _here.group
    barrier.copies += group.gathers
    barrier.has_gathers = True
    group.gathers = []
    barrier.signal(arrivals=0 if increment_count else 32 * group.warps)
    _pause()


# Tensor cores


def mma(left: _Shared, right: _Shared, total: tl.tensor, is_async: bool) -> tl.tensor:
    """The result holds NaN until it has been waited for."""
    _require(not _here.group.unfenced_gathers, "an MMA reads what was gathered, with no fence")
    result = np.full(total.handle.data.shape, np.nan, np.float32)
    reads = [left.start_read(), right.start_read()]

    def finish() -> None:
        first, second = (_as_fp32(read()) for read in reads)
        result[...] = total.handle.data + (first @ second).numpy()

    _here.group.mmas.append(finish)
    return _tensor(result, tl.float32)


def _as_fp32(values: tl.tensor) -> Tensor:
    data = torch.from_numpy(values.handle.data)
    return (data.view(torch.bfloat16) if values.dtype == tl.bfloat16 else data).float()


def mma_init(total: tl.tensor) -> tl.tensor:
    return total


def mma_wait(left_in_flight: int, deps: Sequence[tl.tensor]) -> Any:
    _complete(_here.group.mmas, left_in_flight)
    return deps[0] if len(deps) == 1 else tuple(deps)
