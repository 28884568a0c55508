"""With `ep_group`, torch's `clip_grad_norm_` and `GradScaler` judge the gradients of all ranks' experts.

If each rank judged only its own, the ranks would scale or skip a step differently, and their routers would drift apart.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial, partialmethod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp import GradScaler
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grad
from torch.optim import Optimizer

from moekit.kernels.dtypes import working_dtype
from moekit.moe.peers import spread_layers, spread_parameters
from moekit.torch_internals import CLIP_GRADS, TOTAL_NORM, UNSCALE_GRADS, assert_async


@cache
def judge_all_experts() -> None:
    """The public `get_total_norm`, with which users add up the ranks' norms themselves, stays as it is."""
    setattr(clip_grad, TOTAL_NORM, partial(_total_norm, getattr(clip_grad, TOTAL_NORM)))
    setattr(clip_grad, CLIP_GRADS, partial(_clip, getattr(clip_grad, CLIP_GRADS)))
    torch.nn.utils.clip_grads_with_norm_ = _clip_with_given_norm
    setattr(GradScaler, UNSCALE_GRADS, partialmethod(_unscale, getattr(GradScaler, UNSCALE_GRADS)))


def _groups() -> dict[Tensor, ProcessGroup]:
    """For the layers' other parameters too, so that a rank whose experts are frozen takes part."""
    return spread_parameters() | {each: group for layer, group in spread_layers.items() for each in layer.parameters()}


def _unscale(scaler: GradScaler, unscale: Callable, optimizer: Optimizer, *args: Any) -> dict[torch.device, Tensor]:
    """Returns a flag for each device, which says whether a gradient has overflowed."""
    overflows = unscale(scaler, optimizer, *args)
    of_layers = _groups()
    parameters = (each for members in optimizer.param_groups for each in members["params"])
    for group in dict.fromkeys(of_layers[each] for each in parameters if each in of_layers):
        for flag in overflows.values():
            dist.all_reduce(flag, dist.ReduceOp.MAX, group)
    return overflows


def _total_norm(
    norm_of: Callable[..., Tensor],
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    gradients = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    of_layers = {each.grad: group for each, group in _groups().items()}
    by_group: dict[ProcessGroup, list[Tensor]] = {of_layers[each]: [] for each in gradients if each in of_layers}
    if not by_group:
        return norm_of(gradients, norm_type, error_if_nonfinite, *args, **kwargs)
    of_experts = {each.grad for each in spread_parameters()}
    others: list[Tensor] = []
    for each in gradients:
        (by_group[of_layers[each]] if each in of_experts else others).append(each)

    first = gradients[0]

    def plain_norm(members: list[Tensor]) -> Tensor:
        norms = (norm_of(alike, norm_type, False, *args, **kwargs) for alike in _by_mesh(members).values())
        return norm_of([_plain(each).to(first.device, torch.float64) for each in norms], norm_type).to(
            first.device, torch.float64
        )

    norms = [plain_norm(others)]
    for group, members in by_group.items():
        norms.append(norms[0].new_empty(group.size()))
        dist.all_gather_into_tensor(norms[-1], plain_norm(members)[None], group=group)
    total = norm_of(norms, norm_type, error_if_nonfinite).to(working_dtype(first.dtype))
    return DTensor.from_local(total, first.device_mesh) if isinstance(first, DTensor) else total


def _clip(
    clip: Callable[..., None], parameters: Tensor | Iterable[Tensor], max_norm: float, total_norm: Tensor, *args: Any
) -> None:
    """Under FSDP2 the experts are on another mesh than the rest, or on none, and torch cannot scale a mixture."""
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if _groups().keys().isdisjoint(parameters):
        return clip(parameters, max_norm, total_norm, *args)
    norm = _plain(total_norm)
    for mesh, alike in _by_mesh(parameters).items():
        clip(alike, max_norm, norm if mesh is None else DTensor.from_local(norm, mesh), *args)


def _clip_with_given_norm(
    parameters: Tensor | Iterable[Tensor], max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """The public `clip_grads_with_norm_`. Ranks that scale copies of a router have to bring the same norm."""
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    of_layers = _groups()
    of_experts = spread_parameters()
    copies = {of_layers[each]: each.device for each in parameters if each in of_layers and each not in of_experts}
    for group, device in copies.items():
        norm = _plain(total_norm).to(device, torch.float64).nan_to_num().reshape(1)
        norms = norm.new_empty(group.size())
        dist.all_gather_into_tensor(norms, norm, group=group)
        assert_async(
            (norms == norm).all(),
            "The ranks of ep_group clip with different norms, so their routers would drift apart. "
            "get_total_norm covers only one rank's experts: use clip_grad_norm_, which covers them all.",
        )
    getattr(clip_grad, CLIP_GRADS)(parameters, max_norm, total_norm, foreach)


def _by_mesh(tensors: list[Tensor]) -> dict[Any, list[Tensor]]:
    by_mesh: dict[Any, list[Tensor]] = {}
    for each in tensors:
        by_mesh.setdefault(getattr(each, "device_mesh", None), []).append(each)
    return by_mesh


def _plain(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
