"""What a back end takes and returns, and the checks that let it trust what it takes.

A back end is a module with `forward(call, keep_z) -> (y, z)` and `backward(call, z, dy, needs) -> Gradients`.
For one expert with gathered rows X, routing weights s and gathered output gradients dY, both compute

    forward    Z = X·W1ᵀ + b1    A = act(Z)                     Y += (s ⊙ A)·W2ᵀ + s ⊙ b2
    backward   G = dY·W2         ds = rowsum(G ⊙ A) + dY·b2     dZ = act'(Z, s ⊙ G)
               dW2 = dYᵀ·(s ⊙ A)    dW1 = dZᵀ·X    dX += dZ·W1

This is the lean backward of SonicMoE (arXiv 2512.14080): ds comes from G and not from the experts'
outputs, so only x and Z are kept, and no GEMM runs twice.

For an `ep_invariant` call, `forward` returns Y with a row for each of Z's, and op.py adds those up.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moekit.kernels.dtypes import as_int64, is_integer, working_dtype
from moekit.kernels.experts.activations import Activation
from moekit.kernels.experts.low_rank import Adapters
from moekit.kernels.permute.permutation import Permutation, join_permutations

PerExpert = Tensor | Sequence[Tensor]  # stacked along the first dimension, or one tensor per expert

_MAX_ROUTES = 2**31 - 1  # the groups' ends are int32, as torch's grouped GEMM takes them


def shape_of_one(tensors: PerExpert) -> torch.Size:
    return tensors.shape[1:] if isinstance(tensors, Tensor) else tensors[0].shape


def dtype_of(tensors: PerExpert) -> torch.dtype:
    return tensors.dtype if isinstance(tensors, Tensor) else tensors[0].dtype


def as_stacked(tensors: PerExpert, dtype: torch.dtype) -> Tensor:
    """One tensor in `dtype`, with no gradient. It is a copy unless it was that already."""
    if isinstance(tensors, Tensor):
        return tensors if tensors.dtype == dtype else tensors.detach().to(dtype)
    stack = tensors[0].new_empty(len(tensors), *tensors[0].shape, dtype=dtype)
    with torch.no_grad():
        torch._foreach_copy_(stack.unbind(), list(tensors))  # a few launches for all the experts
    return stack


class ExpertWeights(NamedTuple):
    weight1: PerExpert  # [E, 2F, H], gate rows then up rows; [E, F, H] without a gate
    weight2: PerExpert  # [E, H, F]
    bias1: PerExpert | None = None  # [E, 2F] or [E, F]
    bias2: PerExpert | None = None  # [E, H]


class Call(NamedTuple):
    """The GEMMs run in x's dtype. The experts' own dtype differs from it only under autocast."""

    x: Tensor  # [T, H]
    weights: Tensor  # [T, k]
    experts: ExpertWeights
    permutation: Permutation
    activation: Activation
    adapters: Adapters | None = None
    tiling: Any = None  # of the `triton` back end, once it has chosen
    batch_invariant: bool = False  # a row of y and of Z must not depend on the other rows
    ep_invariant: bool = False  # nor the sum of a token's rows on how the experts are spread over ranks
    unrounded: bool = False  # then y is one rank's part of that sum, and keeps the working dtype

    def sum_dtype(self) -> torch.dtype:
        return working_dtype(self.x.dtype) if self.unrounded else self.x.dtype

    def row_scale(self) -> Tensor:
        """s [R, 1], in the working dtype."""
        scale = self.weights.flatten().index_select(0, self.permutation.row_to_slot)
        return scale.to(working_dtype(self.x.dtype)).unsqueeze(1)


class Factors(NamedTuple):
    """Those of a weight's gradient, dZᵀ·X or dYᵀ·(s ⊙ A), for one chunk of tokens."""

    rows: Tensor  # dZ or s ⊙ A, sorted by expert
    tokens: Tensor  # x or dy [T, H]
    permutation: Permutation


def joined(chunks: list[Factors]) -> Factors:
    """As if the chunks had been one, for a back end that takes all experts at once. It empties the list."""
    if len(chunks) == 1:
        return chunks.pop()
    permutation, new_rows = join_permutations([each.permutation for each in chunks])
    tokens = torch.cat([each.tokens for each in chunks])
    rows = chunks[0].rows.new_empty(len(new_rows), chunks[0].rows.shape[1])
    for places in new_rows.split([len(each.rows) for each in chunks]):
        rows.index_copy_(0, places, chunks.pop(0).rows)
    return Factors(rows, tokens, permutation)


ComputeWgrad = Callable[[list[Factors]], Tensor | None]  # the sum over chunks; None if it was added to buffers


class Needs(NamedTuple):
    """Which gradients are wanted. The weights have one flag per expert."""

    x: bool
    weights: bool
    weight1: list[bool]
    weight2: list[bool]
    bias1: bool
    bias2: bool
    # If given, a weight's gradient is added to these tensors and not returned.
    into1: PerExpert | None = None
    into2: PerExpert | None = None
    # If given, a back end puts off each weight's gradient, and leaves it here under the weight's name.
    later: dict[str, tuple[ComputeWgrad, Factors]] | None = None
    # If given, the call's matrices are autocast's copies of parameters in this dtype, which their gradients may have.
    parameter_dtype: torch.dtype | None = None
    adapters: bool = False  # whether the call has any. They all get gradients

    def now_or_later(self, name: str, compute: ComputeWgrad, factors: Factors) -> Tensor | None:
        if self.later is None:
            return compute([factors])
        self.later[name] = compute, factors
        return None

    @property
    def dz(self) -> bool:
        return self.x or self.bias1 or self.adapters or any(self.weight1)

    @property
    def g(self) -> bool:
        return self.weights or self.dz


class Gradients(NamedTuple):
    """Stacked over experts, each in the dtype of its input. None, or any value, where not wanted."""

    x: Tensor | None
    weights: Tensor | None
    weight1: Tensor | None
    weight2: Tensor | None
    bias1: Tensor | None
    bias2: Tensor | None
    adapters: Adapters | None = None


def checked_ids(x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
    """The ids, in a dtype that the kernels read."""
    if x.ndim != 2 or expert_ids.ndim != 2 or expert_ids.shape[0] != x.shape[0] or weights.shape != expert_ids.shape:
        shapes = f"{list(x.shape)}, {list(expert_ids.shape)} and {list(weights.shape)}"
        raise ValueError(f"x, expert_ids and weights must be [T, H], [T, k] and [T, k], but are {shapes}.")
    if expert_ids.shape[1] < 1 or (not torch.compiler.is_exporting() and expert_ids.numel() > _MAX_ROUTES):
        raise ValueError(f"expert_ids is {list(expert_ids.shape)}, but needs k >= 1 and T·k < 2**31.")
    if expert_ids.dtype not in (torch.int32, torch.int64):
        if not is_integer(expert_ids):
            raise ValueError(f"expert_ids must be integers, but are {expert_ids.dtype}.")
        expert_ids = as_int64(expert_ids)
    if not (x.is_floating_point() and weights.is_floating_point()):
        raise ValueError(f"x and weights must be floating point, but are {x.dtype} and {weights.dtype}.")
    if not x.device == expert_ids.device == weights.device:
        devices = f"{x.device}, {expert_ids.device} and {weights.device}"
        raise ValueError(f"x, expert_ids and weights must be on one device, but are on {devices}.")
    return expert_ids


def check_experts(x: Tensor, experts: ExpertWeights, lists: list[list[Tensor]], autocast: bool) -> tuple[int, int, int]:
    """Check the experts' tensors against `x` and each other. Returns E, the width of Z, and F."""
    counts = []
    kinds = []  # for each field: the shape, dtype and device of each expert's tensor, or once if they are all alike
    for tensors, as_list in zip(experts, lists, strict=True):
        counts.append(tensors.shape[0] if isinstance(tensors, Tensor) else len(as_list))
        if isinstance(tensors, Tensor):
            kinds.append([(tensors.shape[1:], tensors.dtype, tensors.device)])
        elif not as_list or torch.compiler.is_compiling():
            kinds.append([(each.shape, each.dtype, each.device) for each in as_list])
        else:
            every = list(map(attrgetter("shape", "dtype", "device"), as_list))
            kinds.append(every[:1] if every.count(every[0]) == len(every) else every)
    for name, count, found in zip(("weight1", "weight2"), counts, kinds, strict=False):
        if not count or len(found[0][0]) != 2:
            raise ValueError(f"{name} must hold one matrix per expert: a 3-D tensor or a sequence of 2-D ones.")

    shape1, _, _ = kinds[0][0]
    shape2, _, _ = kinds[1][0]
    hidden = x.shape[1]
    width = shape2[1]
    z_width = 2 * width if shape1[0] == 2 * width else width
    shapes = ((z_width, hidden), (hidden, width), (z_width,), (hidden,))
    for name, tensors, count, found, expected in zip(experts._fields, experts, counts, kinds, shapes, strict=True):
        if tensors is not None and count != counts[0]:
            raise ValueError(f"{name} holds {count} experts, but weight1 holds {counts[0]}.")
        for shape, dtype, device in found:
            if shape != expected:
                raise ValueError(
                    f"With H={hidden} and F={width}, each expert's {name} must be {list(expected)}, "
                    f"but one is {list(shape)}."
                )
            if device != x.device or (dtype != x.dtype and not autocast):
                raise ValueError(f"{name} is {dtype} on {device}, but the input is {x.dtype} on {x.device}.")
    return counts[0], z_width, width
