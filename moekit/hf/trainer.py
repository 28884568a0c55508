"""The calls that the routers need from a training loop, made automatically under transformers' `Trainer`.

A `Trainer` divides its loss among a step's batches and may multiply it by an fp16 scale, and it tells the model of
neither. But its `training_step` calls `model.train()`, and there a router finds it and gives it a callback.
"""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from moekit.io.callers import callers
from moekit.router.controls import end_step, routers_of, set_aux_loss_scale


class RouterSteps:
    """A callback that scales the routers' losses as the trainer scales its own, and ends each of their steps."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        trainer = self.trainer
        if any(router.ep_size > 1 for router in routers_of(trainer.model).values()):
            raise ValueError(
                "Trainer would take different ranks' experts for copies. Build the model without ep_group."
            )
        if trainer.is_deepspeed_enabled and trainer.args.fp16 and routers_of(trainer.model):
            raise ValueError("DeepSpeed keeps its fp16 loss scale from moekit's routers. Use bf16, or DDP or FSDP.")
        if trainer.args.n_gpu > 1:
            raise ValueError("MoE layers do not run under DataParallel. Use torchrun, with a process for each GPU.")

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        trainer = self.trainer
        scaler = trainer.accelerator.scaler
        loss_scale = 1.0 if scaler is None else scaler.get_scale()
        set_aux_loss_scale(trainer.model, loss_scale / trainer.current_gradient_accumulation_steps)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        """A wholly frozen layer keeps its bias, so that what is trained on top of it still fits the original."""
        model = self.trainer.model
        routers = routers_of(model)
        end_step(model, None, [router for name, router in routers.items() if _is_frozen(model.get_submodule(name))])
        for router in routers.values():
            router.router_parts.balancer.scale.set(None)  # for whatever loop comes next

    def __getattr__(self, name: str) -> Callable[..., None]:
        """Other events do nothing, as in transformers' `TrainerCallback`, which this file does not import."""
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda *_, **__: None


def _is_frozen(layer: nn.Module) -> bool:
    """Under FSDP1 a layer may have no parameters of its own, and then nothing tells."""
    return {parameter.requires_grad for parameter in layer.parameters()} == {False}


def join_calling_trainer() -> None:
    """Give `RouterSteps` to a `Trainer` whose step has led to this call. That step has begun already."""
    for trainer in callers("training_step", sys.modules["transformers.trainer"].Trainer):
        has_joined = any(isinstance(each, RouterSteps) for each in trainer.callback_handler.callbacks)
        if trainer.is_in_train and not has_joined and routers_of(trainer.model):
            steps = RouterSteps(trainer)
            steps.on_train_begin()
            steps.on_step_begin()
            trainer.add_callback(steps)
