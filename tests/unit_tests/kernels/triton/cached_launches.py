"""A cached launch has to give the CUDA driver the same bytes as one through Triton's JIT. This fails if it does not."""

import ctypes
import re
import tempfile
import weakref
from pathlib import Path
from unittest.mock import patch

import triton

from benchmarks.host_work.launches import small_problem, use_idle_driver
from moekit.kernels.triton.candidates import hopper_tiling
from moekit.kernels.triton.hopper import gluon
from moekit.kernels.triton.portable import launch

sizes, received, compared = {}, [], []


def note_parameters(module, function, name, files, *_):
    ptx = Path(files[f"{name}.ptx"]).read_text()
    declared = re.findall(r"\.param [^,\n]*?\.[bus](\d+)[^,\n]*_param_\d+(?:\[(\d+)\])?", ptx[: ptx.index(".reqntid")])
    sizes[function] = [int(bits) // 8 * int(count or 1) for bits, count in declared]


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint, ctypes.POINTER(ctypes.c_void_p))
def on_launch(function, programs, parameters):
    received.append((function, programs, [ctypes.string_at(parameters[i], n) for i, n in enumerate(sizes[function])]))


def launch_both_ways(kernel, programs, *arguments, **options):
    cached_launch(kernel, programs, *arguments, **options)
    launch(kernel, programs, *arguments, **options)
    assert received[-2] == received[-1], received[-2:]
    assert sum(len(each) == 128 for each in received[-1][2]) >= 2, "descriptors are missing"
    compared.append(kernel)


cached_launch = gluon.launch
with tempfile.TemporaryDirectory() as folder, patch.object(gluon, "launch", launch_both_ways):
    ctypes.c_void_p.in_dll(use_idle_driver(folder), "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value
    triton.knobs.runtime.kernel_load_end_hook.add(note_parameters)
    for tokens, through_the_jit in ((64, 3), (64, 0), (61, 0)):
        problem = small_problem(tokens)
        with patch.object(gluon.portable, "launch", wraps=gluon.portable.launch) as jit:
            for name in ("up", "dx", "dw2"):
                problem.gemm(name, hopper_tiling(pingpong=True))()
        assert jit.call_count == through_the_jit
        z = weakref.ref(problem.z)
        jit.reset_mock()
        del problem
        assert z() is None, "a cache keeps a tensor alive"
    print(len(compared))
