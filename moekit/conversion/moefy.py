"""`moefy`: find the dense MLPs, build an MoE layer for each, and only then change the model."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed import ProcessGroup

from moekit.config import MoEConfig
from moekit.conversion.converted import ConvertedMLP
from moekit.conversion.mlps import Site, find_mlps
from moekit.conversion.recipe import Recipe, choose_layers, expert_from, refuse_options, router_rows
from moekit.conversion.settings import record_settings
from moekit.distributed.agreement import on_device
from moekit.distributed.initialization import common_seed, reseeded
from moekit.router.router import Router

Model = TypeVar("Model", bound=nn.Module)


def moefy(
    model: Model,
    num_experts: int = 8,
    top_k: int | None = None,
    gate: str | type[Router] = "naive",
    layers: Iterable[int] | None = None,
    *,
    init: str = "copy",
    granularity: int = 1,
    shared_expert_size: int | None = None,
    ep_group: ProcessGroup | None = None,
    **config_fields: Any,
) -> Model:
    """Replace `model`'s dense MLPs with MoE layers, in place, and return it. After an error it is as it was.

    Args:
        top_k: by default 2, or 1 for the Switch gate.
        gate: "naive", "noisy", "switch", "gshard", or a subclass of `Router`.
        layers: indices among the model's MLPs, in its order. By default all.
        init: "copy" for copies of the dense MLP, or "fresh" for random experts of width F / top_k.
        granularity: cuts each copy into this many experts.
        shared_expert_size: the width of an expert that every token also goes through. Its output starts at zero.
        ep_group: the ranks that share the experts. All must call this, with the same dense weights.
        config_fields: further fields of `MoEConfig`, such as `moe_aux_loss_coeff`, which defaults to 0.01.
    """
    recipe = Recipe(
        num_experts=num_experts,
        top_k=top_k,
        gate=gate,
        init=init,
        granularity=granularity,
        shared_expert_size=shared_expert_size,
    )
    if unknown := sorted(config_fields.keys() - {each.name for each in fields(MoEConfig)}):
        raise ValueError(f"{unknown[0]} is neither an argument of moefy nor a field of MoEConfig.")
    sites = dense_sites(model, layers)
    configs = []
    for site in sites:
        site.check()
        refuse_options(config_fields, [*site.config_fields(), "perform_initialization"])
        configs.append(config_for(site, recipe.config_fields(site.width, config_fields)))

    with on_device(sites[0].device):
        seed = common_seed(ep_group)  # all ranks must get one router
    built = []
    for site, config in zip(sites, configs, strict=True):
        with reseeded(seed + site.index, site.device), site.device:
            built.append(ConvertedMLP(config, gate, site.dense.dropout, ep_group))
            _start(built[-1], site, recipe)
    install(model, dict(zip(sites, built, strict=True)))
    return model


def dense_sites(model: nn.Module, layers: Iterable[int] | None) -> list[Site]:
    if not isinstance(model, nn.Module):
        raise ValueError(f"The model must be a torch.nn.Module, but is a {type(model).__name__}.")
    found = find_mlps(model)
    dense = [index for index, paths in enumerate(found) if not isinstance(model.get_submodule(paths[0]), ConvertedMLP)]
    if not dense:
        advice = "They are all converted already." if found else "Describe its MLP class with moekit.register_mlp."
        raise ValueError(f"{type(model).__name__} has no dense MLP that moekit knows. {advice}")
    chosen = dense if layers is None else choose_layers(layers, len(found))
    if converted := sorted(set(chosen) - set(dense)):
        raise ValueError(f"Layer {converted[0]} ({found[converted[0]][0]}) is converted already.")
    return [Site(model, index, found[index]) for index in chosen]


def config_for(site: Site, moe_fields: dict[str, Any]) -> MoEConfig:
    values: dict[str, Any] = site.config_fields() | moe_fields | {"perform_initialization": False}
    if values["params_dtype"] == torch.float64 and values.get("moe_router_dtype") == "fp32":
        values["moe_router_dtype"] = "fp64"
    return MoEConfig(**values)


def install(model: nn.Module, layers: dict[Site, ConvertedMLP]) -> None:
    for site, layer in layers.items():
        site.install(layer.train(site.replaced.training))
        for path in site.paths:
            layer.follow_attention(model, path)
    record_settings(model)
    spread = {layer for layer in layers.values() if layer.router.ep_size > 1}
    for module in model.modules():
        if hasattr(module, "save_pretrained") and spread.intersection(module.modules()):
            vars(module)["save_pretrained"] = _refuse_to_save


@torch.no_grad()
def _start(layer: ConvertedMLP, site: Site, recipe: Recipe) -> None:
    router = layer.router
    experts = layer.experts
    shared = layer.shared_experts
    router.reset_parameters()
    router.weight.copy_(router_rows(router.weight, recipe))
    if shared is not None:
        shared.reset_parameters()
        shared.linear_fc2.weight.zero_()
    if recipe.init == "fresh":
        experts.reset_parameters()
        return
    dense = site.weights()
    for local, global_id in enumerate(experts.placement.local_experts):
        for name, value in expert_from(dense, global_id, recipe.granularity)._asdict().items():
            if value is not None:
                getattr(experts, name)[local] = value


def _refuse_to_save(*args: object, **kwargs: object) -> None:
    raise RuntimeError("save_pretrained would keep only this rank's experts. Call moekit.save_moefied on every rank.")
