"""A rank's place among the others, and the few things that ranks tell each other between steps."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

Value = TypeVar("Value")


@dataclass(frozen=True)
class Rank:
    device: torch.device
    index: int = 0
    group: dist.ProcessGroup | None = None  # None if it is alone

    def gather(self, value: Value) -> list[Value]:
        """Every rank's `value`. No rank returns before all have called."""
        if self.group is None:
            return [value]
        values: list[Any] = [None] * self.group.size()
        dist.all_gather_object(values, value, group=self.group)
        return values

    def first_reason(self, reason: str | None) -> str | None:
        """That of the first rank that has one, so that all act alike."""
        return next(filter(None, self.gather(reason)), None)

    def finish_work(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def start_together(self) -> None:
        """Wait until every rank's device is idle."""
        self.finish_work()
        self.gather(None)


def join(index: int, size: int, device_type: str, store: Path) -> Rank:
    """Even a lone rank gets a process group, because Megatron needs one."""
    on_gpu = device_type == "cuda"
    device = torch.device("cuda", index) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo", store=dist.FileStore(str(store)), rank=index, world_size=size)
    return Rank(device, index, dist.group.WORLD if size > 1 else None)
