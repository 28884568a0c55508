"""The check of the shapes in the tiles file, which also says on which kernels training runs each.

This module imports Triton, which decides as it loads whether to interpret.
"""

import os
from types import ModuleType

import torch
from torch import Tensor

from moekit.cli.bench.problem import DTYPES
from moekit.cli.bench.workloads import Workload
from moekit.cli.doctor.layer import NotRun, compare_with_exact
from moekit.cli.tune.problem import Problem
from moekit.kernels.experts import cpu as reference
from moekit.kernels.experts.operands import Call, ExpertWeights, Needs
from moekit.kernels.experts.triton import passes, tuned
from moekit.kernels.experts.triton.choice import choose_tiling
from moekit.kernels.launch import compiling_in_parallel

_EXPERTS = 2
_EVERYTHING = Needs(True, True, [True] * _EXPERTS, [True] * _EXPERTS, False, False)


def match_float64(device: torch.device) -> str:
    here = tuned.Key.on(device, torch.bfloat16, 0, 0, False, 0)
    keys = [key for key in tuned.read_once(tuned.path()) if (key.card, key.triton) == (here.card, here.triton)]
    if not keys:
        raise NotRun("nothing is tuned for this card and Triton, so the portable kernels run every call")
    with compiling_in_parallel(len(os.sched_getaffinity(0))):
        for key in keys:
            _step(passes, _call(key, device))
    return "; ".join(_check(key, device) for key in keys)


def _step(backend: ModuleType, call: Call) -> list[Tensor]:
    y, z = backend.forward(call, keep_z=True)
    return [y, *backend.backward(call, z, call.x.flip(0), _EVERYTHING)[:4]]


def _check(key: tuned.Key, device: torch.device) -> str:
    call = _call(key, device)
    exact = call._replace(
        x=call.x.double(),
        weights=call.weights.double(),
        experts=ExpertWeights(*(torch.stack(list(each)).double() for each in call.experts[:2])),
    )
    shape = f"{key.dtype} {key.hidden_size}×{key.expert_size}, {key.rows_per_expert} rows"
    compare_with_exact(f"the experts of {shape}", _step(passes, call), _step(reference, exact), call.x.dtype)
    on_hopper = choose_tiling(call, _EVERYTHING).on_hopper()
    if len(on_hopper) in (0, 6):
        return f"{shape}: {'Hopper' if on_hopper else 'portable'} kernels"
    return f"{shape}: Hopper kernels for {', '.join(on_hopper)}, and portable ones for the rest"


def _call(key: tuned.Key, device: torch.device) -> Call:
    """The tuner's, but with a tensor for each expert, as under Megatron."""
    (dtype,) = (name for name, each in DTYPES.items() if each == getattr(torch, key.dtype))
    workload = Workload("tuned", key.rows_per_expert, key.hidden_size, key.expert_size, _EXPERTS, _EXPERTS, dtype)
    call = Problem(workload, key.gated, device).call
    return call._replace(experts=ExpertWeights(list(call.experts.weight1), list(call.experts.weight2)))
