"""The arguments that Megatron saves, in `args` and in run_config.yaml: reading them, and keeping them true."""

import argparse
import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from moekit.checkpoint.folders import RUN_CONFIG
from moekit.checkpoint.layout import MAX_RANKS, Layout
from moekit.checkpoint.pickles import Foreign
from moekit.checkpoint.view import Checkpoint, Hints
from moekit.io.messages import RunError
from moekit.io.text_files import read_text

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
_ENDS = ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers")
_COUNTED_ENDS = ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
# What run_config.yaml calls an argument, where that is not the argument's own name.
_IN_RUN_CONFIG = {
    _ENDS[0]: "num_layers_in_first_pipeline_stage",
    _ENDS[1]: "num_layers_in_last_pipeline_stage",
}
_NEGATED_IN_RUN_CONFIG = {"no_save_optim": "save_optim", "no_save_rng": "save_rng"}
_MAX_RUN_CONFIG_BYTES = 4 * 2**20
_MAX_LAYOUT_LENGTH = 4 * MAX_RANKS  # written out: a letter for each layer, and a bar for each stage


def read_run_config(folder: Path) -> dict[str, Any] | None:
    if not (path := folder / RUN_CONFIG).exists():
        return None
    try:
        config = yaml.load(
            read_text(path, max_bytes=_MAX_RUN_CONFIG_BYTES), getattr(yaml, "CSafeLoader", yaml.SafeLoader)
        )
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise RunError(f"{path} is not plain YAML: {error}") from None
    if not isinstance(config, dict):
        raise RunError(f"{path} should hold a mapping, but holds {type(config).__name__}.")
    return config


def run_config_text(config: dict[str, Any]) -> str:
    return yaml.dump(config, Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper), sort_keys=False, allow_unicode=True)


def saved_args(common: Mapping[str, Any], run_config: dict[str, Any] | None, hints: Hints) -> dict[str, Any]:
    """As in Megatron, run_config.yaml outranks `args` on the parallel sizes."""
    saved = common.get("args")
    if saved is None and isinstance(own := common.get(OWN_KEY), dict):
        if own.get("version") != _OWN_VERSION:
            raise RunError(f"{OWN_KEY} has version {own.get('version')}, and this moekit reads {_OWN_VERSION}.")
        saved = own.get("args")
    saved = saved.state if isinstance(saved, Foreign) else getattr(saved, "__dict__", saved)
    args = dict(saved) if isinstance(saved, dict) else {}
    if "model_parallel_size" in args and args.get(TP) is None:
        args[TP] = args["model_parallel_size"]
    model = (run_config or {}).get("model")
    for section in (model, model.get("transformer") or {}) if isinstance(model, dict) else ():
        args |= {name: section[name] for name in (*SIZES, LIMIT) if section.get(name) is not None}
    args |= hints.args
    if "layernorm_epsilon" in hints.args and "norm_epsilon" in args:  # two names for one thing
        args["norm_epsilon"] = hints.args["layernorm_epsilon"]
    for name in ("moe_extended_tp", "gtp_weight_remat_size", "expert_gtp_weight_remat_size"):
        if args.get(name) is True or args.get(name) not in (None, 0, 1):
            raise RunError(f"The checkpoint was saved with {name}={args[name]}, whose shards are not understood.")
    check_counts(args)
    return args


def check_counts(args: Mapping[str, Any]) -> None:
    for name in ("num_layers", "num_experts", "num_attention_heads", "num_query_groups", "mtp_num_layers", *SIZES):
        _check_count(args, name, MAX_RANKS)
    for name in ("vocab_size", "make_vocab_size_divisible_by", "ddp_bucket_size", "data_parallel_size"):
        _check_count(args, name, 2**40)


def saved_layout(args: Mapping[str, Any], layers: int, has_experts: bool) -> Layout:
    """For a format that does not itself show where the layers were."""
    tp, pp, virtual = (args.get(name) or 1 for name in (TP, PP, VIRTUAL))
    if pp * virtual > MAX_RANKS:
        raise RunError(f"{PP}={pp} with {VIRTUAL}={virtual} is over the limit of {MAX_RANKS:,} stages.")
    first, last = (args.get(name) for name in _ENDS)
    if isinstance(args.get(LAYOUT), str):
        stages = _parse_layout(args[LAYOUT])
    elif first is not None or last is not None:
        ends = [each for each in (first, last) if each is not None]
        middle = [(layers - sum(ends)) // max(pp - len(ends), 1)] * (pp - len(ends))
        stages = [each // virtual for each in (first, *middle, last) if each is not None] * virtual
    else:
        embedding, loss = (bool(args.get(name)) for name in _COUNTED_ENDS)
        stages = [(layers + embedding + loss) // (pp * virtual)] * (pp * virtual)
        stages[0] -= embedding
        stages[-1] -= loss
    if sum(stages) != layers or len(stages) % pp:
        raise RunError(f"The saved arguments do not share {layers} layers among {PP}={pp}. Correct them with --arg.")
    ep, etp = (args.get(EP) or 1, args.get(ETP) or tp) if has_experts else (1, tp)
    return Layout(tuple(stages), tp, ep, etp, len(stages) // pp)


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
    is_described = is_even or any(checkpoint.args.get(name) for name in (LAYOUT, *_ENDS, *_COUNTED_ENDS))
    if (stages, virtual) != (checkpoint.layout.stage_layers, checkpoint.layout.virtual_stages) or not is_described:
        if_saved |= dict.fromkeys((*_ENDS, LAYOUT, "num_virtual_stages_per_pipeline_rank"))
        if_saved |= dict.fromkeys((*_COUNTED_ENDS, "standalone_embedding_stage"), False)
        if_saved["num_layers_per_virtual_pipeline_stage"] = stages[0] if virtual > 1 and is_even else None
        if not is_even and not is_nested:
            mtp = "m" * (checkpoint.args.get("mtp_num_layers") or checkpoint.has_mtp)
            always[LAYOUT] = "E" + "|".join("t" * count for count in stages) + mtp + "L"
    if checkpoint.args.get(BLOCKS) is not None or (is_nested and not is_even):
        is_list = isinstance(checkpoint.args.get(BLOCKS), list)
        always[BLOCKS] = list(stages) if is_list else ",".join(map(str, stages))
        if not is_even:
            if_saved["pipeline_model_parallel_method"] = "block"
    return {name: value for name, value in if_saved.items() if name in checkpoint.args} | always


def changed_run_config(config: dict[str, Any] | None, changes: Mapping[str, Any]) -> dict[str, Any] | None:
    fields = {_IN_RUN_CONFIG.get(name, name): value for name, value in changes.items()}
    fields |= {theirs: not changes[ours] for ours, theirs in _NEGATED_IN_RUN_CONFIG.items() if ours in changes}
    config = copy.deepcopy(config)
    for section in _sections(config):
        if section.get("should_pad_vocab") is False and "padded_vocab_size" in changes:
            section["vocab_size"] = changes["padded_vocab_size"]
        section.update({name: value for name, value in fields.items() if name in section})
    return config


def common_entries(checkpoint: Checkpoint) -> dict[str, Any]:
    """What every rank saves."""
    if checkpoint.common.get("args") is None:
        return checkpoint.common | own_entry(checkpoint.args)
    return checkpoint.common | {"args": argparse.Namespace(**checkpoint.args)}


def own_entry(args: Mapping[str, Any]) -> dict[str, Any]:
    return {OWN_KEY: {"version": _OWN_VERSION, "args": dict(args)}}


def _sections(tree: Any) -> list[dict]:
    found: dict[int, dict] = {}  # by identity, since YAML may repeat a mapping, even inside itself
    waiting = [tree]
    while waiting:
        if isinstance(section := waiting.pop(), dict) and id(section) not in found:
            found[id(section)] = section
            waiting += section.values()
    return list(found.values())


def _check_count(args: Mapping[str, Any], name: str, limit: int) -> None:
    if (value := args.get(name)) is not None and (type(value) is not int or not 0 <= value <= limit):
        raise RunError(f"{name} is {value!r}, but should be a whole number up to {limit:,}. Correct it with --arg.")


def _parse_layout(text: str) -> list[int]:
    """Such as `Et*3|(tt|)*2,L`: a t for each layer, and a bar between stages."""
    text = text.replace(",", "")
    for repeat in (r"\(([^()]*)\)\*(\d{1,4})", r"(.)\*(\d{1,4})"):
        if sum(len(part) * int(count) for part, count in re.findall(repeat, text)) > _MAX_LAYOUT_LENGTH:
            raise RunError(f"{LAYOUT} is over the limit of {_MAX_LAYOUT_LENGTH:,} layers and stages.")
        text = re.sub(repeat, lambda match: match[1] * int(match[2]), text)
    return [stage.count("t") for stage in text.split("|")]
