"""What a training loop does to all the routers of a model."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moekit.router.collection import Source, pop_over, pop_own
from moekit.router.expert_bias import update_by_load
from moekit.router.replay import Tape, playing_from, recording_into
from moekit.router.router import Router
from moekit.router.statistics import KEPT_ROUTER_TOTALS, LayerStats

if TYPE_CHECKING:
    from moekit.hf.routers import HFRouter

AnyRouter: TypeAlias = "Router | HFRouter"


def set_aux_loss_scale(model: nn.Module, scale: float | Tensor) -> None:
    """Scale the aux and z losses' gradients as the main loss is scaled: by `1 / accumulation_steps`, say.

    Without this call they follow `GradScaler`, `Accelerator.backward`, `Trainer` and Megatron's schedules.
    """
    for router in _own_routers(model, "set_aux_loss_scale").values():
        router.router_parts.balancer.set_scale(scale.detach().reshape(()) if isinstance(scale, Tensor) else scale)


def collect_stats(model: nn.Module, group: dist.ProcessGroup | None = None) -> list[LayerStats]:
    """One record per MoE layer, in the model's order, covering the calls since the last collection.

    Without `group` it covers this rank's tokens, and runs no collective. With one it covers those of all the group's
    ranks, which must hold the same layers and all call it.
    """
    sources = _sources_of(model, _all_routers(model, "collect_stats", _kept_routers(model)))
    return list(map(pop_own, sources)) if group is None else pop_over(sources, group)


def update_expert_bias(model: nn.Module, group: dist.ProcessGroup | None = None) -> None:
    """End an optimizer step: raise the bias of each expert that had less than the mean load, and lower the others'.

    It also ends the step of quantile balancing, and starts `global_aux_loss` anew. Loads are summed over `group`,
    which is by default all ranks, and which must be those that hold these routers. Megatron's `finalize_model_grads`
    does all this itself.

    Under PEFT only the routers in `modules_to_save` change, since the adapter's files hold no other's bias.
    """
    end_step(model, group)


@torch.no_grad()
def end_step(model: nn.Module, group: dist.ProcessGroup | None, frozen: Collection[Router] = ()) -> None:
    """`update_expert_bias`, in which the routers in `frozen` keep their bias too."""
    saved = _in_adapter_files(model)
    for router in _own_routers(model, "update_expert_bias").values():
        router.reset_global_aux_loss_tracker()
        parts = router.router_parts
        is_frozen = router.frozen_expert_bias or router in frozen or (saved is not None and router not in saved)
        ranks = group or parts.bias_group
        if parts.quantiles is not None:
            parts.quantiles.update(router, is_frozen, ranks)
        if router.expert_bias is not None and router.local_tokens_per_expert is not None:
            rate = 0 if is_frozen else router.config.moe_router_bias_update_rate
            update_by_load(router.expert_bias, router.local_tokens_per_expert, rate, ranks)


@contextmanager
def record_routing(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Gives a dictionary that one forward pass fills with each layer's expert ids [T, k], before any are dropped."""
    recording: dict[str, Tensor] = {}
    with recording_into(_tapes_of(_all_routers(model, "record_routing")), recording):
        yield recording


@contextmanager
def replay_routing(model: nn.Module, recording: Mapping[str, Tensor]) -> Iterator[None]:
    """Make each layer use its ids in `recording`. A recompute uses its own forward pass's, in this context or not."""
    routers = _all_routers(model, "replay_routing")
    for router in routers.values():
        if not isinstance(router, Router):
            router.check_replayable()
    elsewhere = tuple(f"{name}." for name, module in model.named_modules() if "is_on_another_stage" in vars(module))
    if {name for name in recording if not name.startswith(elsewhere)} != set(routers):
        raise ValueError(f"The recording has the layers {list(recording)}, but the model has {list(routers)}.")
    for name in routers:
        if not isinstance(recording[name], Tensor):
            raise ValueError(f"The ids of layer {name!r} must be a tensor, but are a {type(recording[name]).__name__}.")
    with playing_from(_tapes_of(routers), recording):
        yield


def tapes_in_use(model: nn.Module) -> list[Tape]:
    """Those that are recording or playing."""
    from moekit.hf.routers import attached_routers_of

    tapes = _tapes_of({**routers_of(model), **attached_routers_of(model)}).values()
    return [tape for tape in tapes if tape.recording is not None or tape.playing is not None]


def _tapes_of(routers: Mapping[str, AnyRouter]) -> dict[str, Tape]:
    return {name: each.router_parts.tape if isinstance(each, Router) else each.tape for name, each in routers.items()}


def _sources_of(model: nn.Module, routers: Mapping[str, "AnyRouter | nn.Module"]) -> list[Source]:
    """A router's dispatcher is that of the nearest module around it, since the router may be inside a wrapper."""
    dispatchers: dict[nn.Module, object] = {}
    for module in model.modules():
        if (dispatcher := getattr(module, "token_dispatcher", None)) is not None:
            dispatchers |= dict.fromkeys(module.modules(), dispatcher)
    sources = []
    for name, router in routers.items():
        if isinstance(router, Router):
            totals = router.router_parts.statistics
            place = (router.ep_size, router.weight.device, dispatchers.get(router))
            sources.append(Source(name, totals.pop, totals.gate_loss_names, *place))
        elif isinstance(router, nn.Module):
            ep_size = cast(Any, router).config.expert_model_parallel_size
            place = (ep_size, next(router.parameters()).device, dispatchers.get(router))
            sources.append(Source(name, getattr(router, KEPT_ROUTER_TOTALS).pop, (), *place))
        else:
            sources.append(router.as_source(name))
    return sources


def _own_routers(model: nn.Module, control: str) -> dict[str, Router]:
    routers = routers_of(model)
    if not routers:
        _refuse_kept_routers(model, control)
    if not routers and not _may_be_a_stage():
        raise ValueError(
            f"{control} found none of moekit's routers in this {type(model).__name__}. "
            "It does not act on transformers' or Megatron's own."
        )
    return routers


def _all_routers(model: nn.Module, control: str, kept: Mapping[str, nn.Module] | None = None) -> dict[str, Any]:
    """moekit's and transformers', in the model's order. A control that can serve the `_kept_routers` passes them."""
    from moekit.hf.routers import check_no_unknown_moe, hf_routers_of

    if kept is None:
        _refuse_kept_routers(model, control)
    own = {**routers_of(model), **(kept or {})}
    others = hf_routers_of(model)
    if not (own or others):
        check_no_unknown_moe(model, control)
        if not _may_be_a_stage():
            kind = type(model).__name__
            raise ValueError(f"{control} found no MoE layer of moekit's or transformers' in this {kind}.")
    routers = {**own, **others}
    places = {module: place for place, module in enumerate(model.modules())}
    in_order = sorted(routers, key=lambda name: places[own[name] if name in own else others[name].experts])
    return {name: routers[name] for name in in_order}


def _kept_routers(model: nn.Module) -> dict[str, nn.Module]:
    """Those that a spec has brought into moekit's layers."""
    found = ((name, module) for name, module in model.named_modules() if KEPT_ROUTER_TOTALS in vars(module))
    return {_layer_name(name): router for name, router in found}


def _refuse_kept_routers(model: nn.Module, control: str) -> None:
    for name, router in _kept_routers(model).items():
        kind = f"{type(router).__module__}.{type(router).__name__}"
        raise ValueError(f"{control} needs moekit's router, and layer {name!r} has kept its spec's own, {kind}.")


def _may_be_a_stage() -> bool:
    """Whether the MoE layers may be in another part of the model. A loop calls the controls on every stage."""
    return dist.is_initialized() and dist.get_world_size() > 1


def _in_adapter_files(model: nn.Module) -> set[nn.Module] | None:
    """The modules that PEFT saves whole. None without PEFT, where everything is saved."""
    if not any(type(module).__module__.startswith("peft.") for module in model.modules()):
        return None
    return {module for name, module in model.named_modules() if "modules_to_save" in name.split(".")}


def routers_of(model: nn.Module) -> dict[str, Router]:
    """By the name of their layer, or by their own if they are not a layer's `router`."""
    found = ((name, module) for name, module in model.named_modules() if isinstance(module, Router))
    return {_layer_name(name): router for name, router in found}


def _layer_name(router_name: str) -> str:
    return f".{router_name}".removesuffix(".router")[1:]
