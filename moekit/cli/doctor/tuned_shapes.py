"""The check of the shapes in the tiles file, which also says on which kernels training runs each."""

import os
from types import ModuleType

import torch
from torch import Tensor

from moekit.cli.doctor.layer import NotRun, compare_with_exact, require
from moekit.kernels.experts import cpu as reference
from moekit.kernels.experts.activations import Activation
from moekit.kernels.experts.operands import Call, ExpertWeights, Needs
from moekit.kernels.experts.triton import tuned
from moekit.kernels.experts.triton.choice import choose_tiling
from moekit.kernels.permute import permutation

_EXPERTS = 2
_EVERYTHING = Needs(True, True, [True] * _EXPERTS, [True] * _EXPERTS, False, False)


def match_float64(device: torch.device) -> str:
    require("triton", device)
    here = tuned.Key.on(device, torch.bfloat16, 0, 0, False, 0)
    keys = [key for key in tuned.read_once(tuned.path()) if (key.card, key.triton) == (here.card, here.triton)]
    if not keys:
        raise NotRun("nothing is tuned for this card and Triton, so the portable kernels run every call")
    # These import Triton, which decides as it loads whether to interpret.
    from moekit.kernels.experts.triton import passes
    from moekit.kernels.launch import compiling_in_parallel

    with compiling_in_parallel(len(os.sched_getaffinity(0))):
        for key in keys:
            _step(passes, _call(key, getattr(torch, key.dtype), device))
    return "; ".join(_check(passes, key, device) for key in keys)


def _step(backend: ModuleType, call: Call) -> list[Tensor]:
    y, z = backend.forward(call, keep_z=True)
    return [y, *backend.backward(call, z, call.x.flip(0), _EVERYTHING)[:4]]


def _check(passes: ModuleType, key: tuned.Key, device: torch.device) -> str:
    dtype = getattr(torch, key.dtype)
    call = _call(key, dtype, device)
    exact = call._replace(
        x=call.x.double(),
        weights=call.weights.double(),
        experts=ExpertWeights(*(torch.stack(list(each)).double() for each in call.experts[:2])),
    )
    shape = f"{key.dtype} {key.hidden_size}×{key.expert_size}, {key.rows_per_expert} rows"
    compare_with_exact(f"the experts of {shape}", _step(passes, call), _step(reference, exact), dtype)
    on_hopper = choose_tiling(call, _EVERYTHING).on_hopper()
    if len(on_hopper) in (0, 6):
        return f"{shape}: {'Hopper' if on_hopper else 'portable'} kernels"
    return f"{shape}: Hopper kernels for {', '.join(on_hopper)}, and portable ones for the rest"


def _call(key: tuned.Key, dtype: torch.dtype, device: torch.device) -> Call:
    """With a tensor for each expert, as under Megatron."""
    torch.manual_seed(0)
    shapes = [(key.expert_size * (1 + key.gated), key.hidden_size), (key.hidden_size, key.expert_size)]
    matrices = [list((torch.randn(_EXPERTS, *shape, device=device) * shape[1] ** -0.5).to(dtype)) for shape in shapes]
    ids = torch.randint(_EXPERTS, (key.rows_per_expert, _EXPERTS), device=device)
    return Call(
        torch.randn(len(ids), key.hidden_size, device=device).to(dtype),
        torch.rand(ids.shape, device=device),
        ExpertWeights(*matrices),
        permutation.sort_in_torch(ids, _EXPERTS, ids.numel()),
        Activation("silu" if key.gated else "gelu", key.gated),
    )
