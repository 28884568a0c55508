"""The dense model's config.json, and the MoE's that means the same.

The families' defaults differ: a Llama's rope_theta is 10⁴ and a Mixtral's 10⁶. So transformers first resolves the dense
config, in whichever spelling it has, and every field is then written out.
"""

import copy
import dataclasses
import json
import math
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from moekit.conversion.recipe import Recipe
from moekit.families import UPCYCLED
from moekit.families.fields import check_config_counts
from moekit.families.settings.experts import LISTED_LAYERS_ARE_DENSE
from moekit.io.messages import RunError

_REFUSED = {
    "quantization_config": "quantised weights cannot be cut into experts. Start from the unquantised model",
    "auto_map": "the model brings code of its own, which is never run. If transformers' class serves, remove the field",
    "per_layer_config": "all layers must have one shape",
    "transformers_weights": "weights are read only under their standard file names",
}


def dense_config(fields: dict[str, Any], path: Path) -> PreTrainedConfig:
    """What transformers makes of the `fields` of the file at `path`, if an MoE family can hold that."""
    kind = fields.get("model_type")
    if not isinstance(kind, str) or kind not in UPCYCLED:
        raise RunError(f"{path} has model_type {json.dumps(kind)}, but only {', '.join(UPCYCLED)} can be upcycled.")
    for name, reason in _REFUSED.items():
        if fields.get(name):
            raise RunError(f"{path} has {name}: {reason}.")
    check_config_counts(fields, path)
    try:
        dense = CONFIG_MAPPING[kind].from_dict(copy.deepcopy(fields))
    except Exception as error:  # its checks raise several kinds
        raise RunError(f"transformers refuses {path}: {error}") from None
    theta = dense.rope_parameters.get("rope_theta")
    if not isinstance(theta, int | float) or not 0 < theta < math.inf:
        raise RunError(f"{path} has rope_theta {json.dumps(theta)}, which must be a positive number.")
    for name in dense.architectures or ():
        if not name.endswith("ForCausalLM"):
            raise RunError(f"{path} describes a {name}, but only causal language models can be upcycled.")
    for name in ("mlp_bias", "attention_bias") if kind == "llama" else ():
        if getattr(dense, name):
            raise RunError(f"{path} has {name}, but Mixtral has no biases. moekit.moefy converts such a model.")
    return dense


def moe_config(fields: dict[str, Any], dense: PreTrainedConfig, recipe: Recipe, layers: list[int]) -> dict[str, Any]:
    """The new config.json. Fields that neither family knows are kept."""
    family = UPCYCLED[dense.model_type]
    # A stray field that the dense family ignores must not come to life.
    stray = _field_names(family.model_type) - _field_names(dense.model_type) | {"num_experts", "num_local_experts"}
    kept = {name: value for name, value in (fields | dense.to_diff_dict()).items() if name not in stray}
    for name in ("_name_or_path", "layer_types", "max_window_layers"):
        kept.pop(name, None)
    identity = {"model_type": family.model_type, "architectures": [family.architecture]}
    return kept | identity | _older_spellings(kept) | _own_fields(dense, recipe, layers)


def _field_names(model_type: str) -> set[str]:
    return {field.name for field in dataclasses.fields(CONFIG_MAPPING[model_type])}


def _older_spellings(fields: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 knows only these, and without them would take the MoE family's defaults and say nothing."""
    scaling = dict(fields["rope_parameters"])
    theta = scaling.pop("rope_theta")
    scaled = scaling != {"rope_type": "default"}
    return {"rope_theta": theta, "rope_scaling": scaling if scaled else None, "torch_dtype": fields.get("dtype")}


def _own_fields(dense: PreTrainedConfig, recipe: Recipe, layers: list[int]) -> dict[str, Any]:
    """The window and the experts, which the family's descriptor writes from Megatron's arguments."""
    family = UPCYCLED[dense.model_type]
    upcycling = family.upcycling
    assert upcycling is not None
    assert family.experts is not None
    kinds = getattr(dense, "layer_types", None) or ["sliding_attention"]  # Mistral's window is for all layers
    has_window = "sliding_window" in _field_names(dense.model_type) and "sliding_attention" in kinds
    window = dense.sliding_window if has_window else None
    is_sparse = [int(layer in layers) for layer in range(dense.num_hidden_layers)]
    if window and len(set(kinds)) > 1 and not upcycling.has_window_by_layer:
        raise RunError(
            f"Only some of the model's layers have a sliding window (layer_types, max_window_layers), but {family.name}"
            " has one for all layers or none."
        )
    if recipe.shared_expert_size and not family.experts.shared:
        raise RunError(f"--shared-expert-size is for Qwen2 models: {family.name} has no shared expert.")
    if not all(is_sparse) and LISTED_LAYERS_ARE_DENSE not in upcycling.settings:
        raise RunError(f"--layers is for Qwen models: {family.name} has no dense layers.")

    args = {
        "window_size": (window - 1, 0) if window else None,
        "num_experts": recipe.num_experts,
        "moe_router_topk": recipe.k,
        "moe_ffn_hidden_size": recipe.width(dense.intermediate_size),
        "moe_layer_freq": is_sparse,
        "moe_shared_expert_intermediate_size": recipe.shared_expert_size,
        "moe_router_pre_softmax": False,  # copies add up to the dense MLP only if their weights add up to 1
    }
    fields = dict(upcycling.fields)
    for setting in upcycling.settings:
        fields |= setting.write(args)
    if upcycling.has_window_by_layer:
        fields |= {"layer_types": kinds, "max_window_layers": dense.max_window_layers}
    return fields
