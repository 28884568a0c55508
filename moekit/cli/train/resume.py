"""What `--resume` takes from a run's folder, and what it may change."""

import dataclasses
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from moekit.cli.train.settings import FIELDS, Settings
from moekit.io.messages import RunError
from moekit.io.run_folder import METRICS_FILE, read_header, saved_steps

# None of these changes what a checkpoint holds. The data may move, and is known by its fingerprint.
_MAY_CHANGE = {"out", "resume", "data", "tokenizer", "steps", "eval_every", "save_every", "sample_tokens"}
_MAY_CHANGE |= {"layer", "backend", "device", "micro_batch_size", "encoding"}
# The checkpoint is given the new layout as it is read.
_MAY_CHANGE |= {"ep", "tp", "pp", "nproc"}
_LAYOUT_FLAGS = dict(zip(("ep", "tp", "pp"), FIELDS, strict=False))
_END_STAGES = ("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage")
_OF_LAYOUT = (*FIELDS, *_END_STAGES, "ranks_per_node", "max_rank_load", "overlap_chunks")  # among what --set gives


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"))


def resumed_settings(settings: Settings, given: Collection[str]) -> Settings:
    """The run's own settings, but for the flags that were `given`. A run that never started has none."""
    header = read_header(settings.out)
    if header is None:
        if saved_steps(settings.out) or (settings.out / METRICS_FILE).exists():
            raise RunError(f"{settings.out} cannot be resumed: its run.json is missing or empty.")
        return settings
    names = {field.name for field in dataclasses.fields(Settings)} - {"out", "resume"}
    saved = {name: _as_setting(name, value) for name, value in header.get("flags", {}).items() if name in names}
    if set(saved) != names:
        raise RunError(f"{settings.out} cannot be resumed: its run.json does not hold the run's flags.")
    for name in sorted(names & set(given) - _MAY_CHANGE):
        ours = getattr(settings, name)
        is_same_model = name == "overrides" and _without(ours, _OF_LAYOUT) == _without(saved[name], _OF_LAYOUT)
        if not is_same_model and ours not in (saved[name], header["settings"].get(name)):
            flag = "--set" if name == "overrides" else f"--{name.replace('_', '-')}"
            raise RunError(f"{settings.out} was started with {flag} {saved[name]}, and cannot resume with {ours}.")
    # A size that is asked for now outranks one that the run was started with.
    saved["overrides"] = _without(saved["overrides"], [_LAYOUT_FLAGS[name] for name in _LAYOUT_FLAGS if name in given])
    if under_torchrun():
        saved["nproc"] = None
    return dataclasses.replace(settings, **{name: saved[name] for name in names - set(given)})


def check_same_run(folder: Path, description: dict[str, Any]) -> None:
    """What the flags left open must have come out as before."""
    header = read_header(folder) or description
    sha256 = header.get("data_sha256", description["data_sha256"])  # moekit 0.1.0 wrote none
    if header.get("data") != description["data"] or sha256 != description["data_sha256"]:
        raise RunError(f"{folder} was trained on other data, or with another tokenizer.")
    flags = description["flags"]
    limits = _names(flags["overrides"]) & {"moe_router_topk_limited_devices"} or flags["limit_devices"]
    if limits and (ep := header.get("layout", {}).get("ep")) != description["layout"]["ep"]:
        raise RunError(f"{folder} limits a token to some of its {ep} expert-parallel ranks, so it needs --ep {ep}.")


def _names(overrides: Iterable[str]) -> set[str]:
    return {each.partition("=")[0].strip().replace("-", "_") for each in overrides}


def _without(overrides: Iterable[str], names: Collection[str]) -> tuple[str, ...]:
    return tuple(each for each in overrides if _names([each]).isdisjoint(names))


def _as_setting(name: str, value: Any) -> Any:
    if name == "overrides":
        return tuple(value)
    return Path(value) if name == "data" and value is not None else value
