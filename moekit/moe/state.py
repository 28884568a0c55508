"""A model's state for `torch.distributed.checkpoint`, which takes plain tensors of one name for copies."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from moekit.distributed.agreement import from_group
from moekit.moe.experts import Experts
from moekit.moe.layer import MoELayer


def distributed_state_dict(model: nn.Module) -> dict[str, Any]:
    """`model.state_dict()`, in which the experts of each `ep_group` are one DTensor of all E. All ranks must call it.

    It shares the model's memory. So `dcp.load` into it loads the model, from a checkpoint of any number of ranks.
    """
    groups: dict[nn.Module, ProcessGroup] = {}
    for name, module in model.named_modules():
        if isinstance(module, MoELayer) and module.experts.peers:
            groups[module.experts] = module.token_dispatcher.group  # type: ignore[assignment]
        elif isinstance(module, Experts) and hasattr(module, "sharded_state_dict") and module.placement.num_ranks > 1:
            raise ValueError(f"{name} is part of a Megatron model. Use that model's sharded_state_dict.")

    def spread_all(experts: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
        for name in [name for name in state if name.startswith(prefix)]:
            if name.rpartition(".")[2] not in ("weight1", "weight2", "bias1", "bias2", "original"):
                raise ValueError(f"{name} is not moekit's, so nothing says whether it is stacked over the experts.")
            state[name] = _spread(state[name], groups[experts])

    handles = [experts.register_state_dict_post_hook(spread_all) for experts in groups]
    try:
        return get_model_state_dict(model)  # which also takes wrappers' prefixes out of the names
    finally:
        for handle in handles:
            handle.remove()


def _spread(own: Tensor, group: ProcessGroup) -> DTensor:
    """This rank's experts [E_local, ...], which FSDP2 may have sharded further, as a part of [E, ...]."""
    device = own.device.type
    shape = torch.Size((len(own) * group.size(), *own.shape[1:]))
    layout: dict[str, Any] = {"shape": shape, "stride": torch.empty(shape, device="meta").stride()}
    if not isinstance(own, DTensor):
        return DTensor.from_local(own, DeviceMesh.from_group(group, device), [Shard(0)], **layout)
    ranks = torch.tensor(from_group(own.device_mesh.mesh.tolist(), group), device="cpu")
    mesh = DeviceMesh(device, ranks, _init_backend=False, _rank=dist.get_rank())  # a checkpoint needs only its places
    return DTensor.from_local(own.to_local(), mesh, [Shard(0), *own.placements], **layout)
