"""The line that tells a user of `install` which parts run, and why any of them is not moekit's."""

import re
from typing import Any

import torch.distributed as dist

from moekit.kernels import backends
from moekit.megatron.dispatcher import DispatcherView
from moekit.megatron.experts import MegatronExperts
from moekit.megatron.router import Router
from moekit.megatron.stock_routing import find_patch

said: set[str] = set()


def announce(layer: Any) -> None:
    """Once for all layers that are alike. Rank 0 prints it, unless its pipeline stage has no such layer."""
    layer.is_announced = True
    line = describe(layer)
    if line in said or layer.groups.tp_dp_cp.rank() != 0:
        return
    said.add(line)
    # The earliest stage gets here first. The store costs no collective, which dense stages would not join.
    store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    if layer.config.pipeline_model_parallel_size == 1 or store.add(line, 1) == 1:
        print(line, flush=True)


def describe(layer: Any) -> str:
    parts = {"router": _router(layer), "dispatcher": _dispatcher(layer), "experts": _experts(layer)}
    return "moekit | " + " | ".join(f"{part}: {text}" for part, text in parts.items())


def _router(layer: Any) -> str:
    if not isinstance(layer.router, Router):
        return _another(layer.router, layer.submodules.kept.get("router"))
    patch = find_patch(layer.router)
    return f"Megatron's, because {patch} is patched" if patch else "moekit's"


def _dispatcher(layer: Any) -> str:
    dispatcher = layer.token_dispatcher
    if not isinstance(dispatcher, DispatcherView):
        return _another(dispatcher, layer.submodules.why_stock_dispatcher(layer.config))
    options = layer.routed.options.switched_on() if dispatcher.group else {}
    return ", ".join(["moekit's", _way(dispatcher.dispatcher), *(f"{name}={value}" for name, value in options.items())])


def _way(dispatcher: Any) -> str:
    """With what `ranks_per_node` has found and chosen."""
    name = "-".join(re.findall("[A-Z][a-z]*", type(dispatcher).__name__.removesuffix("Dispatcher"))).lower()
    if getattr(dispatcher, "nodes", None) is None:
        return name
    if dispatcher.relays is not None:
        return f"{name.replace('all-gather', 'all-to-all')} in two levels over {dispatcher.nodes.count} nodes"
    count = dispatcher.nodes.count
    return f"{name} within one node" if count == 1 else f"{name} in one level over {count} nodes"


def _experts(layer: Any) -> str:
    experts = layer.experts
    if not isinstance(experts, MegatronExperts):
        return _another(experts, layer.submodules.why_stock_experts(layer.config))
    if reason := experts.why_stock_linears():
        return f"Megatron's linears, because {reason}"
    backend = layer.submodules.backend
    return f"moekit's, fused | back end: {backends.latest_choice.get(backend, backend)}"


def _another(part: object, reason: str | None) -> str:
    return f"{type(part).__name__}, because {reason or 'outside code has put it there'}"
