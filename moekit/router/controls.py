"""What a training loop does to all the routers of a model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moekit.router.collection import pop_over, pop_own, sources_of
from moekit.router.replay import Tape
from moekit.router.router import Router
from moekit.router.statistics import LayerStats


def set_aux_loss_scale(model: nn.Module, scale: float | Tensor) -> None:
    """Scale the aux and z losses' gradients as the main loss is scaled: by `1 / accumulation_steps`, say.

    Megatron's schedules do this themselves.
    """
    for router in routers_of(model).values():
        router.router_parts.balancer.set_scale(scale.detach().reshape(()) if isinstance(scale, Tensor) else scale)


def collect_stats(model: nn.Module, group: dist.ProcessGroup | None = None) -> list[LayerStats]:
    """One record per MoE layer, in the model's order, covering the calls since the last collection.

    Without `group` it covers this rank's tokens, and runs no collective. With one it covers those of all the group's
    ranks, which must hold the same layers and all call it.
    """
    sources = sources_of(model, routers_of(model))
    return list(map(pop_own, sources)) if group is None else pop_over(sources, group)


@torch.no_grad()
def update_expert_bias(model: nn.Module, group: dist.ProcessGroup | None = None) -> None:
    """End an optimizer step: raise the bias of each expert that had less than the mean load, and lower the others'.

    It also starts `global_aux_loss` anew. Loads are summed over `group`, which is by default all ranks, and which
    must be those that hold these routers. Megatron's `finalize_model_grads` does all this itself.
    """
    for router in routers_of(model).values():
        router.reset_global_aux_loss_tracker()
        if router.expert_bias is not None and router.local_tokens_per_expert is not None:
            rate = 0 if router.frozen_expert_bias else router.config.moe_router_bias_update_rate
            router.router_parts.bias_rule.update(router.expert_bias, router.local_tokens_per_expert, rate, group)


@contextmanager
def record_routing(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Gives a dictionary that one forward pass fills with each layer's expert ids [T, k], before any are dropped."""
    tapes = _tapes_of(model)
    recording: dict[str, Tensor] = {}
    for name, tape in tapes.items():
        tape.name = name
        tape.recording = recording
    try:
        yield recording
    finally:
        for tape in tapes.values():
            tape.recording = None


@contextmanager
def replay_routing(model: nn.Module, recording: Mapping[str, Tensor]) -> Iterator[None]:
    """Make each layer use its ids in `recording`. With activation checkpointing, run backward inside this too."""
    tapes = _tapes_of(model)
    if set(recording) != set(tapes):
        raise ValueError(f"The recording has the layers {list(recording)}, but the model has {list(tapes)}.")
    for name, tape in tapes.items():
        tape.playing = recording[name]
    try:
        yield
    finally:
        for tape in tapes.values():
            tape.playing = None


def _tapes_of(model: nn.Module) -> dict[str, Tape]:
    return {name: router.router_parts.selector.tape for name, router in routers_of(model).items()}


def routers_of(model: nn.Module) -> dict[str, Router]:
    """By the name of their layer, or by their own if they are not a layer's `router`."""
    found = ((name, module) for name, module in model.named_modules() if isinstance(module, Router))
    return {f".{name}".removesuffix(".router")[1:]: router for name, router in found}
