"""The dense model's `TransformerConfig` becomes an MoE model's.

It is changed in place, because the rest of Megatron reads the same object. The schedules scale the balance loss only if
it has experts. The log averages over its `moe_layer_freq`, which also decides the form of a checkpoint's keys.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig

from moekit.config import check_config, check_values
from moekit.conversion.recipe import Recipe, refuse_options
from moekit.megatron.patching import override_attrs
from moekit.megatron.specs import swap_keywords

_DEFAULTS = {
    field.name: field.default
    for field in dataclasses.fields(TransformerConfig)
    if "moe" in field.name or "expert" in field.name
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


def split_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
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
def looking_dense(*configs: TransformerConfig) -> Iterator[None]:
    with ExitStack() as stack:
        for config in configs:
            stack.enter_context(override_attrs(config, **_DENSE))
        yield


def make_moe(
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
