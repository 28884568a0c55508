"""Before it captures a CUDA graph, Megatron runs the layer on made-up inputs. Those calls must count nowhere."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from megatron.core.transformer import cuda_graphs
from torch import Tensor

from moekit.kernels import eager
from moekit.megatron import compat
from moekit.router.expert_bias import BIAS_COUNTS
from moekit.router.recompute import backward_may_follow
from moekit.router.router import Router


def is_warming_up() -> bool:
    return _is_making_graphs() and not eager.is_capturing(torch.device(torch.cuda.current_device()))


def _is_making_graphs() -> bool:
    return cuda_graphs.is_graph_capturing() or (cuda_graphs.is_graph_warmup() and compat.graph_warmup_ends())


def counting_real_calls(layer: Any) -> AbstractContextManager:
    """A warm-up runs the kernels that count, which the capture will need. Then their totals are put back.

    The capture itself runs nothing. Megatron puts its own log back.
    """
    if layer.config.cuda_graph_impl == "none" or not _is_making_graphs():
        return nullcontext()
    routers = [each for each in layer.router.modules() if isinstance(each, Router)]
    if is_warming_up():
        return _restoring([total for router in routers for total in _statistics(router) + _loads(router)])
    if layer.training and not backward_may_follow():  # a checkpoint's first pass: the graph of its recompute counts
        return _restoring([total for router in routers for total in _statistics(router)])
    return nullcontext()


@contextmanager
def _restoring(totals: list[Tensor]) -> Iterator[None]:
    before = [each.clone() for each in totals]
    try:
        yield
    finally:
        for total, value in zip(totals, before, strict=True):
            total.data.copy_(value)


def _statistics(router: Router) -> list[Tensor]:
    router.follow_weight()
    statistics = router.router_parts.statistics
    return [statistics.counts, statistics.eval_counts, statistics.losses]


def _loads(router: Router) -> list[Tensor]:
    """What the losses and the biases follow."""
    for_biases = (getattr(router, name, None) for name in BIAS_COUNTS)
    totals = [router.router_parts.balancer.step_counts, *router.buffers(), *for_biases]
    return [each for each in totals if each is not None]
