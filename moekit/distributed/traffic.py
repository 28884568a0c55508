"""The bytes that a rank sends to other ranks. They are counted on the host, from sizes that it knows anyway."""

from collections.abc import Callable

import torch
from torch import Tensor


class ByteCounter:
    """It only grows, so that several readers can each keep their own place."""

    def __init__(self) -> None:
        self._on_host = 0
        self._on_device: Tensor | None = None

    @property
    def total(self) -> int:
        return self._on_host + (0 if self._on_device is None else int(self._on_device))

    def move_to(self, device: torch.device) -> None:
        """From now on the device counts, and so does a CUDA graph's replay."""
        if self._on_device is None or self._on_device.device != device:
            self._on_host = self.total
            with torch.inference_mode(False):
                self._on_device = torch.zeros((), dtype=torch.int64, device=device)

    def add_rows(self, num_rows: int, like: Tensor) -> None:
        """Count `num_rows` rows such as those of `like` [:, ...]."""
        if torch.compiler.is_compiling():  # a graph would hold on to the total, and be compiled again for the next
            return torch.compiler.disable(self.add_rows)(num_rows, like)
        size = num_rows * like.shape[1:].numel() * like.itemsize
        if self._on_device is None:
            self._on_host += size
        else:
            self._on_device.add_(size)


class Traffic:
    """One layer's. A call's backward pass and recompute go to the same counter as the call."""

    def __init__(self) -> None:
        self.in_training = ByteCounter()
        self.in_evaluation = ByteCounter()
        self.is_warming_up: Callable[[], bool] | None = None  # for a CUDA graph. Such a call counts nowhere
        self._popped = 0

    def counter(self, training: bool) -> ByteCounter:
        if self.is_warming_up is not None and self.is_warming_up():
            return ByteCounter()
        return self.in_training if training else self.in_evaluation

    def move_to(self, device: torch.device) -> None:
        self.in_training.move_to(device)
        self.in_evaluation.move_to(device)

    def pop(self) -> int:
        """The bytes since the last call."""
        new = self.in_training.total + self.in_evaluation.total - self._popped
        self._popped += new
        return new
