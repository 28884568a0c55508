"""What `--resume` takes from a run's folder, and what it may change."""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any

from moekit.cli.train.settings import Settings
from moekit.io.messages import RunError
from moekit.io.run_folder import METRICS_FILE, read_header, saved_steps

# None of these changes what a checkpoint holds. The data may move, and is known by its fingerprint.
_MAY_CHANGE = {"out", "resume", "data", "tokenizer", "steps", "eval_every", "save_every", "sample_tokens"}
_MAY_CHANGE |= {"layer", "backend", "device", "micro_batch_size", "encoding"}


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
        if ours not in (saved[name], header["settings"].get(name)):
            flag = "--set" if name == "overrides" else f"--{name.replace('_', '-')}"
            raise RunError(f"{settings.out} was started with {flag} {saved[name]}, and cannot resume with {ours}.")
    return dataclasses.replace(settings, **{name: saved[name] for name in names - set(given)})


def check_same_run(folder: Path, description: dict[str, Any]) -> None:
    """What the flags left open must have come out as before."""
    header = read_header(folder) or description
    sha256 = header.get("data_sha256", description["data_sha256"])  # moekit 0.1.0 wrote none
    if header.get("data") != description["data"] or sha256 != description["data_sha256"]:
        raise RunError(f"{folder} was trained on other data, or with another tokenizer.")
    if header.get("layout") != description["layout"]:
        raise RunError(f"{folder} was trained in the layout {header.get('layout')}, not {description['layout']}.")


def _as_setting(name: str, value: Any) -> Any:
    if name == "overrides":
        return tuple(value)
    return Path(value) if name == "data" and value is not None else value
