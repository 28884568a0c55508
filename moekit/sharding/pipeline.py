"""One pipeline stage, and the schedules that run micro-batches through all of them.

A stage still runs transformers' own forward method from the top, with stand-ins for what other stages hold. So masks,
positions and ALiBi are made as ever, every layer keeps its name and index, and only the hidden states cross stages.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor.parallel import loss_parallel

from moekit.distributed.initialization import reseeded
from moekit.sharding.batches import Batch, main_input
from moekit.sharding.layout import Layout
from moekit.sharding.losses import STEP_COUNT, PooledBalance
from moekit.sharding.plan import Plan
from moekit.sharding.tensor_parallel import TensorParallel, with_input


class Microbatch(NamedTuple):
    rows: Batch
    seed: int
    routes: AbstractContextManager  # in which recording and replay cover just these rows
    counted: Tensor | None  # [T]: the tokens that count in transformers' balance loss, if that applies
    finish: Callable[[Batch, Any, Tensor | None], Any]  # the last stage's result, from rows, output and that loss


class Stage(nn.Module):
    """Takes what the stage before it returned, and runs the next of the `pending` micro-batches."""

    def __init__(self, model: nn.Module, plan: Plan, layout: Layout, tp: TensorParallel) -> None:
        super().__init__()
        self.model = model
        self.layout = layout
        self.tp = tp
        self.balance = PooledBalance(model, plan, layout)
        self.pending: Iterator[Microbatch] = iter(())
        self._received: tuple[Tensor, ...] = ()
        self._shape: tuple[int, ...] = ()
        self._fixed = _fixed_arguments(model)
        if plan.policy is not None:
            self._hidden = plan.embedding.weight.shape[1]
            self._dtype = plan.embedding.weight.dtype
            self._in_tuples = plan.policy.layers_return_tuples
            self._cut(plan)

    def forward(self, *received: Tensor) -> Any:
        rows, seed, routes, counted, finish = next(self.pending)
        self._received = received
        self._shape = main_input(rows).shape[:2]
        self.tp.length = self._shape[-1]
        self.balance.routed = None if counted is None else []
        arguments = {name: value for name, value in rows.items() if name != STEP_COUNT} | self._fixed
        with reseeded(seed, self.layout.device), routes:
            try:
                output = self.model(**arguments)
            except _LeftTheStage as left:
                output = left.args[0].to(self._dtype)
            sums_so_far = []
            if counted is not None:
                sums_so_far.append(self.balance.added_to(received[1] if received else self.balance.no_sums(), counted))
            self._received = ()
            if self.layout.is_last:
                return finish(rows, output, self.balance.loss(*sums_so_far) if sums_so_far else None)
        # A schedule sends a gradient back for each, even to a stage that is frozen.
        return tuple(each.contiguous().requires_grad_(torch.is_grad_enabled()) for each in (output, *sums_so_far))

    def traffic(self, microbatch: Microbatch, device: torch.device | str) -> tuple[Tensor, ...]:
        """Empty tensors like those that pass between stages."""
        count, length = main_input(microbatch.rows).shape[:2]
        hidden = torch.empty(count, self.tp.run_length(length), self._hidden, dtype=self._dtype, device=device)
        return (hidden,) if microbatch.counted is None else (hidden, self.balance.no_sums().to(device))

    def _cut(self, plan: Plan) -> None:
        for path, module in list(self.model.named_modules()):
            stage = plan.stage_of.get(module, self.layout.stage)
            if stage > self.layout.stage:
                self.model.set_submodule(path, Elsewhere(_leave))
            elif stage < self.layout.stage:
                self.model.set_submodule(path, Elsewhere(self._hand_over if module in plan.layers else self._blank))
        if self.layout.is_first and self.tp.by_sequence:
            scatter = self.tp.scatter
            plan.layers[0].register_forward_pre_hook(lambda _, *call: with_input(scatter, *call), with_kwargs=True)

    def _hand_over(self, hidden: Tensor) -> Any:
        """Every earlier layer returns what the last of them really did."""
        return self._received[:1] if self._in_tuples else self._received[0]

    def _blank(self, hidden: Tensor) -> Tensor:
        """It takes no memory, and gives the model its shape, dtype and device."""
        return torch.zeros((), dtype=self._dtype, device=self.layout.device).expand(*self._shape, self._hidden)


class Elsewhere(nn.Module):
    """Stands for a module of another stage."""

    def __init__(self, act: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self._act = act
        self.is_on_another_stage = True  # so `replay_routing` takes a recording of the whole model

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._act(hidden_states)


class _LeftTheStage(Exception):
    """Ends the model's forward method at the next stage's first layer, and carries that layer's input."""


def _leave(hidden: Tensor) -> Tensor:
    raise _LeftTheStage(hidden)


def _fixed_arguments(model: nn.Module) -> dict[str, bool]:
    """A transformers model must keep no cache and record nothing, whatever its config says."""
    config = getattr(model, "config", None)
    if not hasattr(config, "model_type"):
        return {}
    off = ("use_cache", "output_attentions", "output_hidden_states", "output_router_logits")
    return {name: False for name in off if hasattr(config, name)} | {"return_dict": True}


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
