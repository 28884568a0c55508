"""What the GEMMs share: a ring of stages in shared memory, the main loop, and stores through TMA.

A program stays on its SM and takes every n-th tile of 128 rows. It has three warp groups. One loads the operands, 64
deep for each step, into the next stage of the ring. The other two multiply, in slabs of 64 rows:

    ping-pong      they take alternate tiles, two slabs each, so one's epilogue hides behind the other's main loop
    cooperative    they take one slab each of every tile, which can then be twice as wide, and loads less for a FLOP

A slab with no rows is skipped, so a half-empty tile costs about half.

A barrier flips its phase when all its arrivals and bytes are in, and `gl.wait(barrier, phase)` returns once that phase
is over. A new barrier is in phase 0, so a wait for phase 1 passes at once.
"""

from typing import NamedTuple

import triton.language as tl

from moekit.kernels.experts.triton.hopper import Descriptor, Shared, gl
from moekit.kernels.experts.triton.plan import BAND
from moekit.kernels.launch import steps

SLAB = tl.constexpr(64)  # the rows of one MMA instruction
ROWS = tl.constexpr(128)
DEPTH = tl.constexpr(64)
# Each of the three groups' 128 threads starts with this many registers. The loader then gives most of its own away.
OPTIONS = {"num_warps": 4, "maxnreg": 168}


class Ring(NamedTuple):
    left: "Shared"  # [stages] buffers
    right: "Shared"
    full: "Shared"  # [stages] barriers: the stage has been loaded
    empty: "Shared"  # it has been multiplied
    turn: "Shared"  # [2] barriers: in ping-pong, this group may start its main loop


@gl.jit
def make_ring(left: "Shared", right: "Shared", C: tl.constexpr) -> Ring:
    """One thread arrives for a stage's TMA loads, and each of the loader's 128 for its own gathers."""
    full = gl.barriers(C.stages, 129 if C.gathers else 1)
    return Ring(left, right, full, gl.barriers(C.stages, 1 if C.pingpong else 2), gl.barriers(2, 1))


@gl.jit
def next_stage(ring: Ring, step: tl.tensor, BYTES: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """For the loader: wait until the stage of `step` is free, and announce the BYTES that TMA will bring to it."""
    stage = step % C.stages
    gl.wait(ring.empty.index(stage), (step // C.stages & 1) ^ 1)
    gl.expect(ring.full.index(stage), BYTES)
    return stage


@gl.jit
def multiply(
    ring: Ring,
    index: tl.tensor,
    step: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    GROUP: tl.constexpr,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """This group's slabs of the program's tile number `index`, which takes `count` steps from `step` on.

    The tile has `rows` from the group's first on. A slab without any, such as a cooperative group's second, is zero.
    """
    if C.pingpong:
        gl.wait(ring.turn.index(GROUP), (index // 2 & 1) ^ (1 - GROUP))
        if rows > SLAB:
            top, bottom = _main_loop(ring, step, count, 2, GROUP, C)
        else:
            top, bottom = _main_loop(ring, step, count, 1, GROUP, C)
    elif rows > 0:
        top, bottom = _main_loop(ring, step, count, 1, GROUP, C)
    else:
        top, bottom = _main_loop(ring, step, count, 0, GROUP, C)
    return top, bottom


@gl.jit
def _main_loop(
    ring: Ring, first: tl.tensor, count: tl.tensor, SLABS: tl.constexpr, GROUP: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One step's MMAs are in flight while the next are issued, so a stage is freed one step late."""
    top = gl.zeros([SLAB, C.columns], tl.float32, gl.MmaLayout([3, 0], [4, 1], [16, C.columns, 16]))
    bottom = top
    for step in steps(first, first + count):
        stage = step % C.stages
        gl.wait(ring.full.index(stage), step // C.stages & 1)
        if C.gathers:
            gl.fence()  # the MMAs read through another proxy than the one through which the gathers wrote
        right = as_matrix(ring.right.index(stage))
        if C.gemm == "up" or C.gemm == "down":
            right = right.permute((1, 0))
        if SLABS == 2:
            started = gl.mma(_slab(ring, stage, 0, C), right, top, is_async=True)
            top, bottom = gl.mma_wait(2, deps=[started, gl.mma(_slab(ring, stage, 1, C), right, bottom, is_async=True)])
        elif SLABS == 1:
            left = _slab(ring, stage, 0 if C.pingpong else GROUP, C)
            top = gl.mma_wait(1, deps=[gl.mma(left, right, top, is_async=True)])
        _free(ring, step - 1, step > first, C)
    if C.pingpong:
        gl.sync()  # with no steps, a warp may still be waiting for this turn
        gl.arrive(ring.turn.index(1 - GROUP))
    if SLABS == 2:
        top, bottom = gl.mma_wait(0, deps=[gl.mma_init(top), gl.mma_init(bottom)])
    elif SLABS == 1:
        top = gl.mma_wait(0, deps=[gl.mma_init(top)])
    _free(ring, first + count - 1, count > 0, C)
    return top, bottom


@gl.jit
def _slab(ring: Ring, stage: tl.tensor, WHICH: tl.constexpr, C: tl.constexpr) -> Shared:
    left = as_matrix(ring.left.index(stage))
    if C.gemm == "dw1" or C.gemm == "dw2":
        return left.slice(WHICH * SLAB, SLAB, dim=1).permute((1, 0))
    else:
        return left.slice(WHICH * SLAB, SLAB, dim=0)


@gl.jit
def _free(ring: Ring, step: tl.tensor, was_used: tl.tensor, C: tl.constexpr) -> None:
    gl.sync()  # one thread arrives for all four warps
    gl.arrive(ring.empty.index((step + C.stages) % C.stages), pred=was_used)


@gl.jit
def as_matrix(buffer: "Shared") -> Shared:
    COLUMNS: tl.constexpr = buffer.shape[buffer.rank - 1]
    return buffer.reshape([buffer.numel // COLUMNS, COLUMNS])


@gl.jit
def chunk_of(slab: tl.tensor, INDEX: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """WIDTH columns of a slab, from INDEX · WIDTH on. No data moves."""
    if slab.shape[1] == WIDTH:
        return gl.convert_layout(slab, gl.MmaLayout([3, 0], [4, 1], [16, WIDTH, 16]), assert_trivial=True)
    else:
        HALF: tl.constexpr = slab.shape[1] // 2
        left, right = tl.split(slab.reshape([SLAB, 2, HALF]).permute((0, 2, 1)))
        if INDEX * WIDTH < HALF:
            return chunk_of(left, INDEX, WIDTH)
        else:
            return chunk_of(right, INDEX - HALF // WIDTH, WIDTH)


@gl.jit
def store_chunk(
    values: tl.tensor,
    descriptor: "Descriptor",
    box: list,
    staging: "Shared",
    stored: tl.tensor,
    ADD: tl.constexpr = False,
) -> tl.tensor:
    """Through the next of the `staging` buffers, which have served `stored` stores so far. Returns their new number."""
    COUNT: tl.constexpr = staging.shape[0]
    buffer = staging.index(stored % COUNT)
    gl.tma_store_wait(COUNT - 1)
    gl.sync()
    as_matrix(buffer).store(values)
    publish()
    if ADD:
        gl.tma_add(descriptor, box, buffer)
    else:
        gl.tma_store(descriptor, box, buffer)
    return stored + 1


@gl.jit
def publish() -> None:
    """Let TMA see what this group's threads have written to shared memory."""
    gl.fence()
    gl.sync()


@gl.jit
def count_own(tiles: tl.tensor) -> tl.tensor:
    return tl.cdiv(tiles - tl.program_id(0), tl.num_programs(0))


@gl.jit
def own_tile(index: tl.tensor) -> tl.tensor:
    """The number, among all tiles, of this program's `index`-th."""
    return index * tl.num_programs(0) + tl.program_id(0)


@gl.jit
def in_bands(tile: tl.tensor, down: tl.tensor, across: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A tile's row and column in a grid, in an order in which neighbouring programs share their operands in L2."""
    first = tile // (BAND * across) * BAND
    height = tl.minimum(down - first, BAND)
    within = tile % (BAND * across)
    return first + within % height, within // height
