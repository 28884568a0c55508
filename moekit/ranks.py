"""Work that may fail on some ranks. Then all raise, so that none waits, or goes on in the belief that it is done."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch.distributed as dist


@contextmanager
def on_every_rank() -> Iterator[None]:
    """For a block with no collectives in it."""
    told: list[str | None] = [None] * dist.get_world_size()
    failure = None
    try:
        yield
    except Exception as error:
        failure = f"Rank {dist.get_rank()} failed: {error}"
        raise
    finally:
        dist.all_gather_object(told, failure)
    if any(told):
        raise RuntimeError(next(filter(None, told)))


def on_first_rank(work: Callable[[], object]) -> None:
    """Rank 0 works, and the others wait."""
    with on_every_rank():
        if dist.get_rank() == 0:
            work()
