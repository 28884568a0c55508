"""Parameters are DTensors to optimizers, FSDP and checkpoints, and plain local tensors to the modules that use them.

They start with rank 0's values, or with none yet if the model was built on the meta device.
"""

import copy
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from moekit.checkpoint.model.tiled import Tiled
from moekit.moe.experts import Experts
from moekit.sharding.layout import Layout
from moekit.sharding.plan import Plan
from moekit.torch_internals import PARAMETERS, local_shape_and_offset, non_persistent_buffers
from moekit.transformers_internals import INIT_WEIGHTS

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


def skeleton_of(model: nn.Module) -> nn.Module:
    """A copy on the meta device, which keeps the whole model's names, shapes and ties."""
    same: dict[int, Any] = {id(each): torch.empty_like(each, device="meta") for each in model.buffers()}
    same |= {id(each): nn.Parameter(torch.empty_like(each, device="meta"), False) for each in model.parameters()}
    same |= {id(each): each for name in ("config", "generation_config") if (each := getattr(model, name, None))}
    return copy.deepcopy(model, same)


def first_names(model: nn.Module) -> dict[str, str]:
    """Each parameter's and buffer's name, and the name that stands for it: its own, unless it is tied."""
    seen: dict[Tensor, str] = {}
    return {name: seen.setdefault(tensor, name) for name, tensor in named_tensors(model).items()}


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])


def starting_values(model: Any, plan: Plan) -> dict[str, Tensor]:
    """Every tensor whole. On the meta device, those that files do not have are made here: buffers such as RoPE's
    frequencies, and a task's head."""
    values: dict[str, Tensor] = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    heads = {module for head in plan.heads if head is not plan.lm_head for module in head.modules()}
    for path, module in model.named_modules():
        unsaved = [name for name in non_persistent_buffers(module) if getattr(module, name) is not None]
        own = unsaved + [name for name, _ in module.named_parameters(recurse=False) if module in heads]
        if not (empty := [name for name in own if getattr(module, name).is_meta]):
            continue
        if not hasattr(model, INIT_WEIGHTS):
            raise ValueError(f"{path}.{empty[0]} is on the meta device, and is in no file that could fill it.")
        fresh = copy.deepcopy(module).to_empty(device="cpu")
        getattr(model, INIT_WEIGHTS)(fresh)
        values |= {f"{path}.{name}".lstrip("."): getattr(fresh, name) for name in empty}
    return values


@torch.no_grad()
def fill_from_first_rank(held: dict[str, Tensor], values: dict[str, Tensor], device: torch.device) -> set[str]:
    """As DistributedDataParallel does, so that it does not matter how ranks were seeded. Returns the names that rank 0
    has no values for. `values` is emptied on the way."""
    empty = [{name for name, value in values.items() if value.is_meta}]
    dist.broadcast_object_list(empty, src=0)
    for name in [name for name in values if name not in empty[0]]:
        value = values.pop(name)
        whole = value.to(device).contiguous() if dist.get_rank() == 0 else value.new_empty(value.shape, device=device)
        dist.broadcast(whole.detach(), src=0)
        if name in held:
            local(held[name]).copy_(whole[my_box(held[name])])
    return empty[0]
