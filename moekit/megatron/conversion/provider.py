"""`moefy_provider`: build the dense model, load its checkpoint, and put MoE layers where its MLPs were."""

import functools
import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import nn
from torch.distributed import ProcessGroup

from moekit.conversion.recipe import Recipe, choose_layers
from moekit.distributed.agreement import failing_together, from_group
from moekit.megatron.conversion.checkpoint import DenseCheckpoint
from moekit.megatron.conversion.config import looking_dense, make_moe, split_options
from moekit.megatron.conversion.layers import build_moe, dense_layers, install, transformer_block
from moekit.megatron.fallbacks import fix_torch_adam
from moekit.megatron.losses import Balancer
from moekit.router.gates import gate_loss_names, router_class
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

    All ranks must call it together, for each virtual stage in order. It changes the model's config in place,
    since Megatron's schedules and log read that. `moekit.moefy` describes the other arguments.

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
    fix_torch_adam()
    indices = list(layers) if isinstance(layers, Iterable) and not isinstance(layers, str) else layers
    checkpoint = None if dense_checkpoint is None else DenseCheckpoint(dense_checkpoint)
    conversion = _Conversion(recipe, indices, checkpoint, *split_options(config_fields))

    @functools.wraps(model_provider)
    def provider(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Model:
        passed = [each for each in (*args, *kwargs.values()) if isinstance(each, TransformerConfig)]
        with looking_dense(*conversion.configs, *passed):
            model = model_provider(*args, **kwargs)
        conversion.add(model, passed)
        return model

    return provider


@dataclass
class _Conversion:
    """Converts a rank's virtual stages, one after another.

    Ranks of different stages may communicate only after the last virtual stage is built. With tied embeddings, the
    first rank waits in a constructor until the last rank builds that stage. So errors, too, are raised only then.
    """

    recipe: Recipe
    layers: Iterable[int] | None
    checkpoint: DenseCheckpoint | None
    fields: dict[str, Any]
    spec_options: dict[str, Any]
    configs: list[TransformerConfig] = field(default_factory=list)  # the provider may build from these again
    undo: list[tuple[TransformerConfig, dict[str, Any]]] = field(default_factory=list)
    error: Exception | None = None

    def add(self, model: nn.Module, passed: list[TransformerConfig]) -> None:
        block = transformer_block(model)
        is_last = block.vp_stage in (None, (block.config.virtual_pipeline_model_parallel_size or 1) - 1)
        try:
            if self.error is None:
                self._convert(model, block, [block.config, *passed])
        except Exception as error:
            self.error = error
            if not is_last:
                warnings.warn(f"moefy_provider will fail at the last virtual stage: {error}", stacklevel=3)
        if is_last:
            self._finish(block.pg_collection.pp)

    def _convert(self, model: nn.Module, block: TransformerBlock, configs: list[TransformerConfig]) -> None:
        groups = block.pg_collection
        seed = from_group(torch.initial_seed(), groups.tp_dp_cp)[0]  # copies of a router must start equal
        with failing_together(groups.tp_dp_cp):
            chosen = choose_layers(self.layers, block.config.num_layers)
            targets = dense_layers(model, block, chosen)
            if self.checkpoint:
                with looking_dense(block.config):
                    self.checkpoint.load(model, groups.dp_cp)
            for config in configs:
                if not any(config is known for known in self.configs):
                    self.configs.append(config)
                self.undo.append((config, dict(vars(config))))
                make_moe(config, groups, self.recipe, chosen, self.fields)
            replacements = [build_moe(layer, block, self.recipe, self.spec_options, seed) for layer in targets]
        for layer, moe in zip(targets, replacements, strict=True):
            install(moe, layer, self.recipe)
        _join_the_log(block, gate_loss_names(router_class(self.recipe.gate)))

    def _finish(self, pp_group: ProcessGroup) -> None:
        error = self.error
        undo = self.undo
        self.error = None
        self.undo = []
        try:
            with failing_together(pp_group):
                if error is not None:
                    raise error
            if self.checkpoint:
                self.checkpoint.check_all_was_read(pp_group)
        except Exception:
            for config, fields in reversed(undo):
                vars(config).update(fields)
            raise


def _join_the_log(block: TransformerBlock, loss_names: tuple[str, ...]) -> None:
    """Every stage logs each loss, if only a zero. Megatron reduces the log entry by entry, over all stages."""
    groups = block.pg_collection
    balancer = Balancer(block.config, groups.tp_cp, groups.tp_dp_cp)
    balancer.log_zeros(loss_names)
    block.register_forward_pre_hook(lambda block, _: balancer.log_zeros(loss_names) if block.training else None)
