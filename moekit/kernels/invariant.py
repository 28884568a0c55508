"""`batch_invariant_mode`: torch's ops, in forms that give a row the same bits whatever the other rows are.

| Op                 | What torch's bits depend on                                    | Here                        |
|--------------------|----------------------------------------------------------------|-----------------------------|
| a GEMM             | the number of rows, which chooses the kernel and splits a sum  | tiles that are known alike  |
| sigmoid, GELU, ... | on a CPU, whether an element is in a vector or in a loop's end | tiles of one shape          |
| a row's sum        | the number of rows, which decides how threads share one        | pairs, in a fixed order     |
| top-k              | the number of rows, which chooses the algorithm                | a stable sort               |

Softmax and layer norm go row by row as they are, and plain arithmetic is rounded alike everywhere.
Only values change: autograd sits above all this, so it saves and computes what it always does.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit import torch_internals
from moekit.kernels import backends, eager
from moekit.kernels.dtypes import working_dtype
from moekit.kernels.experts import cpu_platform

# The rows of a GEMM's shortest tile, best first. Taller tiles, which are quicker, serve where they give its bits.
CPU_HEIGHTS = (32, 48, 24, 8, 4)
_GPU_HEIGHTS = (512, 128, 16)
ELEMENTWISE_ROWS = range(64, 2049, 64)  # torch's longest vector loop takes 64 elements at a time, so none is left over
_TALLEST = 256
_TYPICAL_ROWS = 128  # for which the library is chosen, whatever the tile
_ALIGNMENT = 64  # bytes, of a new tensor

_WITH_BIAS = {"addmm": "mm", "baddbmm": "bmm", "addmv": "mv"}
# The functions that IEEE 754 does not define to the last bit.
_INEXACT = {
    *("celu", "cos", "elu", "erf", "exp", "exp2", "expm1", "gelu", "log", "log1p", "log2", "mish", "pow", "rsqrt"),
    *("sigmoid", "silu", "sin", "softplus", "tanh"),
}


def in_tiles(
    function: Callable[..., Tensor], rows: Tensor, out: Tensor, heights: Sequence[int], shared: bool = True
) -> Tensor:
    """`function(rows, out=out)`, where each call has one thread, and aligned tiles of one of the rising `heights`.

    `out` is contiguous. With `shared`, several threads may call `function` at once.
    """

    def work(tiles: Sequence[tuple[Tensor, Tensor]]) -> None:
        with cpu_platform.one_mkl_thread():
            for tile, result in tiles:
                count = tile.shape[0]
                height = heights[bisect_left(heights, count)]
                if count == height and tile.is_contiguous() and not (tile.data_ptr() | result.data_ptr()) % _ALIGNMENT:
                    function(tile, out=result)
                else:
                    whole = F.pad(tile.contiguous(), (0, 0, 0, height - count))
                    result.copy_(function(whole, out=result.new_empty(height, result.shape[1]))[:count])

    tallest = heights[-1]
    tiles = (
        [(rows, out)] if rows.shape[0] <= tallest else list(zip(rows.split(tallest), out.split(tallest), strict=True))
    )
    if rows.is_cpu and cpu_platform.count_threads() > 1:
        cpu_platform.side_by_side(work, lambda _: None, [[each] for each in tiles] if shared else [tiles])
    else:
        work(tiles)
    return out


def multiply(left: Tensor, right: Tensor, *, out: Tensor) -> Tensor:
    """As `cpu_platform.multiply`."""
    if right.dtype != left.dtype or right.data_ptr() % _ALIGNMENT or 0 in right.stride():
        right = right.to(left.dtype, copy=True)
    heights = _gemm_heights(left.device, left.dtype, right.shape, right.stride())
    return in_tiles(_times(right), left, out, heights)


def _times(right: Tensor) -> Callable[..., Tensor]:
    return partial(cpu_platform.multiply, right=right, rows=_TYPICAL_ROWS)


@backends.chosen_once
def _gemm_heights(device: torch.device, dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...]) -> list[int]:
    """Heights of tiles in which the library gives a row the same bits at every place. One row always serves.

    One shape is not enough. MKL on AVX2, say, takes six rows at a time, and adds up the others in another order.
    """
    generator = torch.Generator().manual_seed(0)
    draw = partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
    inner, width = shape
    # Each product comes twice, with opposite signs. So a result is all rounding error, and shows even in 16 bits.
    order = torch.randperm(inner, generator=generator, device="cpu")
    pairs = order // 2
    signs = torch.where(order < inner - inner % 2, 1 - order % 2 * 2, 0)
    rows = (draw(max(8, 64 // width), inner).double().exp()[:, pairs] * signs).to(device, dtype)
    right = torch.empty_strided(shape, strides, dtype=dtype, device=device).copy_(draw(-(-inner // 2), width)[pairs])

    def at_every_place(height: int) -> Tensor:
        out = rows.new_empty(len(rows) * height, width)
        in_tiles(_times(right), rows.repeat_interleave(height, 0), out, [height])
        return out.view(len(rows), height, width)

    for least in CPU_HEIGHTS if device.type == "cpu" else _GPU_HEIGHTS:
        results = at_every_place(least)
        if (results == (expected := results[:, :1])).all():
            taller = range(2 * least, _TALLEST + 1, max(least, 24))
            return [least, *(height for height in taller if (at_every_place(height) == expected).all())]
    return [1]


class DenseCase(NamedTuple):
    dtype: torch.dtype
    out_dtype: torch.dtype
    inner: int
    width: int


_DENSE = backends.TritonChoice("experts.triton.project", DenseCase)


def batch_invariant(function: Callable[..., Any], backend: str) -> Callable[..., Any]:
    """`function`, with the ops above in place of torch's. It has to treat each token, a row, by itself."""
    return partial(_call, function, backend)


def is_on() -> bool:
    """Whether this is inside such a function."""
    return not torch.compiler.is_compiling() and isinstance(torch_internals.current_dispatch_mode(), RowByRow)


def _call(function: Callable[..., Any], backend: str, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():  # a compiler would choose its own kernels, and fuse roundings away
        eager.refuse_export("a layer with batch_invariant_mode")
        return torch.compiler.disable(_call)(function, backend, *args, **kwargs)
    # `linear` gives other strides to other GEMMs.
    args = tuple(each.contiguous() if isinstance(each, Tensor) else each for each in args)
    with RowByRow(backend):
        return function(*args, **kwargs)


class RowByRow(torch_internals.TorchDispatchMode):
    def __init__(self, backend: str) -> None:
        super().__init__()
        self.backend = backend

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        is_cuda = bool(args) and getattr(args[0], "is_cuda", False)
        if composition := torch_internals.composition_of(func, is_cuda):  # as `linear` arrives under `inference_mode`
            with self:
                return composition(*args, **kwargs)
        name = func.name().removeprefix("aten::")
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name:
            raise ValueError(
                f"batch_invariant_mode cannot go with a router's jitter, noise or sampling, or with dropout: a token's "
                f"random numbers depend on its place, and this layer draws some ({name}). Switch that off."
            )
        stand_in = self._stand_in(name, func, args)
        if stand_in is None or any(kind is not Tensor for kind in types):
            # A DTensor comes back here with its local tensor.
            return NotImplemented if stand_in and hasattr(args[0], "device_mesh") else func(*args, **kwargs)
        with torch_internals.without_dispatch_modes(), eager.without_autocast(args[0]):
            return stand_in(*args, **kwargs)

    def _stand_in(self, name: str, func: Any, args: tuple) -> Callable[..., Any] | None:
        x = args[0] if args else None
        if not (isinstance(x, Tensor) and x.is_floating_point() and x.ndim and x.numel()) or x.is_meta:
            return None
        products: dict[str, Callable] = {"mm": self._mm, "mm.dtype": self._mm, "bmm": self._bmm, "mv": self._mv}
        if name in products:
            return products[name]
        if name in _WITH_BIAS:
            return partial(_with_bias, products[_WITH_BIAS[name]])
        if name in ("_euclidean_dist", "_cdist_forward"):
            return _distances
        if name in ("sum.dim_IntList", "mean.dim") and len(args[1] or ()) == 1:
            return partial(_sum, x.shape[args[1][0]] if name == "mean.dim" else 1)
        if name == "topk":
            return _top_k
        if x.is_cpu and name.removesuffix(".Tensor_Scalar").removesuffix("_") in _INEXACT:
            return partial(_elementwise, func, name.partition(".")[0].endswith("_"))
        return None

    def _mm(self, left: Tensor, right: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        if left.dtype != right.dtype:
            raise RuntimeError(f"A GEMM's operands must have one dtype, but have {left.dtype} and {right.dtype}.")
        out = left.new_empty(left.shape[0], right.shape[1], dtype=out_dtype)
        if kernels := _DENSE[self.backend, left.device, left.dtype, out.dtype, *right.shape]:
            return kernels.multiply(left, right, out=out)
        return multiply(left.to(cpu_platform.arithmetic_for(out.dtype, out.is_cpu).gemm), right, out=out)

    def _bmm(self, left: Tensor, right: Tensor) -> Tensor:
        """`linear` too comes here, with a broadcast weight, if that is frozen and the input has unusual strides."""
        if right.stride(0) == 0:
            return self._mm(left.flatten(0, 1), right[0]).unflatten(0, left.shape[:2])
        return torch.stack([self._mm(*pair) for pair in zip(left, right, strict=True)])

    def _mv(self, left: Tensor, vector: Tensor) -> Tensor:
        return self._mm(left, vector[:, None])[:, 0]


def stay_in_mode(body: Callable[..., Any], mode: RowByRow, _op: Any, _types: Any, args: tuple, _kwargs: Any) -> Any:
    """For `torch.library.register_torch_dispatch`."""
    with mode:
        return body(*args)


def _with_bias(times: Callable, bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = times(left, right)
    if beta == 0:  # then the bias may be uninitialised
        return product * alpha
    return product.add_(bias) if alpha == beta == 1 else product * alpha + bias * beta


def _distances(left: Tensor, right: Tensor, p: float = 2, _: int | None = None) -> Tensor:
    """Pair by pair. Above 25 rows, `cdist` would use a GEMM."""
    return torch.cdist(left, right, p, compute_mode="donot_use_mm_for_euclid_dist")


def _elementwise(func: Any, in_place: bool, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    out = x.new_empty(x.shape)
    in_tiles(lambda tile, out: out.copy_(func(tile, *args, **kwargs)), rows, out.view(rows.shape), ELEMENTWISE_ROWS)
    return x.copy_(out) if in_place else out


def _sum(divisor: int, x: Tensor, dims: list[int], keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or x.dtype
    x = x.movedim(dims[0], -1)
    width = 2 ** math.ceil(math.log2(x.shape[-1]))
    total = F.pad(x.to(working_dtype(dtype)), (0, width - x.shape[-1]))
    while total.shape[-1] > 1:
        total = torch.add(*total.chunk(2, -1))
    return ((total.movedim(-1, dims[0]) if keepdim else total[..., 0]) / divisor).to(dtype).contiguous()


def _top_k(x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: bool) -> tuple[Tensor, ...]:
    """Best first, and equal values go to the lower index."""
    return tuple(each.narrow(dim, 0, k).clone() for each in x.sort(dim=dim, descending=largest, stable=True))
