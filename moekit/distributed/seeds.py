"""Drawing from a seed of one's own, and leaving the user's random streams where they were."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
import torch.distributed as dist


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


def draws_as_now(device: torch.device) -> Callable[[], AbstractContextManager]:
    """Gives a context in which the streams are where they are now, for a recompute."""
    states = [(generator, generator.get_state()) for generator in _generators(device)]

    @contextmanager
    def replaying() -> Iterator[None]:
        with reseeded(0, device):
            for generator, state in states:
                generator.set_state(state)
            yield

    return replaying


def _generators(device: torch.device) -> list[torch.Generator]:
    gpus = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *gpus]
