"""`moefy_provider`: build the dense model, load its checkpoint, and put MoE layers where its MLPs were."""

import functools
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, ParamSpec, TypeVar

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import nn

from moekit.conversion.recipe import Recipe, choose_layers
from moekit.megatron.balancer import Balancer
from moekit.megatron.conversion.agreement import failing_together, from_all_ranks
from moekit.megatron.conversion.checkpoint import DenseCheckpoint
from moekit.megatron.conversion.config import becoming_moe, looking_dense, split_options
from moekit.megatron.conversion.layers import build_moe, dense_layers, install, transformer_block
from moekit.router.gates import router_class
from moekit.router.router import Router

Arguments = ParamSpec("Arguments")
Model = TypeVar("Model", bound=nn.Module)


def moefy_provider(
    model_provider: Callable[Arguments, Model],
    num_experts: int,
    top_k: int | None = None,
    gate: str | type[Router] = "naive",
    layers: Iterable[int] | None = None,
    *,
    init: str = "copy",
    granularity: int = 1,
    shared_expert_size: int | None = None,
    dense_checkpoint: str | os.PathLike[str] | None = None,
    **config_fields: Any,
) -> Callable[Arguments, Model]:
    """A provider of `model_provider`'s models, with MoE layers in place of their dense MLPs.

    All ranks must call it together. It changes the model's config in place, since Megatron's schedules and
    log read that. `moekit.moefy` describes the other arguments.

    Args:
        layers: indices from 0 in the whole model, whichever stage holds them.
        dense_checkpoint: the root or an iteration's folder of a `torch_dist` or `torch` checkpoint of the dense model.
        config_fields: MoE fields of `TransformerConfig`, and keywords of `swap_moe`.
    """
    if not callable(model_provider) or isinstance(model_provider, nn.Module):
        raise ValueError(f"model_provider must be a function that builds a model, not {type(model_provider).__name__}.")
    recipe = Recipe(
        num_experts=num_experts,
        top_k=top_k,
        gate=gate,
        init=init,
        granularity=granularity,
        shared_expert_size=shared_expert_size,
    )
    fields, spec_options = split_options(config_fields)
    indices = list(layers) if isinstance(layers, Iterable) and not isinstance(layers, str) else layers
    checkpoint = None if dense_checkpoint is None else DenseCheckpoint(dense_checkpoint)
    converted: dict[int, TransformerConfig] = {}  # by id: the next virtual stage may be built from one of these

    @functools.wraps(model_provider)
    def provider(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Model:
        configs = {id(each): each for each in (*args, *kwargs.values()) if isinstance(each, TransformerConfig)}
        with looking_dense(*(converted | configs).values()):
            model = model_provider(*args, **kwargs)
        block = transformer_block(model)
        config, groups = block.config, block.pg_collection
        configs[id(config)] = config

        with failing_together(groups):
            chosen = choose_layers(indices, config.num_layers)
            targets = dense_layers(model, block, chosen)
        if checkpoint:
            with looking_dense(config):
                checkpoint.load(model, block)
        seed = from_all_ranks(torch.initial_seed(), groups)[0]
        with ExitStack() as undone_by_an_error, failing_together(groups):
            for each in configs.values():
                undone_by_an_error.enter_context(becoming_moe(each, groups, recipe, chosen, fields))
            replacements = [build_moe(layer, block, recipe, spec_options, seed) for layer in targets]
        converted.update(configs)

        for layer, moe in zip(targets, replacements, strict=True):
            install(moe, layer, recipe)
        _join_the_log(block, router_class(gate)._gate_loss_names)
        return model

    return provider


def _join_the_log(block: TransformerBlock, gate_loss_names: tuple[str, ...]) -> None:
    """Every stage logs each loss, if only a zero. Megatron reduces the log entry by entry, over all stages."""
    groups = block.pg_collection
    balancer = Balancer(block.config, groups.tp_cp, groups.tp_dp_cp)
    balancer.log_zeros(gate_loss_names)
    block.register_forward_pre_hook(lambda block, _: balancer.log_zeros(gate_loss_names) if block.training else None)
