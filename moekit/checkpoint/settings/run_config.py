"""run_config.yaml, in which Megatron-Bridge and newer Megatrons describe a run: reading it, and keeping it true."""

import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from moekit.checkpoint.files.folders import RUN_CONFIG
from moekit.checkpoint.settings.meaning import SETTINGS
from moekit.io.messages import RunError
from moekit.io.text_files import read_text

_MAX_BYTES = 4 * 2**20
# Megatron's argument for a field of the model, where that is not the field's own name.
_ARGUMENTS = {
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
    "num_moe_experts": "num_experts",
    "seq_length": "max_position_embeddings",
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
}
# All attention but the latent kind reads these, and not the field that has the argument's own name.
_OF_YARN = {f"yarn_{name}": name for name in ("rotary_scaling_factor", "mscale", "mscale_all_dim")}
_ROUNDING = "yarn_correction_range_round_to_int"
# What decides how the optimizer's state is laid out, by section and field.
_OF_TRAINING = {
    ("ddp", "overlap_grad_reduce"): "overlap_grad_reduce",
    ("ddp", "bucket_size"): "ddp_bucket_size",
    ("ddp", "num_buckets"): "ddp_num_buckets",
    ("ddp", "grad_reduce_in_fp32"): "accumulate_allreduce_grads_in_fp32",
    ("optimizer", "decoupled_lr"): "decoupled_lr",
    ("optimizer", "apply_wd_to_qk_layernorm"): "apply_wd_to_qk_layernorm",
    ("optimizer", "overlap_param_gather_with_optimizer_step"): "overlap_param_gather_with_optimizer_step",
}
_NEGATED = {"no_save_optim": "save_optim", "no_save_rng": "save_rng"}
_LAYOUT = "pipeline_model_parallel_layout"
_LAYOUT_LETTERS = {"embedding": "E", "decoder": "t", "mtp": "m", "loss": "L"}
# The code that computes just what the model's fields say. Other code, such as Gemma's or Llama 4's, adds its own.
_PLAIN_LAYERS = ("megatron.core.", "transformer_engine.", "moekit.", "megatron.bridge.models.gpt_provider.")
_PLAIN_MODELS = re.compile(
    r"megatron\.(bridge|training)\.models\.(gpt|gpt_provider|mla_provider"
    r"|(?P<family>llama|mistral|qwen|deepseek|kimi|gpt_oss)\.(?P=family)2?_provider|glm\.glm45_provider)\."
)


def read_run_config(folder: Path) -> dict[str, Any] | None:
    if not (path := folder / RUN_CONFIG).exists():
        return None
    try:
        config = yaml.load(read_text(path, max_bytes=_MAX_BYTES), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise RunError(f"{path} is not plain YAML: {error}") from None
    if not isinstance(config, dict):
        raise RunError(f"{path} should hold a mapping, but holds {type(config).__name__}.")
    return config


def run_config_text(config: dict[str, Any]) -> str:
    return yaml.dump(config, Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper), sort_keys=False, allow_unicode=True)


def model_fields(config: Mapping[str, Any] | None) -> dict[str, Any]:
    """Bridge's providers have them all in one section, and Megatron's own configs keep some under `transformer`."""
    model = _section(config, "model")
    return model | _section(model, "transformer")


def as_arguments(config: Mapping[str, Any] | None) -> dict[str, Any]:
    """The whole description, by the names of Megatron's arguments."""
    fields = model_fields(config)
    args = {_ARGUMENTS.get(name, name): value for name, value in fields.items() if _is_setting(name, value)}
    for name in fields.keys() & SETTINGS.union(_ARGUMENTS, _OF_YARN):
        if not _is_setting(name, fields[name]):  # so that it is refused, and not taken to be off
            args[_ARGUMENTS.get(name, name)] = f"an object in {RUN_CONFIG}"
    if not args.get("multi_latent_attention"):
        args |= {ours: args[theirs] for theirs, ours in _OF_YARN.items() if theirs in args}
    if _ROUNDING in args and args[_ROUNDING] is None:  # Megatron's flag then means true, but GPTModel takes it as false
        args[_ROUNDING] = False
    for (section, name), argument in _OF_TRAINING.items():
        if name in (own := _section(config, section)) and _is_setting(name, own[name]):
            args[argument] = own[name]
    if "share_embeddings_and_output_weights" in args:
        args["untie_embeddings_and_output_weights"] = not args.pop("share_embeddings_and_output_weights")
    if "num_query_groups" in args:
        args["group_query_attention"] = args["num_query_groups"] not in (None, args.get("num_attention_heads"))
    if args.get("scale_factor") is not None:  # Bridge's older Llama 3.1 classes rescale by it, whatever else is set
        args |= {"use_rope_scaling": True, "rope_scaling_factor": args.pop("scale_factor")}
    if args.get("should_pad_vocab") is False:
        args["make_vocab_size_divisible_by"] = 1
    if isinstance(stages := fields.get(_LAYOUT), list):
        args[_LAYOUT] = _layout_text(stages)
    return args | _activation(fields) | _own_code(_section(config, "model"))


def changed_run_config(config: dict[str, Any] | None, changes: Mapping[str, Any]) -> dict[str, Any] | None:
    names = {argument: name for name, argument in _ARGUMENTS.items()}
    fields = {names.get(name, name): value for name, value in changes.items()}
    fields |= {theirs: not changes[ours] for ours, theirs in _NEGATED.items() if ours in changes}
    config = copy.deepcopy(config)
    for section in _sections(config):
        section.update({name: value for name, value in fields.items() if name in section})
        if section.get("should_pad_vocab") is False and "padded_vocab_size" in changes:
            section["vocab_size"] = changes["padded_vocab_size"]
    return config


def _section(config: Mapping[str, Any] | None, name: str) -> dict[str, Any]:
    section = (config or {}).get(name)
    return section if isinstance(section, dict) else {}


def _is_setting(name: object, value: Any) -> bool:
    """The others stand for functions and objects."""
    values = value if isinstance(value, list) else [value]
    is_plain = all(isinstance(each, int | float | str | None) for each in values)
    return is_plain and isinstance(name, str) and not name.startswith("_")


def _activation(fields: Mapping[str, Any]) -> dict[str, bool]:
    function = fields.get("activation_func")
    function = function.get("_target_") if isinstance(function, dict) else function
    if not isinstance(function, str) or "gated_linear_unit" not in fields:
        return {}
    name = function.rpartition(".")[2]
    is_gated = bool(fields["gated_linear_unit"])
    return {
        "swiglu": is_gated and name == "silu",
        "quick_geglu": is_gated and name == "quick_gelu",
        "squared_relu": name == "squared_relu",
    }


def _own_code(model: Mapping[str, Any]) -> dict[str, str]:
    """The model's class and the code that builds its layers, unless they are plain."""
    found = {}
    if isinstance(target := model.get("_target_"), str) and not _PLAIN_MODELS.match(target):
        found["model_provider"] = target
    for spec in map(model.get, ("mtp_layer_spec", "mtp_layer_spec_transform", "transformer_layer_spec")):
        for target in (spec, *(section.get("_target_") for section in _sections(spec))):  # a ModuleSpec names its parts
            if isinstance(target, str) and not target.startswith(_PLAIN_LAYERS):
                found["spec"] = target
    return found


def _layout_text(stages: list) -> str:
    if not all(isinstance(stage, list) and all(str(each) in _LAYOUT_LETTERS for each in stage) for stage in stages):
        raise RunError(f"{_LAYOUT} in {RUN_CONFIG} should list each stage's parts, of {', '.join(_LAYOUT_LETTERS)}.")
    return "|".join("".join(map(_LAYOUT_LETTERS.__getitem__, stage)) for stage in stages)


def _sections(tree: Any) -> list[dict]:
    found: dict[int, dict] = {}  # by identity, since YAML may repeat a mapping, even inside itself
    waiting = [tree]
    while waiting:
        if isinstance(section := waiting.pop(), dict) and id(section) not in found:
            found[id(section)] = section
            waiting += section.values()
    return list(found.values())
