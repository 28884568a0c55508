"""What each GEMM costs the host on the portable kernels and on Hopper's.

It fails unless both, with their cached launches, cost less in all than the portable ones do through Triton's JIT.
Triton compiles for an H100 and runs its whole launcher. Only the CUDA driver is a stand-in, which is libcuda.c.
"""

import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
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
from moekit.kernels.experts.triton import down_backward, plan, tiles, weight_gradient
from moekit.kernels.experts.triton.hopper import gl
from moekit.kernels.experts.triton.tiles import hopper_tiling
from moekit.kernels.launch import launch, launch_through_jit
from moekit.kernels.permute import owners_triton, permutation_triton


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
    return loaded


def small_problem(tokens: int = 64) -> Problem:
    """Wide enough that no expert's gradient is cut into parts."""
    return Problem(Workload("small", tokens, 512, 256, 4, 2, "bf16"), True, torch.device("cpu"))


@contextmanager
def launching_with(launcher: Callable) -> Iterator[None]:
    with ExitStack() as patches:
        for module in (plan, down_backward, weight_gradient, gl, owners_triton, permutation_triton):
            patches.enter_context(patch.object(module, "launch", launcher))
        yield


def microseconds(gemm: Callable, launcher: Callable) -> float:
    with launching_with(launcher):
        return timeit.timeit(gemm, number=100) * 1e4


def main() -> None:
    problem = small_problem()
    portable = tiles.default_tiling(90, torch.bfloat16, 1000)
    ways = ((portable, launch_through_jit), (portable, launch), (hopper_tiling(pingpong=True), launch))
    totals = [0.0] * len(ways)
    print("| GEMM | Portable through the JIT, µs | Portable, µs | Hopper, µs |\n|---|---|---|---|")
    for name in tiles.Tiling._fields:
        gemms = [(problem.gemm(name, tiling), launcher) for tiling, launcher in ways]
        turns = [[microseconds(*each) for each in gemms] for _ in range(31)]
        times = [statistics.median(each) for each in zip(*turns, strict=True)]
        totals = [total + time for total, time in zip(totals, times, strict=True)]
        print(f"| {name} | {' | '.join(f'{time:.1f}' for time in times)} |")
    print(f"| all | {' | '.join(f'{total:.1f}' for total in totals)} |")
    if max(totals[1:]) >= totals[0]:
        sys.exit("error: Missed: cached launches cost the host more than Triton's own.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="moekit-") as scratch:
        use_idle_driver(scratch)
        main()
