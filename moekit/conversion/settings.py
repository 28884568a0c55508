"""A converted model's MoE settings, as the value of "moekit" in its config.json.

{"format_version": 1, "groups": [{"layers": [0, 2], "gate": "naive", "config": {"num_moe_experts": 8, ...}}]}
"""

import copy
import json
from dataclasses import fields
from typing import Any, NamedTuple

from torch import nn

from moekit.config import MoEConfig
from moekit.conversion.converted import ConvertedMLP
from moekit.conversion.mlps import find_mlps
from moekit.router.gates import GATES
from moekit.router.router import Router

KEY = "moekit"
FORMAT_VERSION = 1

# `from_pretrained` would give a converted model random dense MLPs, whatever its model_type. But transformers refuses
# a config with a fusion that it does not know, and quotes the name. Configs and tokenizers load as ever.
FUSIONS_KEY = "fusion_config"
NOTICE = f"{KEY}'s MoE layers. Load this model with moekit.load_moefied, or call moekit.hf.register() first."

# These come from the dense model or the machine, or matter only before there are weights.
_NOT_STORED = {
    *("hidden_size", "ffn_hidden_size", "gated_linear_unit", "activation_func", "add_bias_linear", "params_dtype"),
    *("backend", "init_method", "output_layer_init_method", "perform_initialization"),
}
_DEFAULTS = {each.name: each.default for each in fields(MoEConfig) if each.name not in _NOT_STORED}
# These give a layer's weights their meaning. Others, such as a loss's coefficient, may change during training.
_ROUTING = (
    *("gate", "moe_router_topk", "moe_router_pre_softmax", "moe_router_score_function", "group_score"),
    *("moe_router_topk_scaling_factor", "moe_router_num_groups", "moe_router_group_topk", "moe_apply_probs_on_input"),
)


class LayerSettings(NamedTuple):
    gate: str | type[Router]
    config: dict[str, Any]


class _LiveSettings(dict):
    """The settings in `owner`, a transformers config. Saving deep-copies them, which reads the layers' live values."""

    def __init__(self, owner: object, layers: dict[int, tuple[str, MoEConfig]]) -> None:
        super().__init__(_as_stored(layers))
        self.owner = owner
        self.layers = layers

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        if id(self.owner) in memo:  # the config itself is being copied, perhaps with the model
            return _LiveSettings(memo[id(self.owner)], copy.deepcopy(self.layers, memo))
        return _as_stored(self.layers)


def settings_of(model: nn.Module) -> dict[str, Any]:
    return _as_stored(_converted_layers(model))


def _converted_layers(model: nn.Module) -> dict[int, tuple[str, MoEConfig]]:
    """By its index, each one's stored name for its gate, and its config."""
    layers: dict[int, Any] = {}
    for index, paths in enumerate(find_mlps(model)):
        if isinstance(layer := model.get_submodule(paths[0]), ConvertedMLP):
            layers[index] = layer.gate if isinstance(layer.gate, str) else f"class {layer.gate.__name__}", layer.config
    return layers


def _as_stored(layers: dict[int, tuple[str, MoEConfig]]) -> dict[str, Any]:
    groups: dict[str, list[int]] = {}
    for index, (gate, config) in layers.items():
        changed = {name: value for name, value in vars(config).items() if value != _DEFAULTS.get(name, value)}
        groups.setdefault(json.dumps({"gate": gate, "config": changed}), []).append(index)
    entries = [{"layers": indices, **json.loads(text)} for text, indices in groups.items()]
    return {"format_version": FORMAT_VERSION, "groups": entries}


def record_settings(model: nn.Module) -> None:
    """Put them and the notice in the config of each transformers model in `model`, for whatever saves it."""
    for module in reversed(list(model.modules())):  # the outermost has the last word on a config that several share
        if can_hold_settings(module) and (layers := _converted_layers(module)):
            config = module.config
            setattr(config, KEY, _LiveSettings(config, layers))
            setattr(config, FUSIONS_KEY, {**(getattr(config, FUSIONS_KEY, None) or {}), NOTICE: True})


def can_hold_settings(module: nn.Module) -> bool:
    return hasattr(module, "save_pretrained") and hasattr(getattr(module, "config", None), "save_pretrained")


def parse_settings(settings: Any, source: object, own_gate: type[Router] | None) -> dict[int, LayerSettings]:
    """By layer index. A file only names a gate of the user's own, and never says where to import it from."""
    if not isinstance(settings, dict):
        raise ValueError(f'{source} is not a converted model: its config.json has no "{KEY}" settings.')
    if (version := settings.get("format_version")) != FORMAT_VERSION:
        raise ValueError(f"{source} has format version {version}, and this moekit reads {FORMAT_VERSION}.")
    by_layer: dict[int, LayerSettings] = {}
    for group in _groups(settings, source, at_least=1):
        if unknown := sorted(group["config"].keys() - _DEFAULTS.keys()):
            raise ValueError(f"{source} has the setting {unknown[0]}, which this moekit does not know.")
        if (gate := group["gate"] if group["gate"] in GATES else own_gate) is None:
            raise ValueError(f"{source} has a gate of your own, {group['gate']}. Pass that class as gate=.")
        by_layer |= dict.fromkeys(group["layers"], LayerSettings(gate, group["config"]))
    if own_gate is not None and all(each.gate is not own_gate for each in by_layer.values()):
        raise ValueError(f"gate= is for a model that was saved with a gate of your own, and {source} was not.")
    return by_layer


def check_same_routing(stored: Any, model: nn.Module, source: object) -> None:
    """Raise if weights that were saved with the settings `stored` would be routed otherwise in `model`."""
    ours = _routing(settings_of(model), "The model")
    if stored is None and ours:
        raise ValueError(
            f"{source} is dense, and this model is converted. Load it with from_pretrained and then call moefy: on "
            "rank 0 alone, if the others convert a model on the meta device."
        )
    theirs = _routing(stored, source) if stored is not None else {}
    for layer, name in sorted(ours.keys() | theirs.keys()):
        if (there := theirs.get((layer, name))) != (here := ours.get((layer, name))):
            raise ValueError(f"Layer {layer} has {name}={there!r} in {source}, and {here!r} in this model.")


def _routing(settings: Any, source: object) -> dict[tuple[int, str], Any]:
    return {
        (layer, name): (_DEFAULTS | group["config"] | {"gate": group["gate"]})[name]
        for group in _groups(settings, source, at_least=0)
        for layer in group["layers"]
        for name in _ROUTING
    }


def _groups(settings: Any, source: object, at_least: int) -> list[dict[str, Any]]:
    groups = settings.get("groups") if isinstance(settings, dict) else None
    if not (isinstance(groups, list) and len(groups) >= at_least and all(map(_is_group, groups))):
        raise ValueError(f'The "{KEY}" settings of {source} need "groups", each with "layers", "gate" and "config".')
    return groups


def _is_group(group: Any) -> bool:
    kinds = {"layers": list, "gate": str, "config": dict}
    well_formed = isinstance(group, dict) and all(isinstance(group.get(key), kind) for key, kind in kinds.items())
    return well_formed and "num_moe_experts" in group["config"] and all(type(each) is int for each in group["layers"])
