"""The experts' two passes, with no autograd: sort the routes by expert, and hand them to a back end."""

from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moekit.kernels import backends
from moekit.kernels import permutation as in_torch
from moekit.kernels.activations import Activation
from moekit.kernels.eager import without_autocast
from moekit.kernels.low_rank import Adapters
from moekit.kernels.operands import Call, ExpertWeights, Gradients, Needs
from moekit.kernels.permutation import Permutation, check_ids

Backlog = deque[Any]  # the call that finishes each backward pass so far, oldest first


class Settings(NamedTuple):
    activation: Activation
    backend: str
    num_rows: int  # of Z: at least the number of ids that are not -1
    keep_z: bool  # whether backward may follow
    into_main_grad: bool = False  # add the weights' gradients straight to Megatron's buffers, if they have any
    backlog: Backlog | None = None  # leave the weights' gradients here, to be finished after backward
    adapters: Adapters | None = None
    turn: int | None = None  # without a backlog: compute the weights' gradients at this place in autograd's order


def forward(
    x: Tensor, expert_ids: Tensor, weights: Tensor, experts: ExpertWeights, settings: Settings
) -> tuple[Tensor, Tensor, Permutation]:
    """`x` [T, H], `expert_ids` and `weights` [T, k] -> y [T, H], and then what backward needs, from any back end."""
    num_experts = len(experts.weight1)
    sorter = backends.for_sorting(settings.backend, expert_ids)
    if expert_ids.is_cpu or sorter is in_torch:  # Triton's sort checks them on the way
        check_ids(expert_ids, num_experts, settings.num_rows)
    permutation = sorter.sort_slots(expert_ids, num_experts, settings.num_rows)
    call = Call(x, weights, experts, permutation, settings.activation, settings.adapters)
    with without_autocast(x):
        y, z = backends.for_experts(settings.backend, call, settings.keep_z).forward(call, settings.keep_z)
    return y, z, permutation


def backward(call: Call, z: Tensor, dy: Tensor, needs: Needs, backend: str) -> Gradients:
    with without_autocast(call.x), torch.no_grad():
        return backends.for_experts(backend, call, keep_z=True, needs=needs).backward(call, z, dy, needs)
