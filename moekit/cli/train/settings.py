"""What the command line decides about a run: its flags, how its ranks split the model, and what `--resume` keeps."""

import dataclasses
import math
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from moekit.io.messages import RunError
from moekit.io.run_folder import METRICS_FILE, read_header, saved_steps

_DEFAULT_EP = 2
LAYOUT_FIELDS = (
    "expert_model_parallel_size",
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "expert_tensor_parallel_size",
)

# On `--resume`. None of these changes what a checkpoint holds. The data may move, and is known by its fingerprint.
_MAY_CHANGE = {"out", "resume", "data", "tokenizer", "steps", "eval_every", "save_every", "sample_tokens"}
_MAY_CHANGE |= {"layer", "backend", "device", "micro_batch_size", "encoding"}
# The checkpoint is given the new layout as it is read.
_MAY_CHANGE |= {"ep", "tp", "pp", "nproc"}
_LAYOUT_FLAGS = dict(zip(("ep", "tp", "pp"), LAYOUT_FIELDS, strict=False))
_END_STAGES = ("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage")
_SET_MAY_CHANGE = (*LAYOUT_FIELDS, *_END_STAGES, "ranks_per_node", "max_rank_load", "overlap_chunks")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags of `moekit train`, whose help describes them. None stands for a choice still to be made."""

    out: Path
    data: Path | None
    tokenizer: str | None
    text_key: str
    encoding: str | None
    vocab_size: int | None

    resume: bool = False
    save_every: int = 0
    steps: int
    batch_size: int
    micro_batch_size: int | None
    seq_length: int
    lr: float
    seed: int
    eval_every: int
    sample_tokens: int

    layers: int
    hidden_size: int
    heads: int
    experts: int
    expert_size: int
    top_k: int
    limit_devices: int | None
    aux_loss: float
    z_loss: float
    dtype: str
    layer: str
    backend: str
    overrides: tuple[str, ...]

    ep: int | None
    tp: int = 1
    pp: int = 1
    nproc: int | None
    device: str


class Layout(NamedTuple):
    ranks: int
    ep: int
    tp: int = 1
    pp: int = 1
    expert_tp: int = 1

    @property
    def dp(self) -> int:
        """The ranks that take different sequences."""
        return self.ranks // (self.tp * self.pp)

    def sizes(self) -> dict[str, int]:
        """By their names in `TransformerConfig` and in `initialize_model_parallel`."""
        return dict(zip(LAYOUT_FIELDS, self[1:], strict=True))


def choose_layout(asked: dict[str, Any], nproc: int | None, world_size: int | None, gpus: int | None) -> Layout:
    """`asked` has some of `LAYOUT_FIELDS`, with None for no choice. `gpus` is None for a run on CPUs."""
    if world_size and nproc:
        raise RunError("--nproc has no meaning under torchrun, which has already started the ranks.")
    for name, size in asked.items():
        if size is not None and size < 1:
            raise RunError(f"{name}={size} must be 1 or more.")
    ep, tp, pp, expert_tp = map(asked.get, LAYOUT_FIELDS)
    tp = tp or 1
    pp = pp or 1
    ranks = world_size or nproc
    expert_tp = expert_tp or tp

    def least(ep: int) -> int:
        return pp * math.lcm(tp, expert_tp * ep)

    if ep is None:
        fits = ranks % least(_DEFAULT_EP) == 0 if ranks else gpus is None or gpus >= least(_DEFAULT_EP)
        ep = _DEFAULT_EP if fits else 1
    ranks = ranks or least(ep)
    if ranks % least(ep):
        flags = f"--ep {ep}" if least(ep) == ep else f"--ep {ep} with --tp {tp} and --pp {pp} makes {least(ep)}, which"
        raise RunError(f"{flags} does not divide the {ranks} ranks.")
    if gpus is not None and not world_size and ranks > gpus:
        raise RunError(f"{ranks} ranks need a GPU each, but there are {gpus}. Use fewer, or --device cpu.")
    return Layout(ranks, ep, tp, pp, expert_tp)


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
        if name == "overrides" and _without(ours, _SET_MAY_CHANGE) == _without(saved[name], _SET_MAY_CHANGE):
            continue
        if ours not in (saved[name], header["settings"].get(name)):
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
