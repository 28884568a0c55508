"""A model's output, put together from the ranks that have its parts."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from moekit.moe.shares import all_shares
from moekit.torch_internals import tree_map_only


def whole_over_tp(output: Any) -> Any:
    return tree_map_only(DTensor, DTensor.full_tensor, output)


def whole_over_data(output: Any, mesh: DeviceMesh, my_rows: int, all_rows: int) -> Any:
    return tree_map_only(Tensor, lambda each: all_shares(each[:my_rows], mesh, all_rows) if each.ndim else each, output)


def from_last_stage(output: Any, mesh: DeviceMesh, device: torch.device) -> Any:
    """The other stages pass None. Only the output's form is pickled, and its tensors go as they are."""
    if mesh.size() == 1:
        return output
    source: dict[str, Any] = {"group": mesh.get_group(), "group_src": mesh.size() - 1}
    form = [tree_map_only(Tensor, lambda each: each.to("meta"), output)]
    dist.broadcast_object_list(form, **source)

    def broadcast(tensor: Tensor) -> Tensor:
        tensor = tensor.new_empty(tensor.shape, device=device) if tensor.is_meta else tensor.contiguous()
        dist.broadcast(tensor, **source)
        return tensor

    return tree_map_only(Tensor, broadcast, form[0] if output is None else output)
