"""`moefy_provider`: build the dense model, load its checkpoint, and put MoE layers where its MLPs were."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import nn
from torch.distributed import ProcessGroup

from moekit.config import check_config, check_values
from moekit.conversion.recipe import Recipe, choose_layers, refuse_options
from moekit.distributed.agreement import failing_together, from_group
from moekit.megatron.conversion.checkpoint import DenseCheckpoint
from moekit.megatron.conversion.layers import build_moe, dense_layers, replace_mlp, transformer_block
from moekit.megatron.fixes import fix_torch_adam
from moekit.megatron.patching import override_attrs
from moekit.megatron.router_parts import Balancer
from moekit.megatron.specs import swap_keywords
from moekit.router.gates import gate_loss_names, router_class
from moekit.router.router import Router

Arguments = ParamSpec("Arguments")
Model = TypeVar("Model", bound=nn.Module)

_DEFAULTS = {
    each.name: each.default
    for each in dataclasses.fields(TransformerConfig)
    if "moe" in each.name or "expert" in each.name
}
_DENSE = {"num_moe_experts": None, "moe_ffn_hidden_size": None, "moe_layer_freq": 1, "expert_model_parallel_size": 1}
# What the arguments decide, and by which of them.
_DECIDED = {
    "num_moe_experts": "num_experts",
    "moe_router_topk": "top_k",
    "moe_layer_freq": "layers",
    "moe_ffn_hidden_size": "init and granularity",
    "moe_shared_expert_intermediate_size": "shared_expert_size",
}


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
    conversion = _Conversion(recipe, indices, checkpoint, *_split_options(config_fields))

    @functools.wraps(model_provider)
    def provider(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Model:
        passed = [each for each in (*args, *kwargs.values()) if isinstance(each, TransformerConfig)]
        with _looking_dense(*conversion.configs, *passed):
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
    undo: ExitStack = field(default_factory=ExitStack)  # puts the configs back, if the conversion fails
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
                with _looking_dense(block.config):
                    self.checkpoint.load(model, groups.dp_cp)
            for config in configs:
                if not any(config is known for known in self.configs):
                    self.configs.append(config)
                self.undo.callback(vars(config).update, dict(vars(config)))
                _make_moe(config, groups, self.recipe, chosen, self.fields)
            replacements = [build_moe(layer, block, self.recipe, self.spec_options, seed) for layer in targets]
        for layer, moe in zip(targets, replacements, strict=True):
            replace_mlp(moe, layer, self.recipe)
        _join_the_log(block, gate_loss_names(router_class(self.recipe.gate)))

    def _finish(self, pp_group: ProcessGroup) -> None:
        error = self.error
        self.error = None
        with self.undo:
            with failing_together(pp_group):
                if error is not None:
                    raise error
            if self.checkpoint:
                self.checkpoint.check_all_was_read(pp_group)
            self.undo.pop_all()


def _join_the_log(block: TransformerBlock, loss_names: tuple[str, ...]) -> None:
    """Every stage logs each loss, if only a zero. Megatron reduces the log entry by entry, over all stages."""
    groups = block.pg_collection
    balancer = Balancer(block.config, groups.tp_cp, groups.tp_dp_cp)
    balancer.log_zeros(loss_names)
    block.register_forward_pre_hook(lambda block, _: balancer.log_zeros(loss_names) if block.training else None)


# The dense model's config becomes an MoE model's. It is changed in place, because the rest of Megatron reads the same
# object. The schedules scale the balance loss only if it has experts. The log averages over its `moe_layer_freq`, which
# also decides the form of a checkpoint's keys.


def _split_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config's fields, and `swap_moe`'s keywords."""
    keywords = swap_keywords()
    refuse_options(options, ["moe_layer_freq"])
    if unknown := sorted(options.keys() - {*_DEFAULTS, *keywords}):
        raise ValueError(
            f"{unknown[0]} is neither an MoE field of TransformerConfig nor a keyword of swap_moe. "
            "Set other fields in the dense model's config."
        )
    fields = {name: value for name, value in options.items() if name not in keywords}
    return fields, {name: value for name, value in options.items() if name in keywords}


@contextmanager
def _looking_dense(*configs: TransformerConfig) -> Iterator[None]:
    with ExitStack() as stack:
        for config in configs:
            stack.enter_context(override_attrs(config, **_DENSE))
        yield


def _make_moe(
    config: TransformerConfig, groups: ProcessGroupCollection, recipe: Recipe, layers: list[int], options: dict
) -> None:
    check_values(config, dict.fromkeys(("fp8_param", "fp4_param"), (False,)), "moefy_provider")
    vars(config).update(_moe_fields(config, groups, recipe, layers, options))
    if config.add_bias_linear and config.expert_tensor_parallel_size > 1:
        raise ValueError("Experts with biases need initialize_model_parallel(expert_tensor_parallel_size=1).")
    check_config(config, groups.ep.size())
    config.__post_init__()  # Megatron's checks, and the fields that it derives


def _moe_fields(
    config: TransformerConfig, groups: ProcessGroupCollection, recipe: Recipe, layers: list[int], options: dict
) -> dict[str, Any]:
    """`options` override the config's own values, such as a launcher's flags, and those override the defaults."""
    given = {name: getattr(config, name) for name, default in _DEFAULTS.items() if getattr(config, name) != default}
    if config.moe_ffn_hidden_size == config.ffn_hidden_size:  # which Megatron fills in
        del given["moe_ffn_hidden_size"]
    free = {name: value for name, value in given.items() if name.startswith("moe_") and name not in _DECIDED}
    pattern = [int(index in layers) for index in range(config.num_layers)]
    fields = {
        "moe_layer_freq": 1 if all(pattern) else pattern,
        "moe_token_dispatcher_type": "alltoall",
        "expert_model_parallel_size": groups.ep.size(),  # a config without experts may not have it
        "expert_tensor_parallel_size": groups.expt_tp.size(),
    } | recipe.config_fields(config.ffn_hidden_size, free | options)
    for name, argument in _DECIDED.items():
        if given.get(name, fields[name]) != fields[name]:
            raise ValueError(
                f"The config has {name}={given[name]!r}, but {fields[name]!r} follows from {argument}. "
                "Make them agree, or leave the field unset."
            )
    if "mlp" in config.recompute_modules and "moe" not in config.recompute_modules:
        fields["recompute_modules"] = [*config.recompute_modules, "moe"]
    return fields
