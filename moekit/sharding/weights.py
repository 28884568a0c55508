"""The weights that a sharded model starts with: rank 0's, or none yet if it was built on the meta device."""

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moekit.sharding.parameters import local, my_box
from moekit.sharding.plan import Plan
from moekit.torch_internals import non_persistent_buffers
from moekit.transformers_internals import INIT_WEIGHTS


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
