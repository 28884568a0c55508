"""Giving all ranks the same initial weights: drawing from a common seed, and filling a parameter or its shard."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor


def draw_seed() -> int:
    """One number from the CPU generator, so ranks that were seeded alike get the same."""
    return int(torch.randint(2**31, (), device="cpu"))


def common_seed(group: dist.ProcessGroup | None) -> int:
    """The first rank's, however each has seeded itself. With no group, this rank's."""
    seed = [draw_seed()]
    if group is not None:
        dist.broadcast_object_list(seed, group=group, group_src=0)
    return seed[0]


def reseed(seed: int, device: torch.device) -> None:
    """For use inside `reseeded`, which puts the streams back."""
    for generator in _generators(device):
        generator.manual_seed(seed)


@contextmanager
def reseeded(seed: int, device: torch.device) -> Iterator[None]:
    """For the CPU's generator and that of `device`."""
    states = [(generator, generator.get_state()) for generator in _generators(device)]
    try:
        reseed(seed, device)
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


def _generators(device: torch.device) -> list[torch.Generator]:
    gpus = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *gpus]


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
