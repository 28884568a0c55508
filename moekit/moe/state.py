"""With `ep_group`, the state dicts of a model and of its optimizer hold the experts as DTensors of all E.

`torch.distributed.checkpoint` would take plain tensors of one name for copies, and store one rank's. The parameters
themselves stay plain, since foreach and fused optimizers cannot mix the two kinds.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial, wraps
from itertools import chain
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint import state_dict_saver
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.optim import Optimizer

from moekit.distributed.copying import SharesGroups
from moekit.distributed.stacks import as_whole, is_whole, own_part
from moekit.moe.experts import Experts
from moekit.moe.peers import spread_parameters
from moekit.torch_internals import SAVE_STATE_DICT, tree_leaves, tree_map_only


def distributed_state_dict(model: nn.Module) -> dict[str, Any]:
    """`model.state_dict()` without wrappers' prefixes in its names. It refuses Megatron's models."""
    for name, module in model.named_modules():
        if isinstance(module, Experts) and hasattr(module, "sharded_state_dict") and module.placement.num_ranks > 1:
            raise ValueError(f"{name} is part of a Megatron model. Use that model's sharded_state_dict.")
    return get_model_state_dict(model)


def add_state_hooks(layer: Any, group: ProcessGroup) -> None:
    """The layer's own hooks are for what a wrapper, such as PEFT's, keeps beside the experts."""
    for module, path in ((layer.experts, ""), (layer, "experts.")):
        hooks = _ModuleHooks(group, path)
        module.register_state_dict_post_hook(partial(_ModuleHooks.after_saving, hooks))
        module.register_load_state_dict_pre_hook(partial(_ModuleHooks.before_loading, hooks))
    _hook_optimizers()
    _refuse_partial_saves()


class _ModuleHooks(SharesGroups):
    def __init__(self, group: ProcessGroup, path: str) -> None:
        self.group = group
        self.path = path  # from the module to the experts

    def after_saving(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        for name, value in state.items():
            is_variable = isinstance(value, nn.Parameter)  # which `keep_vars` asks for
            if name.startswith(prefix + self.path) and isinstance(value, Tensor) and not is_variable:
                state[name] = as_whole(value, self.group)

    def before_loading(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        experts = module.get_submodule(self.path.rstrip("."))
        start = prefix + self.path
        variables = experts.state_dict(prefix=start, keep_vars=True) | dict(experts.named_buffers(start.rstrip(".")))
        for name, variable in variables.items():
            if isinstance(variable, Tensor) and isinstance(state.get(name), Tensor):
                state[name] = own_part(state[name], variable, self.group, name)


@cache
def _hook_optimizers() -> None:
    """torch has these hooks for each optimizer, but none that tells of a new one. They touch only experts' state."""

    def with_hooks(method: Callable) -> Callable:
        @wraps(method)
        def call(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            with (
                optimizer.register_state_dict_post_hook(partial(_convert_state, _moment_as_whole), prepend=True),
                optimizer.register_load_state_dict_pre_hook(partial(_convert_state, _own_moment)),
            ):
                return method(optimizer, *args, **kwargs)

        return call

    for name in ("state_dict", "load_state_dict"):
        setattr(Optimizer, name, with_hooks(getattr(Optimizer, name)))


@cache
def _refuse_partial_saves() -> None:
    """A lone rank's `dcp.save` would store only its own experts, and a later load would not notice."""
    save = getattr(state_dict_saver, SAVE_STATE_DICT)

    @wraps(save)
    def checked(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(save).bind(*args, **kwargs).arguments
        for experts in filter(is_whole, tree_leaves(given["state_dict"])):
            group = given.get("process_group") or dist.group.WORLD
            savers = [dist.get_rank()] if given.get("no_dist") else dist.get_process_group_ranks(group)
            if missing := set(dist.get_process_group_ranks(experts.device_mesh.get_group(0))) - set(savers):
                raise ValueError(
                    f"This save would lose the experts of ranks {sorted(missing)} of ep_group. Save on all ranks, "
                    "or gather the experts first with StateDictOptions(full_state_dict=True)."
                )
        return save(*args, **kwargs)

    setattr(state_dict_saver, SAVE_STATE_DICT, checked)


def _convert_state(convert: Callable, optimizer: Optimizer, packed: dict[str, Any]) -> dict[str, Any] | None:
    groups = spread_parameters()
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    if not any(each in groups for each in parameters):
        return None
    state = dict(packed["state"])
    ids = chain.from_iterable(group["params"] for group in packed["param_groups"])
    for id_, parameter in zip(ids, parameters, strict=False):  # if they differ in number, torch says so
        if parameter in groups and id_ in state:
            state[id_] = {
                key: tree_map_only(Tensor, partial(convert, key, parameter, groups[parameter]), value)
                for key, value in state[id_].items()
            }
    return packed | {"state": state}


def _moment_as_whole(key: str, parameter: Tensor, group: ProcessGroup, value: Tensor) -> Tensor:
    is_counter = not value.ndim and (parameter.ndim or key == "step")  # which all ranks have alike
    return value if is_counter else as_whole(value, group)


def _own_moment(key: str, parameter: Tensor, group: ProcessGroup, value: Tensor) -> Tensor:
    return own_part(value, parameter, group, f"The optimizer's {key}")
