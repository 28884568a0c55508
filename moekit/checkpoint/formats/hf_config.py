"""A transformers config.json as Megatron's arguments, and the choice of a family for a Megatron model."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from moekit.checkpoint.settings.meaning import Args, differences, meaning, missing
from moekit.families import FAMILIES, family_of
from moekit.families.family import Family
from moekit.families.fields import check_config_counts, check_expert_count
from moekit.io.messages import RunError

_BALANCING = "moe_router_load_balancing_type"


class Config(NamedTuple):
    family: Family
    fields: dict[str, Any]  # of config.json
    args: dict[str, Any]  # Megatron's, for the same model
    is_original: bool = False  # whether a Megatron model still is what the config.json that it came from describes


def read_config(fields: Mapping[str, Any], label: object) -> Config:
    family = family_of(fields, label)
    check_config_counts(fields, label)
    for name in ("per_layer_config", *(() if family.is_released_with_code else ("auto_map",))):
        if fields.get(name):
            raise RunError(f"{label} has {name}, and such a model is not converted.")
    args = family.to_args(fields, label)
    check_expert_count(args.get("num_experts") or 0, args["num_layers"] + (args.get("mtp_num_layers") or 0), label)
    return Config(family, dict(fields), args)


def make_config(args: Args, original: Config | None) -> Config:
    """For a Megatron model. The `original` that it was converted from is kept, if that still describes it."""
    if original:
        args = {"max_position_embeddings": original.args["max_position_embeddings"], **args}
    if lacking := missing(args) + ([] if args.get("max_position_embeddings") else ["max_position_embeddings"]):
        flags = " ".join(f"--arg {name}=VALUE" for name in lacking)
        raise RunError(f"config.json needs settings that the checkpoint does not say. Give them as {flags}")
    if original and (config := _as_before(original, args)):
        return config
    return _of_first_family(args)


def _as_before(original: Config, args: Args) -> Config | None:
    """transformers keeps the number of MTP layers in the config of a model that it saved without them."""
    sizes = {name: args[name] for name in ("vocab_size", "max_position_embeddings")}
    changed = {name: size for name, size in sizes.items() if size != original.args[name]}
    before = original.args | changed | ({} if args.get("mtp_num_layers") else {"mtp_num_layers": None})
    if differences(meaning(args), meaning(before)):
        return None
    fields = {name: value for name, value in original.fields.items() if name != "quantization_config"}
    return Config(original.family, fields | changed, before, is_original=True)


def _of_first_family(args: Args) -> Config:
    """Each family writes its nearest config, and reads that back."""
    wanted = meaning(args)
    balancing = {_BALANCING: args.get(_BALANCING) or "aux_loss"}  # of which the meaning keeps only Sinkhorn
    args = {**args, **wanted, **balancing}
    args["ffn_hidden_size"] = args.get("ffn_hidden_size") or args["moe_ffn_hidden_size"]
    failures = []
    for family in FAMILIES:
        if bool(family.experts) != bool(args["num_experts"]):
            continue
        fields = family.to_config(args)
        try:
            config = read_config(fields, f"{family.name}'s config")
            reasons = _reasons(wanted, meaning(config.args))
        except RunError as error:
            reasons = [*_reasons(wanted, family.constants), str(error).removesuffix(".")]
        if not reasons:
            return config
        failures.append((len(differences(wanted, family.constants)), len(reasons), family, reasons))
    *_, family, reasons = min(failures, key=lambda failure: failure[:2])
    raise RunError(
        f"No transformers family here can express the model. The nearest is {family.name}, but: {'; '.join(reasons)}. "
        "If you can do without a setting, replace it with --arg."
    )


def _reasons(wanted: Args, found: Args) -> list[str]:
    def shown(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, default=repr)

    return [f"{name}={shown(wanted[name])} would be {shown(found[name])}" for name in differences(wanted, found)]
