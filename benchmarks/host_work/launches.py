"""What the experts' forward and backward cost the host, on the portable kernels and on Hopper's.

It fails unless both, with their cached launches, cost less than the portable ones do through Triton's JIT.
Triton compiles for an H100 and runs its whole launcher. Only the CUDA driver is a stand-in, which is libcuda.c.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver

from moekit.cli.bench.workloads import Workload
from moekit.cli.tune.problem import Problem
from moekit.kernels import backends
from moekit.kernels.experts import op
from moekit.kernels.experts.activations import Activation
from moekit.kernels.experts.operands import Call, ExpertWeights, Needs
from moekit.kernels.experts.triton import down_backward, gemm, plan, tiles, tuned, weight_gradient
from moekit.kernels.experts.triton.choice import choose_tiling
from moekit.kernels.experts.triton.hopper import gl
from moekit.kernels.experts.triton.tiles import hopper_tiling
from moekit.kernels.launch import launch, launch_through_jit
from moekit.kernels.permute import owners_triton, permutation_triton
from moekit.kernels.permute.permutation import sort_in_torch

PORTABLE = tiles.default_tiling(90, torch.bfloat16, 1000)


def use_idle_driver(folder: str) -> ctypes.CDLL:
    """Triton's C refers to more of the driver than it calls, so those names are bound lazily."""
    library = Path(folder, "libcuda.so.1")
    build = ["gcc", "-shared", "-fPIC", "-O2", f"-Wl,-soname,{library.name}", f"-I{driver.include_dirs[0]}"]
    subprocess.run([*build, Path(__file__).with_name("libcuda.c"), "-o", library], check=True)
    loaded = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    triton.knobs.nvidia.libcuda_path = folder
    sys.setdlopenflags(os.RTLD_LAZY)
    active = driver.CudaDriver()
    active.get_current_device = lambda: 0
    active.get_current_stream = lambda device: 0
    active.get_current_target = lambda: GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(active)
    tiles.architecture = tuned.architecture = lambda device: 90  # or the stored tiles would not be on offer
    return loaded


def small_problem(tokens: int = 64) -> Problem:
    """Wide enough that no gradient is cut into parts. With the k of the machine-code tests, it shares their kernels."""
    return Problem(Workload("small", tokens, 512, 256, 10, 8, "bf16"), True, torch.device("cpu"))


@contextmanager
def launching_with(launcher: Callable) -> Iterator[None]:
    with ExitStack() as patches:
        for module in (plan, gemm, down_backward, weight_gradient, gl, owners_triton, permutation_triton):
            patches.enter_context(patch.object(module, "launch", launcher))
        yield


def make_step(tiling: tiles.Tiling) -> Callable[[], None]:
    """128 experts with a tensor each, whose gradients are added to `main_grad`. These tiles are the tuned ones."""
    experts, width, tokens, k = 128, 64, 1024, 8
    stacks = [torch.empty(experts, rows, width, dtype=torch.bfloat16) for rows in (2 * width, width)]
    x = torch.empty(tokens, width, dtype=torch.bfloat16)
    order = sort_in_torch(torch.zeros(tokens, k, dtype=torch.int64), experts, tokens * k)
    call = Call(x, torch.empty(tokens, k), ExpertWeights(*map(list, stacks)), order, Activation("silu", True))
    needs = Needs(True, True, [True] * experts, [True] * experts, False, False, *(list(w.float()) for w in stacks))
    key = tuned.Key.on(x.device, x.dtype, width, width, True, tokens * k // experts)
    tuned.path().write_text(tuned.as_text({key: tuned.Entry(tiling, PORTABLE)}))
    backends.forget_choices()
    assert choose_tiling(call, needs) == tiling

    def step() -> None:
        y, z = op.forward(call, "triton", keep_z=True)
        op.backward(call, z, y, needs, "triton")

    return step


def microseconds(tiling: tiles.Tiling, launcher: Callable) -> float:
    step = make_step(tiling)
    with launching_with(launcher):
        return min(timeit.repeat(step, timer=time.process_time, number=5, repeat=10)) / 5 * 1e6


def main() -> None:
    ways = ((PORTABLE, launch_through_jit), (PORTABLE, launch), (hopper_tiling(pingpong=True), launch))
    turns = [[microseconds(*way) for way in ways] for _ in range(15)]
    through_jit, *cached = (min(each) for each in zip(*turns, strict=True))
    print("| Portable, through Triton's JIT | Portable | Hopper |\n|---|---|---|")
    print(f"| {' | '.join(f'{each:.0f} µs' for each in (through_jit, *cached))} |")
    if max(cached) >= through_jit:
        sys.exit("error: Missed: cached launches cost the host more than Triton's own.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="moekit-") as scratch:
        use_idle_driver(scratch)
        os.environ[tuned.PATH_VARIABLE] = f"{scratch}/tiles.json"
        backends.why_no_triton = lambda device: None
        main()
