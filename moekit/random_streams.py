"""Drawing from a seed of one's own, and leaving the user's random streams where they were."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def draw_seed() -> int:
    """One number from the CPU generator, so ranks that were seeded alike get the same."""
    return int(torch.randint(2**31, (), device="cpu"))


@contextmanager
def reseeded(seed: int, device: torch.device) -> Iterator[None]:
    """For the CPU's generator and that of `device`."""
    gpus = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    states = [(generator, generator.get_state()) for generator in (torch.default_generator, *gpus)]
    try:
        for generator, _ in states:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
