"""What the readers share: learning each tensor's traits, and making sure that none is missing."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from moekit.checkpoint.model import names
from moekit.checkpoint.model.placement import usual_home
from moekit.checkpoint.model.splits import Split, Unknown, find_split, matches, parse_split
from moekit.checkpoint.model.tiled import Shape, Tiled
from moekit.checkpoint.model.view import Checkpoint, Hints, Rank, Traits
from moekit.families.fields import check_expert_count
from moekit.io.messages import RunError

ExtraStates = dict[str, dict[Rank, Any]]
HEAD_STATE = f"output_layer{names.EXTRA_STATE}"  # which a GPTModel saves only in the per-rank format
_MODULE = re.compile(r"\.(self_attention|in_proj|mlp|experts|tid2eid)\b")
_LINEAR = re.compile(r"\.(linear_(qkv|proj|fc1|fc2|q_proj|(q|kv)_(down|up)_proj)|eh_proj|fc[12]_latent_proj)$")


def find_splits(
    spellings: Mapping[str, str], shapes: Mapping[str, Shape], args: Mapping[str, Any], hints: Hints
) -> dict[str, Split | None]:
    given = {pattern: parse_split(pattern, text) for pattern, text in hints.splits.items()}
    for pattern in given:
        if not any(matches(pattern, name) or matches(pattern, spellings[name]) for name in shapes):
            raise RunError(f"--split {pattern} matches no tensor.")
    has_fused_norms = any(".layer_norm_" in each for each in spellings.values())
    fused = has_fused_norms or args.get("transformer_impl", "local") != "local"
    return {name: find_split(name, spellings[name], shapes, given, fused) for name in shapes}


def gpt_traits(
    weights: dict[str, Tiled], extra_states: ExtraStates, args: Mapping[str, Any], hints: Hints
) -> tuple[dict[str, Tiled], dict[str, Traits], ExtraStates]:
    """For whole tensors that come with no order or spelling of their own: those of a Megatron-Core GPTModel."""
    if args.get("transformer_impl", "local") not in ("local", "transformer_engine", "inference_optimized"):
        raise RunError(f"transformer_impl is {args['transformer_impl']}, and not local or transformer_engine.")
    fused = args.get("transformer_impl", "local") != "local"
    extra_states = (extra_states or empty_extra_states(weights, fused)) | {HEAD_STATE: {Rank(): None}}
    grouped = bool((fused and args.get("moe_grouped_gemm")) or args.get("moe_single_grouped_weight"))
    spellings = {name: names.spell(name, weights, fused, grouped) for name in (*weights, *extra_states)}
    if "mtp_use_repeated_layer" in args:  # the versions of Megatron that have this option have the newer name
        spellings = {name: each.replace(".transformer_layer.", ".mtp_model_layer.") for name, each in spellings.items()}
    splits = find_splits(spellings, {name: each.shape for name, each in weights.items()}, args, hints)
    order = sorted(weights, key=lambda name: names.place_in_gpt(spellings[name]) or (len(weights),))
    traits = {
        name: Traits(spellings[name], splits.get(name) or Unknown(), usual_home(name))
        for name in (*order, *extra_states)
    }
    return {name: weights[name] for name in order}, traits, extra_states


def empty_extra_states(weights: Mapping[str, Any], transformer_engine: bool) -> ExtraStates:
    """Megatron cannot load without these, though only FP8 puts anything in them."""
    found = []
    for name in weights:
        module = name.removesuffix(".weight")
        is_lone_norm = module.endswith("norm") and names.fuse_norm(name, weights, before_experts=False) == name
        if _LINEAR.search(module) or (transformer_engine and is_lone_norm):
            found.append(module)
        if transformer_engine and module.endswith(".self_attention.linear_proj"):
            found.append(module.replace(".linear_proj", ".core_attention"))
    return {module + names.EXTRA_STATE: {Rank(): None} for module in found}


def check_complete(checkpoint: Checkpoint) -> None:
    """No layer or expert is missing, and none lacks a tensor that others of its kind have."""
    layers: dict[int, set[str]] = defaultdict(set)
    for name in checkpoint.weights:
        if (layer := names.layer_of(name)) is not None:
            layers[layer].add(name)
    count = checkpoint.args.get("num_layers") or len(layers)
    if not layers or sorted(layers) != list(range(count)):
        raise RunError(f"{checkpoint.folder} should have layers 0 to {count - 1}, but has {sorted(layers) or 'none'}.")
    wanted = _of_all_experts(checkpoint) | _of_all_layers(checkpoint, layers)
    if not checkpoint.is_tied and names.EMBEDDING in checkpoint.weights:
        wanted.add(names.OUTPUT)
    if missing := wanted - checkpoint.weights.keys():
        raise RunError(f"{checkpoint.folder} lacks {names.some(missing)}.")


def _of_all_experts(checkpoint: Checkpoint) -> set[str]:
    """What one expert of a layer has, for each that the layer's router can choose."""
    blocks: dict[str, set[str]] = defaultdict(set)
    for name in checkpoint.weights:
        if names.expert_of(name) is not None:
            block, _, rest = name.partition(".experts.")
            blocks[block].add(rest.partition(".")[2])
    wanted = set()
    for block, parts in blocks.items():
        router = checkpoint.weights.get(f"{block}.router.weight")
        experts = max(checkpoint.num_experts, router.shape[0] if router else checkpoint.args.get("num_experts") or 0)
        check_expert_count(experts, len(blocks), checkpoint.folder)
        wanted |= {f"{block}.experts.{expert}.{part}" for expert in range(experts) for part in parts}
    return wanted


def _of_all_layers(checkpoint: Checkpoint, layers: Mapping[int, set[str]]) -> set[str]:
    """What one layer has, for each with the same modules. A fork's own tensors may come and go."""
    kinds: dict[frozenset[str], list[int]] = defaultdict(list)
    for layer, own in layers.items():
        kinds[frozenset(_MODULE.findall(" ".join(own)))].append(layer)
    known = {name for name in checkpoint.weights if isinstance(checkpoint.traits[name].split, Split)}
    wanted = set()
    for alike in kinds.values():
        in_first = {names.renumber(name, -layer, 0) for layer in alike for name in layers[layer] & known}
        wanted |= {names.renumber(name, layer, 0) for layer in alike for name in in_first}
    return wanted
