"""The arguments that Megatron saves: reading them, and keeping them true."""

import argparse
import ast
import re
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from moekit.checkpoint.files.pickles import Foreign
from moekit.checkpoint.model.view import MAX_RANKS, Checkpoint, Hints, Layout
from moekit.checkpoint.settings.meaning import HYBRID_PATTERN, HYBRID_PATTERN_NAMES, hybrid_pattern
from moekit.checkpoint.settings.run_config import as_arguments, model_fields
from moekit.io.messages import RunError
from moekit.io.run_folder import CHECKPOINTS, read_header

TP, PP, EP = (f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert"))
ETP = "expert_tensor_parallel_size"
VIRTUAL = "virtual_pipeline_model_parallel_size"
LAYOUT = "pipeline_model_parallel_layout"
BLOCKS = "pipeline_model_parallel_blocks"
LIMIT = "moe_router_topk_limited_devices"
SIZES = (TP, PP, EP, ETP, VIRTUAL)
# Where a checkpoint with no `args` keeps them, since Megatron would check those: {"version": 1, "args": {...}}.
OWN_KEY = "moekit_args"
_OWN_VERSION = 1
ENDS = ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers")
COUNTED_ENDS = ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
_FIRST_TRAINERS_NAME = "num_moe_experts"  # which later versions save only as num_experts
_LISTS = ("window_size", "window_attn_skip_freq", "no_rope_freq")
_LOST = "a list that moekit 0.1.0 did not save (see --set in the run's run.json)"
_COUNT_LIMITS = {
    **dict.fromkeys(("num_layers", "num_experts", "num_attention_heads", "num_query_groups"), MAX_RANKS),
    **dict.fromkeys(("mtp_num_layers", *SIZES), MAX_RANKS),
    **dict.fromkeys(("vocab_size", "padded_vocab_size", "make_vocab_size_divisible_by", "hidden_size"), 2**40),
    **dict.fromkeys((*ENDS, "ddp_bucket_size", "data_parallel_size"), 2**40),
}
_MAX_LAYOUT_LENGTH = 4 * MAX_RANKS  # written out: a letter for each layer, and a bar for each stage


def stated_args(common: Mapping[str, Any], run_config: dict[str, Any] | None) -> dict[str, Any]:
    """run_config.yaml describes a checkpoint that has no `args`. As in Megatron, it outranks them on the layout."""
    saved = common.get("args")
    if saved is None and isinstance(own := common.get(OWN_KEY), dict):
        if own.get("version") != _OWN_VERSION:
            raise RunError(f"{OWN_KEY} has version {own.get('version')}, and this moekit reads {_OWN_VERSION}.")
        saved = own.get("args")
        if isinstance(saved, dict) and _FIRST_TRAINERS_NAME in saved:
            saved = _of_first_trainer(saved)
    saved = saved.state if isinstance(saved, Foreign) else getattr(saved, "__dict__", saved)
    args = dict(saved) if isinstance(saved, dict) else {}
    if common.get("args") is None:
        args = as_arguments(run_config) | args
    if "model_parallel_size" in args and args.get(TP) is None:
        args[TP] = args["model_parallel_size"]
    fields = model_fields(run_config)
    return args | {name: fields[name] for name in (*SIZES, LIMIT) if fields.get(name) is not None}


def _of_first_trainer(args: dict[str, Any]) -> dict[str, Any]:
    """`moekit train` 0.1.0 kept `TransformerConfig`'s names, and left out every list."""
    if "timers" in args:  # which is always None. Where None was saved, a setting that is absent was a list
        args = dict.fromkeys(_LISTS, _LOST) | args
    if "ckpt_format" not in args:  # or `moekit checkpoint` has written it since, with even stages
        ends = (args.get(f"num_layers_in_{end}_pipeline_stage") for end in ("first", "last"))
        args = args | {name: layers for name, layers in zip(ENDS, ends, strict=True) if layers is not None}
    return args


def with_lost_lists(args: dict[str, Any], iteration_folder: Path) -> dict[str, Any]:
    """While a checkpoint of that trainer lies in its run's folder, run.json has the flags that gave the lists."""
    root = iteration_folder.resolve().parent
    if _FIRST_TRAINERS_NAME not in args or root.name != CHECKPOINTS:
        return args
    given = {}
    for assignment in (read_header(root.parent) or {}).get("flags", {}).get("overrides", ()):
        name, _, text = (part.strip() for part in assignment.partition("="))
        if (name := name.replace("-", "_")) in _LISTS and args.get(name, _LOST) == _LOST:
            given[name] = None if text.isalpha() else ast.literal_eval(text)
    return args | given


def saved_args(common: Mapping[str, Any], run_config: dict[str, Any] | None, hints: Hints) -> dict[str, Any]:
    """With the user's own, and checked."""
    args = stated_args(common, run_config) | dict(hints.args)
    if "layernorm_epsilon" in hints.args and "norm_epsilon" in args:  # two names for one thing
        args["norm_epsilon"] = hints.args["layernorm_epsilon"]
    for name in ("moe_extended_tp", "gtp_weight_remat_size", "expert_gtp_weight_remat_size"):
        if args.get(name) is True or args.get(name) not in (None, 0, 1):
            raise RunError(f"The checkpoint was saved with {name}={args[name]}, whose shards are not understood.")
    check_counts(args)
    return args


def check_counts(args: Mapping[str, Any]) -> None:
    for name, limit in _COUNT_LIMITS.items():
        if (value := args.get(name)) is not None and (type(value) is not int or not 0 <= value <= limit):
            raise RunError(f"{name} is {value!r}, but should be a whole number up to {limit:,}. Correct it with --arg.")


def saved_layout(args: Mapping[str, Any], layers: int, has_experts: bool) -> Layout:
    """For a format that does not itself show where the layers were."""
    tp, pp, virtual = (args.get(name) or 1 for name in (TP, PP, VIRTUAL))
    if pp * virtual > MAX_RANKS:
        raise RunError(f"{PP}={pp} with {VIRTUAL}={virtual} is over the limit of {MAX_RANKS:,} stages.")
    first, last = (args.get(name) for name in ENDS)
    hybrid_layers = (hybrid_pattern(args) or "").partition("/")[0]
    if "|" in hybrid_layers:
        stages = [len(stage) for stage in hybrid_layers.split("|")]
    elif isinstance(args.get(LAYOUT), str):
        stages = _parse_layout(args[LAYOUT])
    elif first is not None or last is not None:
        ends = [each for each in (first, last) if each is not None]
        middle = [(layers - sum(ends)) // max(pp - len(ends), 1)] * (pp - len(ends))
        stages = [each // virtual for each in (first, *middle, last) if each is not None] * virtual
    else:
        embedding, loss = (bool(args.get(name)) for name in COUNTED_ENDS)
        stages = [(layers + embedding + loss) // (pp * virtual)] * (pp * virtual)
        stages[0] -= embedding
        stages[-1] -= loss
    if sum(stages) != layers or len(stages) % pp:
        raise RunError(f"The saved arguments do not share {layers} layers among {PP}={pp}. Correct them with --arg.")
    ep, etp = (args.get(EP) or 1, args.get(ETP) or tp) if has_experts else (1, tp)
    return Layout(tuple(stages), tp, ep, etp, len(stages) // pp)


def stand_in_layout(args: Mapping[str, Any], run_config: dict[str, Any] | None, layers: int) -> str | None:
    """Stages as even as can be, where an older Bridge saved the class of its layout and not the stages."""
    count = (args.get(PP) or 1) * (args.get(VIRTUAL) or 1)
    if args.get(LAYOUT) or not isinstance(model_fields(run_config).get(LAYOUT), dict) or not 1 < count <= MAX_RANKS:
        return None
    stages = [layers // count + (stage < layers % count) for stage in range(count)]
    return _layout_text(stages, args.get("mtp_num_layers") or 0)


def layout_args(checkpoint: Checkpoint, layout: Layout, is_nested: bool) -> dict[str, Any]:
    """What changes among `checkpoint`'s arguments."""
    stages = layout.stage_layers
    virtual = layout.virtual_stages
    is_even = len(set(stages)) == 1
    always: dict[str, Any] = {TP: layout.tp, PP: layout.pp, VIRTUAL: virtual if virtual > 1 else None}
    if_saved: dict[str, Any] = {
        **{EP: layout.ep, ETP: layout.etp, "model_parallel_size": layout.tp, f"transformer_{PP}": layout.pp},
        **{"expert_tensor_parallel_num_weight_shards": layout.etp},
        **{f"tensor_parallel_num_{kind}_shards": layout.tp for kind in ("weight", "sequence")},
        **({"sequence_parallel": False} if layout.tp == 1 else {}),
    }
    if checkpoint.num_experts:
        always |= {EP: layout.ep, ETP: layout.etp}
    is_described = is_even or any(checkpoint.args.get(name) for name in (LAYOUT, *ENDS, *COUNTED_ENDS))
    if (stages, virtual) != (checkpoint.layout.stage_layers, checkpoint.layout.virtual_stages) or not is_described:
        if_saved |= dict.fromkeys((*ENDS, LAYOUT, "num_virtual_stages_per_pipeline_rank"))
        if_saved |= dict.fromkeys((*COUNTED_ENDS, "standalone_embedding_stage"), False)
        if_saved["num_layers_per_virtual_pipeline_stage"] = stages[0] if virtual > 1 and is_even else None
        if pattern := hybrid_pattern(checkpoint.args):  # Megatron then refuses other arguments for stages
            if_saved["num_layers_per_virtual_pipeline_stage"] = None
            always |= dict.fromkeys(filter(checkpoint.args.get, HYBRID_PATTERN_NAMES), _with_bars(pattern, stages))
        elif not is_even and not is_nested:
            always[LAYOUT] = _layout_text(stages, checkpoint.args.get("mtp_num_layers") or checkpoint.has_mtp)
    if checkpoint.args.get(BLOCKS) is not None or (is_nested and not is_even):
        is_list = isinstance(checkpoint.args.get(BLOCKS), list)
        always[BLOCKS] = list(stages) if is_list else ",".join(map(str, stages))
        if not is_even:
            if_saved["pipeline_model_parallel_method"] = "block"
    return {name: value for name, value in if_saved.items() if name in checkpoint.args} | always


def common_entries(checkpoint: Checkpoint) -> dict[str, Any]:
    """What every rank saves."""
    if checkpoint.common.get("args") is None:
        return checkpoint.common | own_entry(checkpoint.args)
    return checkpoint.common | {"args": argparse.Namespace(**checkpoint.args)}


def own_entry(args: Mapping[str, Any]) -> dict[str, Any]:
    return {OWN_KEY: {"version": _OWN_VERSION, "args": dict(args)}}


def _with_bars(pattern: str, stages: Sequence[int]) -> str:
    layers, slash, depths = pattern.replace("|", "").partition("/")
    if len(layers) != sum(stages):
        raise RunError(
            f"{HYBRID_PATTERN} has {len(layers)} layers, but the model has {sum(stages)}. Correct it with --arg."
        )
    return "|".join(layers[start:end] for start, end in pairwise((0, *accumulate(stages)))) + slash + depths


def _layout_text(stages: Sequence[int], mtp_layers: int) -> str:
    return "E" + "|".join("t" * count for count in stages) + "m" * mtp_layers + "L"


def _parse_layout(text: str) -> list[int]:
    """Such as `Et*3|(tt|)*2,L`: a t for each layer, and a bar between stages."""
    text = text.replace(",", "")
    for repeat in (r"\(([^()]*)\)\*(\d{1,4})", r"(.)\*(\d{1,4})"):
        if sum(len(part) * int(count) for part, count in re.findall(repeat, text)) > _MAX_LAYOUT_LENGTH:
            raise RunError(f"{LAYOUT} is over the limit of {_MAX_LAYOUT_LENGTH:,} layers and stages.")
        text = re.sub(repeat, lambda match: match[1] * int(match[2]), text)
    return [stage.count("t") for stage in text.split("|")]
