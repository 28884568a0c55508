"""CUDA's graphs for CPU tensors, and contenders to capture, in a module that ranks can import.

A capture notes each op, and a replay runs them again into the same tensors.
"""

import warnings
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from unittest.mock import patch

import torch
import torch.nn.functional as F

from moekit.cli.bench.contenders.base import Contender
from moekit.cli.bench.contenders.peers import RoutedExperts
from moekit.torch_internals import TorchDispatchMode, tree_leaves


class _Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.calls.append((partial(op, *args, **(kwargs or {})), result))
        return result

    @torch.no_grad()
    def replay(self):
        for call, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(call()), strict=True):
                old.copy_(new)


class SimulatedCuda:
    def __init__(self):
        self.sync_debug_mode = "default"
        self.capturing = None  # the graph
        self.captures = 0
        self.broken = False

    def installed(self):
        names = {"Stream": object, "stream": nullcontext, "CUDAGraph": _Graph, "graph": self.graph}
        return patch.multiple(torch.cuda, **names, set_sync_debug_mode=partial(setattr, self, "sync_debug_mode"))

    @contextmanager
    def graph(self, graph, stream, capture_error_mode):
        self.captures += 1
        self.capturing = graph
        try:
            with graph:
                yield
        finally:
            self.capturing = None
            if self.broken:
                raise RuntimeError("operation failed due to a previous error during capture")

    def sync(self, noticed):
        """torch notices a copy to the host, for one, and not a wait for an event."""
        if self.capturing:
            self.broken = True
            raise RuntimeError("operation not permitted when stream is capturing")
        if noticed and self.sync_debug_mode == "warn":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)


class Plain(RoutedExperts):
    """Every expert on every token, so that no shape depends on the routing."""

    def __init__(self, problem, cuda):
        super().__init__(problem)
        self.cuda = cuda

    def experts(self, x, ids, weights, weight1, weight2):
        gate, up = (x @ weight1.mT).chunk(2, dim=2)
        scales = x.new_zeros(len(x), len(self.router)).scatter(1, ids, weights.to(x.dtype))
        return (scales.T[:, :, None] * ((F.silu(gate) * up) @ weight2.mT)).sum(0)


class Waits(Plain):
    def experts(self, *operands):
        self.cuda.sync(noticed=True)
        return super().experts(*operands)


class WaitsUnseen(Plain):
    def experts(self, *operands):
        self.cuda.sync(noticed=False)
        return super().experts(*operands)


class EscapesTheCapture(Plain):
    """As if it ran on a stream of its own: the output is right at once, and the graph is empty."""

    def step(self, training):
        y = super().step(training)
        if self.cuda.capturing:
            self.cuda.capturing.calls.clear()
        return y


def contender(kind):
    """It installs the simulation for good, so it is only for a rank."""
    return Contender(kind.__name__, "peer", partial(_build, kind))


def _build(kind, problem):
    return kind(problem, _install_for_good())


@cache
def _install_for_good():
    cuda = SimulatedCuda()
    cuda.installed().start()
    return cuda
