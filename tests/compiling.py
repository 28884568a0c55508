"""Compiling on ranks, where `cpu_host` has turned `torch.compile` off."""

from contextlib import contextmanager

import torch
from torch._dynamo.utils import counters


@contextmanager
def really_compiling():
    """It fails if nothing was compiled in it."""
    torch.compiler.reset()
    counters.clear()
    with torch.compiler.set_stance("default"):
        yield
    assert counters["stats"]["unique_graphs"], "no graph was compiled"
