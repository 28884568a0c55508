"""Launching a kernel, and the operations that Triton's interpreter gets wrong unless helped."""

from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
WITH_ASSERTS = {"debug": True, "sanitize_overflow": False}  # launch options, without which `require` is left out

_only_compiles = ContextVar("only_compiles", default=False)
_compiled: dict[Hashable, Any] = {}  # Triton's compiled kernel, for each kind of launch


def launch(kernel: Any, programs: int, /, *arguments: Any, **options: object) -> None:
    """Run `kernel` on the device of the tensor that comes first, alone or in a tuple. It need not be the current one.

    The first launch of each kind goes through Triton's JIT, and later ones straight to the code that it compiled.
    A kernel takes its constexprs as one argument, `C`, which `constants` makes. `options` are Triton's own.
    No argument may be a tuple within a tuple: Triton 3.6 loses the inner one's constants.
    """
    if not programs:
        return
    first = arguments[0][0] if isinstance(arguments[0], tuple) else arguments[0]
    device = first.get_device()  # -1 for the host, which selects nothing
    key = (kernel.fn, device, *_kinds(arguments), *options, *options.values())
    compiled = _compiled.get(key)
    with torch.cuda.device(device):
        if compiled is None or _only_compiles.get():
            _check_constexprs(kernel, arguments)
            _compiled[key] = launch_through_jit(kernel, programs, *arguments, **options) or compiled
        else:
            compiled[programs, 1, 1](*arguments)


def launch_through_jit(kernel: Any, programs: int, /, *arguments: Any, **options: object) -> Any:
    """Returns the compiled kernel, if one ran. Triton 3.9 warns unless it is told whether to fuse multiply-adds."""
    warmup = _only_compiles.get()
    compiled = kernel.run(*arguments, grid=(programs,), warmup=warmup, enable_fp_fusion=True, **options)
    return None if warmup or INTERPRETED else compiled


def _kinds(arguments: tuple[Any, ...]) -> list[object]:
    """All that Triton may specialise a kernel on. Nested tuples would be slow to hash and to compare."""
    kinds: list[object] = []
    for argument in arguments:
        if type(argument) is int:
            kinds += (int, argument == 1, argument % 16 == 0, -(2**31) <= argument < 2**31)
        elif argument is None or type(argument) is Constants:
            kinds.append(argument)
        elif type(argument) is Tensor or isinstance(argument, Tensor):  # the first question is the quicker
            kinds += (argument.dtype, argument.data_ptr() % 16 == 0)
        elif isinstance(argument, tuple):
            kinds += ("(", *_kinds(argument), ")")
        else:
            kinds.append(float if isinstance(argument, float) else argument.kind)  # a TMA descriptor, from gluon.py
    return kinds


def _check_constexprs(kernel: Any, arguments: tuple[Any, ...]) -> None:
    """`_kinds` would not tell two numbers apart, and a compiled kernel takes nothing by name."""
    for parameter, argument in [] if INTERPRETED else zip(kernel.params, arguments, strict=True):
        if parameter.is_constexpr and not isinstance(argument, Constants):
            raise TypeError(f"{kernel.fn.__name__}'s constexpr {parameter.name} has to be made by `constants`.")


class Constants(str):
    """Several constexprs as one argument, with an attribute for each.

    It is a string of their values, since Triton hashes an argument, and gives it to its hooks as JSON.
    """


@cache
def constants(**fields: object) -> Any:
    made = Constants(fields)
    vars(made).update({name: value if INTERPRETED else tl.constexpr(value) for name, value in fields.items()})
    return made


@contextmanager
def compiling_in_parallel(threads: int) -> Iterator[None]:
    """Launches in this context run nothing. When it ends, their kernels are compiled, but for any that cannot be."""
    token = _only_compiles.set(True)
    try:
        with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            yield
    finally:
        _only_compiles.reset(token)


# Triton's own two can also run in a kernel, and take microseconds on the host.


def cdiv(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def next_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _interpreted_steps(*bounds: Any) -> range:
    """Triton 3.6 turns a bound into an index in a way that NumPy 2.5 refuses."""
    return range(*(bound.handle.data.item() if isinstance(bound, tl.tensor) else bound for bound in bounds))


steps = _interpreted_steps if INTERPRETED else tl.range


def _interpreted_require(condition: tl.tensor, message: str) -> None:
    """The interpreter skips a device assert."""
    if not condition.handle.data.all():
        raise ValueError(message)


require = _interpreted_require if INTERPRETED else tl.device_assert


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`total + left·right`. The interpreter would multiply bf16 bit patterns as integers."""
    if INTERPRETED:
        left = left.to(tl.float32)
        right = right.to(tl.float32)
    return tl.dot(left, right, total, input_precision=PRECISION)


@triton.jit
def rounded(values: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    """fp32 `values` to the nearest in the dtype that `pointer` points at."""
    return rounded_to(values, pointer.dtype.element_ty)


@triton.jit
def rounded_to(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The interpreter would misround bf16."""
    if INTERPRETED and tl.bfloat16 == DTYPE:
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(DTYPE)
