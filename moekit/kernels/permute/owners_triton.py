"""The dispatcher's work on ids, a launch for each step. The twins are in owners.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moekit.distributed.placement import ExpertPlacement
from moekit.kernels.launch import WITH_ASSERTS, Constants, cdiv, constants, launch, next_power_of_2, require

_ELEMENTS = 2048  # per program


def count_by_owner(expert_ids: Tensor, placement: ExpertPlacement) -> Tensor:
    count, k = expert_ids.shape
    tokens, sizes = _block(placement, k)
    programs = cdiv(count, tokens)
    parts = expert_ids.new_empty(programs, 2, placement.ep_size, dtype=torch.int64)
    launch(_count_by_owner, programs, expert_ids.contiguous(), parts, count, sizes, **WITH_ASSERTS)
    return parts.sum(0)


def distinct_owners(expert_ids: Tensor, placement: ExpertPlacement) -> Tensor:
    count, k = expert_ids.shape
    tokens, sizes = _block(placement, k)
    out = expert_ids.new_empty(count, min(k, placement.ep_size))
    launch(_distinct_owners, cdiv(count, tokens), expert_ids.contiguous(), out, count, sizes, **WITH_ASSERTS)
    return out


def _block(placement: ExpertPlacement, k: int) -> tuple[int, Constants]:
    """The tokens of one program, and the kernels' `C`. A token has a lane for each owner."""
    owners = placement.ep_size
    lanes = next_power_of_2(owners)
    tokens = min(max(_ELEMENTS // lanes, 1), 128)
    return tokens, constants(k=k, owners=owners, per_owner=placement.experts_per_rank, lanes=lanes, tokens=tokens)


def split_routes(routes: Tensor, placement: ExpertPlacement) -> tuple[Tensor, Tensor]:
    return _SplitRoutes.apply(routes, placement)


class _SplitRoutes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, routes: Tensor, placement: ExpertPlacement) -> tuple:
        count, width = routes.shape
        k = width // 2
        ids = routes.new_empty(count, k, dtype=torch.int64)
        weights = routes.new_empty(count, k)
        own = placement.local_experts
        programs = cdiv(count * k, _ELEMENTS)
        tensors = (routes.contiguous(), ids, weights)
        launch(_split_routes, programs, *tensors, count * k, own.start, own.stop, constants(k=k, block=_ELEMENTS))
        ctx.set_materialize_grads(False)  # or autograd would fill in zeros for the ids
        return ids, weights

    @staticmethod
    def backward(ctx: object, _: None, grad: Tensor | None) -> tuple[Tensor | None, None]:
        # The half that stands for the ids is never read, and a copy is one launch fewer than zeros.
        return None if grad is None else torch.cat([grad, grad], dim=1), None


@triton.jit
def _routes_by_owner(expert_ids: tl.tensor, tokens: tl.tensor, count: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """[tokens, lanes]: how many of a token's experts each owner has."""
    routes = tl.zeros([tokens.shape[0], C.lanes], tl.int32)
    for slot in range(C.k):
        ids = tl.load(expert_ids + tokens * C.k + slot, tokens < count, other=-1)
        require((ids >= -1) & (ids < C.owners * C.per_owner), "an expert id is out of range")
        routes += ((ids >= 0) & (ids.to(tl.int32) // C.per_owner == tl.arange(0, C.lanes)[None, :])).to(tl.int32)
    return routes


@triton.jit(do_not_specialize=["count"])
def _count_by_owner(expert_ids: tl.tensor, parts: tl.tensor, count: tl.tensor, C: tl.constexpr) -> None:
    program = tl.program_id(0).to(tl.int64)
    tokens = program * C.tokens + tl.arange(0, C.tokens)[:, None]
    routes = _routes_by_owner(expert_ids, tokens, count, C)
    owners = tl.arange(0, C.lanes)
    parts += program * (2 * C.owners) + owners
    tl.store(parts, tl.sum((routes > 0).to(tl.int32), 0), owners < C.owners)
    tl.store(parts + C.owners, tl.sum(routes, 0), owners < C.owners)


@triton.jit(do_not_specialize=["count"])
def _distinct_owners(expert_ids: tl.tensor, out: tl.tensor, count: tl.tensor, C: tl.constexpr) -> None:
    WIDTH: tl.constexpr = C.k if C.k < C.owners else C.owners
    tokens = tl.program_id(0).to(tl.int64) * C.tokens + tl.arange(0, C.tokens)[:, None]
    used = (_routes_by_owner(expert_ids, tokens, count, C) > 0).to(tl.int32)
    total = tl.sum(used, 1, keep_dims=True)
    lanes = tl.arange(0, C.lanes)[None, :]
    out += tokens * WIDTH
    tl.store(out + total - tl.cumsum(used, 1), lanes, used > 0)  # the highest owner comes first
    tl.store(out + lanes, -1, (tokens < count) & (lanes >= total) & (lanes < WIDTH))


@triton.jit(do_not_specialize=["num_slots", "first", "end"])
def _split_routes(
    routes: tl.tensor,
    ids_out: tl.tensor,
    weights_out: tl.tensor,
    num_slots: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    C: tl.constexpr,
) -> None:
    slots = tl.program_id(0).to(tl.int64) * C.block + tl.arange(0, C.block)
    real = slots < num_slots
    routes += slots + slots // C.k * C.k
    ids = tl.load(routes + C.k, real, other=0).to(tl.int32) - 1
    tl.store(ids_out + slots, tl.where((ids >= first) & (ids < end), ids - first, -1), real)
    tl.store(weights_out + slots, tl.load(routes, real, other=0), real)
