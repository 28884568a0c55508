"""Writing a parameter's initial values, whether it is a plain tensor or a shard of one."""

from torch import Tensor


def is_sharded(parameter: object) -> bool:
    """Whether it is a DTensor. That module is slow to import, and most layers never meet one."""
    return hasattr(parameter, "device_mesh")


def fill(parameter: Tensor, whole: Tensor) -> None:
    """Every rank has drawn the same `whole`, so no collective is needed."""
    if is_sharded(parameter):
        from torch.distributed.tensor import distribute_tensor

        layout = parameter.device_mesh, parameter.placements  # type: ignore[attr-defined]
        whole = distribute_tensor(whole.to(parameter.device, parameter.dtype), *layout, src_data_rank=None)
    parameter.copy_(whole)
