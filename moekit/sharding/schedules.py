"""Running micro-batches through the stages."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor.parallel import loss_parallel

from moekit.sharding.stage import Microbatch, Stage


class Schedules:
    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.layout = stage.layout
        self._built_for: object = None
        self._schedule: Any = None

    def train(self, microbatches: list[Microbatch]) -> None:
        """Forward and backward. The last stage's result for a micro-batch is its loss, as a float64 [1]."""
        with self._running(microbatches, training=True), torch.enable_grad():
            if self.layout.stages == 1:
                for _ in microbatches:
                    self.stage().backward()
            else:  # the stage knows its micro-batches, so the schedule has no inputs and no real targets to split
                self._pipeline(microbatches).step(target=torch.zeros(len(microbatches), device=self.layout.device))

    def evaluate(self, microbatch: Microbatch) -> Any:
        """The last stage's result, and None on the others."""
        layout = self.layout
        group = self.layout.pp.get_group()
        with self._running([microbatch], training=False), torch.no_grad():
            received = () if layout.is_first else self.stage.traffic(microbatch, layout.device)
            for tensor in received:
                dist.recv(tensor, group=group, group_src=layout.stage - 1)
            result = self.stage(*received)
        for tensor in () if layout.is_last else result:
            dist.send(tensor, group=group, group_dst=layout.stage + 1)
        return result if layout.is_last else None

    def _pipeline(self, microbatches: list[Microbatch]) -> Any:
        """torch's schedules keep the shapes that they first had, so new shapes get a new one."""
        layout = self.layout
        count = len(microbatches)
        traffic = tuple(each.requires_grad_() for each in self.stage.traffic(microbatches[0], "meta"))
        if (key := (count, [each.shape for each in traffic])) != self._built_for:
            loss = torch.empty(1, dtype=torch.float64, device="meta", requires_grad=True)
            inputs = () if layout.is_first else traffic
            outputs = (loss,) if layout.is_last else traffic
            stage = PipelineStage(
                self.stage, layout.stage, layout.stages, layout.device, inputs, outputs, group=layout.pp.get_group()
            )
            kind = Schedule1F1B if count >= layout.stages else ScheduleGPipe  # 1F1B needs to fill the pipeline
            self._schedule = kind(stage, count, lambda loss, _: loss, scale_grads=False)
            self._built_for = key
            self._keep_gradients()
        return self._schedule

    def _keep_gradients(self) -> None:
        """A new schedule clears FSDP's gradients as it starts. This puts them back before its first forward pass."""
        kept = {parameter: parameter.grad for parameter in self.stage.parameters()}

        def put_back(*_: object) -> None:
            hook.remove()
            while kept:
                parameter, gradient = kept.popitem()
                parameter.grad = gradient

        hook = self.stage.register_forward_pre_hook(put_back, prepend=True)

    @contextmanager
    def _running(self, microbatches: list[Microbatch], training: bool) -> Iterator[None]:
        self.stage.train(training)
        self.stage.pending = iter(microbatches)
        parallel_loss = ExitStack()  # closed by hand, since torch's context stays on after an error
        if self.layout.tp.size() > 1:
            parallel_loss.enter_context(loss_parallel())
        try:
            yield
        finally:
            parallel_loss.close()
            self.stage.pending = iter(())
            for module in self.stage.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()  # or the next call would use the weights from before an optimizer step


def summed_loss(parts: list[Tensor], stage: Stage) -> Tensor:
    """Over the micro-batches and the data ranks, on every stage."""
    total = sum(parts, torch.zeros((), dtype=torch.float64, device=stage.layout.device))
    for mesh in (stage.layout.data, stage.layout.pp):
        dist.all_reduce(total, group=mesh.get_group())
    return total.float()
