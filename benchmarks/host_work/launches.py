"""What each GEMM costs the host on the portable kernels and on Hopper's. It fails unless Hopper's cost less in all.

Triton compiles for an H100 and runs its whole launcher. Only the CUDA driver is a stand-in, which is libcuda.c.
"""

import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver

from moekit.cli.bench.workloads import Workload
from moekit.cli.tune.problem import Problem
from moekit.kernels.triton import tiles
from moekit.kernels.triton.candidates import hopper_tiling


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


def main() -> None:
    problem = small_problem()
    tilings = (tiles.default_tiling(90, torch.bfloat16, 1000), hopper_tiling(pingpong=True))
    totals = [0.0, 0.0]
    print("| GEMM | Portable, µs | Hopper, µs |\n|---|---|---|")
    for name in tiles.Tiling._fields:
        gemms = [problem.gemm(name, tiling) for tiling in tilings]
        turns = [[timeit.timeit(gemm, number=100) * 1e4 for gemm in gemms] for _ in range(31)]
        times = [statistics.median(each) for each in zip(*turns, strict=True)]
        totals = [total + time for total, time in zip(totals, times, strict=True)]
        print(f"| {name} | {times[0]:.1f} | {times[1]:.1f} |")
    print(f"| all | {totals[0]:.1f} | {totals[1]:.1f} |")
    if totals[1] >= totals[0]:
        sys.exit("error: Missed: Hopper's kernels cost the host more than the portable ones.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="moekit-") as scratch:
        use_idle_driver(scratch)
        main()
