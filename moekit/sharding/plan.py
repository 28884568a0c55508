"""A policy resolved against one model, with every check that can refuse it. Nothing here changes the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.tensor import DTensor

from moekit.config import check_config
from moekit.moe.layer import MoELayer
from moekit.sharding.layout import Sizes
from moekit.sharding.policies import POLICIES, Policy, Split


class Sparse(NamedTuple):
    block: nn.Module
    experts: nn.Module  # inside any of PEFT's wrappers
    gate: nn.Module | None  # None in a moekit layer, whose router sees to its own balance


@dataclass
class Plan:
    """A model that `moefy` converted needs no policy for `dp` and `ep`, and then has only `layers` and `sparse`."""

    policy: Policy | None
    layers: list[nn.Module] = field(default_factory=list)
    sparse: list[Sparse] = field(default_factory=list)
    splits: dict[nn.Module, Split] = field(default_factory=dict)
    embedding: Any = None
    lm_head: Any = None
    last: list[nn.Module] = field(default_factory=list)  # of the base model
    heads: list[nn.Module] = field(default_factory=list)  # beside the base model
    stage_of: dict[nn.Module, int] = field(default_factory=dict)  # every stage holds what is not in one of these
    spread_over_tp: bool = False
    ep_size: int = 1  # the ranks that the experts are spread over


def make_plan(model: nn.Module, sizes: Sizes, stage_layers: Sequence[int] | None) -> Plan:
    if not isinstance(model, nn.Module):
        raise ValueError(f"The model must be a torch.nn.Module, but is a {type(model).__name__}.")
    if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        raise ValueError(f"This {type(model).__name__} is sharded already.")
    if hasattr(model, "get_base_model"):
        raise ValueError(
            "Pass the PEFT model's get_base_model(), which holds its LoRA layers. Prompts are not sharded."
        )
    model_type = getattr(getattr(model, "config", None), "model_type", "")
    plan = Plan(POLICIES.get(model_type))
    layers = (each for each in model.modules() if isinstance(each, MoELayer))
    plan.sparse = [Sparse(each, unwrapped(each.experts), None) for each in layers]
    if plan.policy is not None:
        _resolve(plan, plan.policy, model, sizes, stage_layers)
    elif plan.sparse and sizes.pp == sizes.tp == 1 and stage_layers is None:
        plan.layers = _repeated_modules(model)
    else:
        raise ValueError(
            f"There is no policy for {type(model).__name__} (model_type {model_type!r}), only for "
            f"{', '.join(POLICIES)}. Add one with moekit.sharding.register_policy. Without one, only a model that "
            "moefy converted can be sharded, and only over dp and ep."
        )
    _check_adapters(plan, model)
    _plan_experts(plan, model, sizes)
    _check_sharing(plan, model)
    return plan


def is_parameter_wrapper(module: nn.Module) -> bool:
    """Whether it is what PEFT puts around a module, once for each of that module's `target_parameters`."""
    return _is_pefts(module) and "parameter_name" in vars(module)


def unwrapped(module: Any) -> Any:
    return module.get_base_layer() if is_parameter_wrapper(module) else module


def _is_pefts(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")


def _check_adapters(plan: Plan, model: nn.Module) -> None:
    for block, experts, gate in plan.sparse:
        parts = [*experts.modules(), *([unwrapped(block.router)] if gate is None else [])]
        if (wrapper := next(filter(_is_pefts, parts), None)) is not None:
            raise ValueError(
                f"{type(block).__name__} has PEFT's {type(wrapper).__name__} on a part that shard has to change. "
                "Adapt experts, and moekit's routers, with target_parameters."
            )
    for name, module in model.named_modules():
        if is_parameter_wrapper(module) and not hasattr(module, "get_delta_factors"):
            raise ValueError(f"{name} has target_parameters, which shard takes with PEFT 0.22 or later.")


def layer_stages(layers: int, stages: int, stage_layers: Sequence[int] | None) -> list[int]:
    """Each layer's stage. Left to itself it gives the earlier stages any extra layer, since the last has the loss."""
    if stage_layers is None:
        if layers < stages:
            raise ValueError(f"pp={stages} is more than the model's {layers} layers.")
        stage_layers = [layers // stages + (stage < layers % stages) for stage in range(stages)]
    if not isinstance(stage_layers, Sequence) or not all(type(each) is int and each > 0 for each in stage_layers):
        raise ValueError(f"stage_layers must be a list of positive integers, but is {stage_layers!r}.")
    if len(stage_layers) != stages or sum(stage_layers) != layers:
        raise ValueError(
            f"stage_layers={list(stage_layers)} has {sum(stage_layers)} layers in {len(stage_layers)} stages, "
            f"but the model has {layers} layers, and pp={stages}."
        )
    return [stage for stage, count in enumerate(stage_layers) for _ in range(count)]


def _resolve(plan: Plan, policy: Policy, model: Any, sizes: Sizes, stage_layers: Sequence[int] | None) -> None:
    for name, value in policy.requires.items():
        if (actual := getattr(model.config, name, value)) != value:
            raise ValueError(f"Sharding needs {name}={value!r} in the model's config, which has {actual!r}.")
    base = model.base_model
    plan.embedding = _find(base, policy.embedding)
    plan.layers = list(_find(base, policy.layers))
    plan.last = [_find(base, path) for path in policy.last]
    plan.heads = [] if base is model else [child for child in model.children() if child is not base]
    if model.get_output_embeddings() is not None:
        plan.lm_head = _find(model, policy.lm_head)
    plan.stage_of = {
        **dict.fromkeys((plan.embedding, *(_find(base, path) for path in policy.first)), 0),
        **dict(zip(plan.layers, layer_stages(len(plan.layers), sizes.pp, stage_layers), strict=True)),
        **dict.fromkeys((*plan.last, *plan.heads), sizes.pp - 1),
    }
    placed = {parameter for module in plan.stage_of for parameter in module.parameters()}
    if homeless := [name for name, parameter in model.named_parameters() if parameter not in placed]:
        raise ValueError(f"The policy gives {homeless[0]} no stage. Name its module in `first` or `last`.")

    if (moe := policy.moe) is not None:
        for block in _find_in_layers(plan, moe.path):
            if not isinstance(block, MoELayer) and hasattr(block, moe.experts):
                plan.sparse.append(Sparse(block, unwrapped(_find(block, moe.experts)), _find(block, moe.gate)))
        if not plan.sparse:
            raise ValueError(f"The policy's rule for {moe.path}.{moe.experts} matches nothing in the model's layers.")
    blocks = {each.block for each in plan.sparse}
    for path, split in policy.splits.items():
        plan.splits |= {module: split for module in _find_in_layers(plan, path) if module not in blocks}
    for module, split in plan.splits.items():
        _check_split(module, split, model.config, sizes.tp)
    _check_plain(plan.embedding, nn.Embedding, policy.embedding, sizes.tp)
    if plan.lm_head is not None:
        _check_plain(plan.lm_head, nn.Linear, policy.lm_head, sizes.tp)


def _find(module: nn.Module, path: str) -> Any:
    try:
        return module.get_submodule(path)
    except AttributeError:
        raise ValueError(f"The policy's rule for {path} matches nothing in {type(module).__name__}.") from None


def _find_in_layers(plan: Plan, path: str) -> list[nn.Module]:
    found = [module for layer in plan.layers for name, module in layer.named_modules() if name == path]
    if not found:
        raise ValueError(f"The policy's rule for {path} matches nothing in the model's layers.")
    return found


def _check_split(module: nn.Module, split: Split, config: object, tp: int) -> None:
    for path in (*split.columns, *split.rows):
        _check_plain(_find(module, path), nn.Linear, path, tp)
    counts = [(config, name) for name in split.heads] + [(module, name) for name in split.divide]
    named = [*counts, (config, split.dropout)] if split.dropout else counts
    for owner, name in named:
        if not hasattr(owner, name):
            raise ValueError(f"The policy's rule for {name} matches nothing in {type(owner).__name__}.")
    for owner, name in counts:
        if getattr(owner, name) % tp:
            raise ValueError(f"tp={tp} must divide the number of heads, but {name}={getattr(owner, name)}.")


def _check_plain(module: nn.Module, kind: type[nn.Module], path: str, tp: int) -> None:
    is_plain = type(module) is nn.Linear if kind is nn.Linear else isinstance(module, kind)  # a scaled embedding is
    if tp > 1 and not (is_plain and type(module.weight) is nn.Parameter):
        actual = f"{type(module).__module__}.{type(module).__name__}"
        raise ValueError(
            f"tp can split only a plain {kind.__name__}, with no adapter or quantisation: {path} is {actual}."
        )


def _repeated_modules(module: nn.Module) -> list[nn.Module]:
    """The entries of the outermost module lists, which are a transformer's layers."""
    if isinstance(module, nn.ModuleList):
        return [each for each in dict.fromkeys(module) if not isinstance(each, nn.ModuleList | nn.ModuleDict)]
    return [each for child in module.children() for each in _repeated_modules(child)]


def _plan_experts(plan: Plan, model: nn.Module, sizes: Sizes) -> None:
    if sizes.ep > 1 and not plan.sparse:
        raise ValueError(f"ep={sizes.ep} needs experts, and this {type(model).__name__} has none. Use dp, or moefy it.")
    counts = {len(next(each.experts.parameters())) for each in plan.sparse}
    if uneven := [count for count in counts if count % sizes.ep]:
        raise ValueError(f"ep={sizes.ep} must divide the number of experts, which is {uneven[0]}.")
    plan.spread_over_tp = all(count % (sizes.ep * sizes.tp) == 0 for count in counts)
    plan.ep_size = sizes.ep * sizes.tp if plan.spread_over_tp else sizes.ep
    for block, _, _ in plan.sparse:
        if isinstance(block, MoELayer):
            if unwrapped(block.router).ep_size > 1:
                raise ValueError("The model's experts are spread already. Convert it without ep_group.")
            check_config(block.config, plan.ep_size)


def _check_sharing(plan: Plan, model: nn.Module) -> None:
    """FSDP gathers each layer by itself, and a stage knows of no tie but the head's."""
    owners = {module: unit for unit in (*plan.stage_of, *plan.layers) for module in unit.modules()}
    owners[plan.lm_head] = plan.embedding
    seen: dict[nn.Parameter, tuple[str, object]] = {}
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(path, recurse=False):
            first, owner = seen.setdefault(parameter, (name, owners.get(module)))
            if owner is not owners.get(module):
                raise ValueError(f"{name} is tied to {first}. Only the LM head may be tied, and to the embedding.")
