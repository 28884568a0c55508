"""The dispatcher's work on ids, a launch for each step. The twins are in owners.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moekit.distributed.placement import ExpertPlacement
from moekit.kernels.launch import WITH_ASSERTS, cdiv, launch, next_power_of_2, require

_ELEMENTS = 2048  # per program


def count_by_owner(expert_ids: Tensor, placement: ExpertPlacement) -> Tensor:
    count = expert_ids.shape[0]
    constants = _constants(expert_ids, placement)
    programs = cdiv(count, constants["TOKENS"])
    parts = expert_ids.new_empty(programs, 2, placement.ep_size, dtype=torch.int64)
    launch(_count_by_owner, programs, expert_ids.contiguous(), parts, count, **constants, **WITH_ASSERTS)
    return parts.sum(0)


def distinct_owners(expert_ids: Tensor, placement: ExpertPlacement) -> Tensor:
    count, k = expert_ids.shape
    constants = _constants(expert_ids, placement)
    out = expert_ids.new_empty(count, min(k, placement.ep_size))
    programs = cdiv(count, constants["TOKENS"])
    launch(_distinct_owners, programs, expert_ids.contiguous(), out, count, **constants, **WITH_ASSERTS)
    return out


def _constants(expert_ids: Tensor, placement: ExpertPlacement) -> dict[str, int]:
    lanes = next_power_of_2(placement.ep_size)
    return {
        "K": expert_ids.shape[1],
        "OWNERS": placement.ep_size,
        "EXPERTS_PER_RANK": placement.experts_per_rank,
        "LANES": lanes,
        "TOKENS": min(max(_ELEMENTS // lanes, 1), 128),
    }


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
        launch(_split_routes, programs, *tensors, count * k, own.start, own.stop, K=k, BLOCK=_ELEMENTS)
        ctx.set_materialize_grads(False)  # or autograd would fill in zeros for the ids
        return ids, weights

    @staticmethod
    def backward(ctx: object, _: None, grad: Tensor | None) -> tuple[Tensor | None, None]:
        # The half that stands for the ids is never read, and a copy is one launch fewer than zeros.
        return None if grad is None else torch.cat([grad, grad], dim=1), None


@triton.jit
def _routes_by_owner(
    expert_ids: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    K: tl.constexpr,
    OWNERS: tl.constexpr,
    EXPERTS_PER_RANK: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """[tokens, LANES]: how many of a token's experts each owner has."""
    routes = tl.zeros([tokens.shape[0], LANES], tl.int32)
    for slot in range(K):
        ids = tl.load(expert_ids + tokens * K + slot, tokens < count, other=-1)
        require((ids >= -1) & (ids < OWNERS * EXPERTS_PER_RANK), "an expert id is out of range")
        routes += ((ids >= 0) & (ids.to(tl.int32) // EXPERTS_PER_RANK == tl.arange(0, LANES)[None, :])).to(tl.int32)
    return routes


@triton.jit(do_not_specialize=["count"])
def _count_by_owner(
    expert_ids: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    K: tl.constexpr,
    OWNERS: tl.constexpr,
    EXPERTS_PER_RANK: tl.constexpr,
    LANES: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    tokens = program * TOKENS + tl.arange(0, TOKENS)[:, None]
    routes = _routes_by_owner(expert_ids, tokens, count, K, OWNERS, EXPERTS_PER_RANK, LANES)
    owners = tl.arange(0, LANES)
    parts += program * (2 * OWNERS) + owners
    tl.store(parts, tl.sum((routes > 0).to(tl.int32), 0), owners < OWNERS)
    tl.store(parts + OWNERS, tl.sum(routes, 0), owners < OWNERS)


@triton.jit(do_not_specialize=["count"])
def _distinct_owners(
    expert_ids: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    K: tl.constexpr,
    OWNERS: tl.constexpr,
    EXPERTS_PER_RANK: tl.constexpr,
    LANES: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = K if K < OWNERS else OWNERS
    tokens = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    used = (_routes_by_owner(expert_ids, tokens, count, K, OWNERS, EXPERTS_PER_RANK, LANES) > 0).to(tl.int32)
    total = tl.sum(used, 1, keep_dims=True)
    lanes = tl.arange(0, LANES)[None, :]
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
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    slots = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    real = slots < num_slots
    routes += slots + slots // K * K
    ids = tl.load(routes + K, real, other=0).to(tl.int32) - 1
    tl.store(ids_out + slots, tl.where((ids >= first) & (ids < end), ids - first, -1), real)
    tl.store(weights_out + slots, tl.load(routes, real, other=0), real)
