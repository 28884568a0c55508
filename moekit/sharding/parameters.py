"""Parameters are DTensors to optimizers, FSDP and checkpoints, and plain local tensors to the modules that use them."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from moekit.checkpoint.model.tiled import Tiled
from moekit.moe.experts import Experts
from moekit.sharding.layout import Layout
from moekit.sharding.plan import Plan
from moekit.torch_internals import PARAMETERS, convert_tensors, local_shape_and_offset

Slot = tuple[nn.Module, str]  # where a parameter hangs


def slots_of(module: nn.Module, recurse: bool = True) -> list[Slot]:
    owners = module.modules() if recurse else [module]
    return [
        (owner, name) for owner in owners for name, value in getattr(owner, PARAMETERS).items() if value is not None
    ]


def distribute(model: nn.Module, plan: Plan, layout: Layout, split_dims: dict[Slot, int]) -> None:
    """Replace each parameter with a DTensor that has no memory yet. Tied ones stay one."""
    experts = {slot for each in plan.sparse for slot in slots_of(each.experts)}
    replacements: dict[Tensor | None, nn.Parameter] = {}
    for slot in slots_of(model):
        owner, name = slot
        if (old := getattr(owner, PARAMETERS)[name]) is not None and old not in replacements:
            mesh, dim = (layout.experts, 0) if slot in experts else (layout.tp, split_dims.get(slot))
            placement = Replicate() if dim is None or mesh.size() == 1 else Shard(dim)
            new = distribute_tensor(torch.empty_like(old, device="meta"), mesh, [placement], src_data_rank=None)
            replacements[old] = nn.Parameter(new, old.requires_grad)
        getattr(owner, PARAMETERS)[name] = replacements[old]


def wrap(module: nn.Module, outer: Callable[..., Any]) -> None:
    """Calls now go to `outer(forward, *args, **kwargs)`. Later wrappers, and all hooks, are outside it."""
    module.forward = update_wrapper(partial(outer, module.forward), module.forward)


def compute_locally(module: nn.Module, partial_gradients: Collection[Slot], whole: Collection[nn.Module]) -> None:
    """While a module runs, its parameters are this rank's tensors. For those in `whole` so are their children's.

    For the `partial_gradients` each `tp` rank sees only some tokens or heads, so backward sums over the ranks.
    """
    is_whole = module in whole or isinstance(module, nn.MultiheadAttention)  # which reads its child's weight
    if slots := slots_of(module, is_whole):
        was_wrapped = "forward" in vars(module)
        wrap(module, partial(with_local_tensors, {slot: slot in partial_gradients for slot in slots}))
        if isinstance(module, Experts) and not was_wrapped:  # so that they can still be replicated
            module.same_forward = module.forward
    if not is_whole:
        for child in module.children():
            compute_locally(child, partial_gradients, whole)


def with_local_tensors(is_partial: dict[Slot, bool], forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
    tensors = {
        (owner, name): (summing_gradients if is_summed else local)(getattr(owner, PARAMETERS)[name])
        for (owner, name), is_summed in is_partial.items()
    }
    return with_tensors(tensors, forward, *args, **kwargs)


def with_tensors(tensors: dict[Slot, Tensor], forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `forward` while `tensors` are in the parameters' places."""
    kept = {(owner, name): getattr(owner, PARAMETERS)[name] for owner, name in tensors}
    try:
        for (owner, name), tensor in tensors.items():
            getattr(owner, PARAMETERS)[name] = tensor
        return forward(*args, **kwargs)
    finally:
        for (owner, name), parameter in kept.items():
            getattr(owner, PARAMETERS)[name] = parameter


def summing_gradients(tensor: DTensor) -> Any:
    """The whole tensor, for work of which each rank does a part."""
    return tensor.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])


def local(tensor: Tensor) -> Any:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def shard_over_data(root: nn.Module, plan: Plan, layout: Layout) -> None:
    """FSDP, for each layer's experts over the ranks that hold the same ones, and for the rest over `dp` and `ep`."""
    held = set(root.modules())
    experts = [each.experts for each in plan.sparse if each.experts in held]

    def even_dim(parameter: nn.Parameter) -> Shard:
        """FSDP would pad a rank's few experts to a multiple of its size."""
        count, width, *_ = local(parameter).shape
        return Shard(int(count % layout.expert_data.size() != 0 and width % layout.expert_data.size() == 0))

    if layout.expert_data.size() > 1:
        for module in experts:
            fully_shard(module, mesh=layout.expert_data, shard_placement_fn=even_dim)
    if layout.data.size() > 1:
        apart = {parameter for module in experts for parameter in module.parameters()}
        for module in [*(layer for layer in plan.layers if layer in held), root]:
            fully_shard(module, mesh=layout.data, ignored_params=apart)


def allocate(root: nn.Module, device: torch.device) -> None:
    """Not `to_empty`, which would allocate a tied weight twice."""
    convert_tensors(
        root, lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device)
    )


def my_box(tensor: Tensor) -> tuple[slice, ...]:
    """Which part of the whole tensor this rank holds."""
    if not isinstance(tensor, DTensor):
        return tuple(slice(0, size) for size in tensor.shape)
    shape, offsets = local_shape_and_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return tuple(slice(offset, offset + size) for offset, size in zip(offsets, shape, strict=True))


def fill_share(tensor: Tensor, whole: Tiled) -> None:
    """Read this rank's part of a stored tensor, whose pieces may differ in dtype."""
    target = local(tensor)
    if target.numel():
        share = whole.box([each.start for each in my_box(tensor)], target.shape)
        target.copy_(replace(share, dtype=target.dtype).load())
