"""A cached launch has to give the CUDA driver the same bytes as one through Triton's JIT. This fails if it does not."""

import ctypes
import dataclasses
import re
import tempfile
import weakref
from pathlib import Path
from unittest.mock import patch

import torch
import triton

from benchmarks.host_work.launches import launching_with, small_problem, use_idle_driver
from moekit.distributed.placement import ExpertPlacement
from moekit.kernels import launch
from moekit.kernels.experts.triton.tiles import default_tiling, hopper_tiling
from moekit.kernels.permute import owners_triton, permutation_triton

sizes, received, compared = {}, [], []


def note_parameters(module, function, name, files, *_):
    ptx = Path(files[f"{name}.ptx"]).read_text()
    declared = re.findall(r"\.param [^,\n]*?\.[bus](\d+)[^,\n]*_param_\d+(?:\[(\d+)\])?", ptx[: ptx.index(".reqntid")])
    sizes[function] = [int(bits) // 8 * int(count or 1) for bits, count in declared]


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint, ctypes.POINTER(ctypes.c_void_p))
def on_launch(function, programs, parameters):
    received.append((function, programs, [ctypes.string_at(parameters[i], n) for i, n in enumerate(sizes[function])]))


def without_its_encoding(argument):
    """A copy of a descriptor has only Triton's own fields."""
    return dataclasses.replace(argument) if hasattr(argument, "encoded") else argument


def launch_both_ways(kernel, programs, *arguments, **options):
    cached_launch(kernel, programs, *arguments, **options)
    through_jit(kernel, programs, *map(without_its_encoding, arguments), **options)
    assert received[-2] == received[-1], received[-2:]
    if kernel.is_gluon():
        assert sum(len(each) == 128 for each in received[-1][2]) >= 2, "descriptors are missing"
    compared.append(kernel)


def run_gemms(tokens):
    problem = small_problem(tokens)
    for tiling in (hopper_tiling(pingpong=True), default_tiling(90, torch.bfloat16, 1)):
        for name in ("up", "dx", "dw2"):
            problem.gemm(name, tiling)()
    return weakref.ref(problem.z)


def run_near_misses():
    """Each differs from one before it in only one thing that Triton specialises on."""
    flat, index = torch.empty(200), torch.zeros(2, 2, dtype=torch.int32)
    for rows in (flat[:32], flat[1:33], flat[:32].half(), flat[:34], flat[:36], flat[:64]):
        permutation_triton.sum_rows(rows.view(2, -1), index)
    permutation_triton.sum_rows(flat[:32].view(2, -1), index[:, :1])
    for k in (2, 3):
        owners_triton.split_routes(torch.empty(4, 2 * k), ExpertPlacement(4))


cached_launch, through_jit = launch.launch, launch.launch_through_jit
with tempfile.TemporaryDirectory() as folder, launching_with(launch_both_ways):
    ctypes.c_void_p.in_dll(use_idle_driver(folder), "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value
    triton.knobs.runtime.kernel_load_end_hook.add(note_parameters)
    for tokens, is_new in ((64, True), (64, False), (61, False)):
        with patch.object(launch, "launch_through_jit", wraps=through_jit) as jit:
            z = run_gemms(tokens)
            run_near_misses()
        assert jit.called == is_new, jit.call_args_list
        jit.reset_mock()
        assert z() is None, "a cache keeps a tensor alive"
    print(len(compared))
