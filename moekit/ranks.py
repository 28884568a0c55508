"""Work that one rank does for all."""

from collections.abc import Callable

import torch.distributed as dist


def on_first_rank(work: Callable[[], object]) -> None:
    """Rank 0 works, and the others wait. If it fails all raise, so nobody goes on in the belief that it is done."""
    told: list[str | None] = [None]
    try:
        if dist.get_rank() == 0:
            work()
    except Exception as error:
        told = [f"Rank 0 failed: {error}"]
        raise
    finally:
        dist.broadcast_object_list(told, src=0)
    if told[0]:
        raise RuntimeError(told[0])
