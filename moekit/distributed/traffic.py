"""The bytes that a rank sends to other ranks. They are counted on the host, from sizes that it knows anyway."""

import torch
from torch import Tensor


class ByteCounter:
    """It only grows, so that several readers can each keep their own place."""

    def __init__(self) -> None:
        self.total = 0

    def add_rows(self, num_rows: int, like: Tensor) -> None:
        """Count `num_rows` rows such as those of `like` [:, ...]."""
        if torch.compiler.is_compiling():  # a graph would hold on to the total, and be compiled again for the next
            torch.compiler.disable(self.add_rows)(num_rows, like)
        else:
            self.total += num_rows * like.shape[1:].numel() * like.itemsize


class Traffic:
    """One layer's. A call's backward pass and recompute go to the same counter as the call."""

    def __init__(self) -> None:
        self.in_training = ByteCounter()
        self.in_evaluation = ByteCounter()
        self._popped = 0

    def counter(self, training: bool) -> ByteCounter:
        return self.in_training if training else self.in_evaluation

    def pop(self) -> int:
        """The bytes since the last call."""
        new = self.in_training.total + self.in_evaluation.total - self._popped
        self._popped += new
        return new
