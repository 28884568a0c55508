"""What the command line decides about a run: its flags, how its ranks split the model, and what `--resume` keeps."""

import dataclasses
import math
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from moekit.cli.options import in_panel
from moekit.io.messages import RunError
from moekit.io.run_folder import METRICS_FILE, read_header, saved_steps

MAX_VOCAB_SIZE = 2**21
SHORT_FOR_SET = ("ranks_per_node", "dispatch_dtype", "max_rank_load")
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
_SET_MAY_CHANGE = {*LAYOUT_FIELDS, *_END_STAGES, "ranks_per_node", "max_rank_load", "overlap_chunks"}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags of `moekit train`. None stands for a choice still to be made."""

    data: Annotated[
        Path | None,
        in_panel("Data", "Text, JSON Lines, or a Megatron .bin/.idx pair.", show_default="Python's docstrings"),
    ] = None
    tokenizer: Annotated[str | None, in_panel("Data", "A Hugging Face name or folder.", show_default="bytes")] = None
    text_key: Annotated[str, in_panel("Data", "The key of the text in each JSON record.")] = "text"
    encoding: Annotated[str | None, in_panel("Data", "Of the text, if it is not UTF-8, UTF-16 or UTF-32.")] = None
    vocab_size: Annotated[
        int | None, in_panel("Data", "For .bin/.idx data without its tokenizer.", min=2, max=MAX_VOCAB_SIZE)
    ] = None
    out: Path
    resume: Annotated[
        bool, in_panel("Run", "Continue the run in --out from its last checkpoint, with its own flags.", "--resume")
    ] = False
    save_every: Annotated[int, in_panel("Run", "Steps between checkpoints, and one at the end. 0: none.", min=0)] = 100
    steps: Annotated[int, in_panel("Run", "Optimizer steps.", min=1)] = 300
    batch_size: Annotated[int, in_panel("Run", "Sequences per step, over all ranks.", min=1)] = 16
    micro_batch_size: Annotated[
        int | None, in_panel("Run", "Sequences per pass on a rank.", min=1, show_default="its whole share")
    ] = None
    seq_length: Annotated[int, in_panel("Run", "Tokens per sequence.", min=2)] = 64
    lr: Annotated[float, in_panel("Run", "The peak learning rate.", min=0)] = 3e-3
    seed: Annotated[int, in_panel("Run", "For the weights, batches and sample.", min=0, max=2**31)] = 1234
    eval_every: Annotated[int, in_panel("Run", "Steps between held-out losses.", min=1)] = 50
    sample_tokens: Annotated[int, in_panel("Run", "Tokens to generate at the end.", min=0)] = 160
    layers: Annotated[int, in_panel("Model", "Transformer layers.", min=1)] = 3
    hidden_size: Annotated[int, in_panel("Model", "The model's width.", min=1)] = 96
    heads: Annotated[int, in_panel("Model", "Attention heads.", min=1)] = 4
    experts: Annotated[int, in_panel("Model", "Experts per layer.", min=1)] = 8
    expert_size: Annotated[int, in_panel("Model", "An expert's width.", min=1)] = 128
    top_k: Annotated[int, in_panel("Model", "Experts per token.", min=1)] = 2
    limit_devices: Annotated[int | None, in_panel("Model", "The most ranks that a token may use.", min=1)] = None
    aux_loss: Annotated[float, in_panel("Model", "The balance loss's coefficient.", min=0)] = 0.01
    z_loss: Annotated[float, in_panel("Model", "The z-loss's coefficient.", min=0)] = 0.001
    dtype: Annotated[Literal["fp32", "bf16", "fp16"], in_panel("Model", "Of the parameters.")] = "fp32"
    layer: Annotated[Literal["moekit", "stock"], in_panel("Model", "stock is Megatron's own MoE layer.")] = "moekit"
    backend: Annotated[Literal["auto", "cpu", "grouped_mm", "triton"], in_panel("Model", "Of the fused experts.")] = (
        "auto"
    )
    overrides: tuple[str, ...] = ()  # of `--set`, and of the flags that are short for it
    ep: Annotated[
        int | None,
        in_panel("Ranks", "Ranks that share a layer's experts.", min=1, show_default="2, or 1 on one GPU"),
    ] = None
    tp: Annotated[int, in_panel("Ranks", "Ranks that split each matrix, and the sequence between them.", min=1)] = 1
    pp: Annotated[int, in_panel("Ranks", "Pipeline stages.", min=1)] = 1
    nproc: Annotated[
        int | None,
        in_panel("Ranks", "Ranks to start: a multiple of --ep × --tp × --pp.", min=1, show_default="that product"),
    ] = None
    device: Annotated[Literal["auto", "cpu", "cuda"], in_panel("Ranks", "auto uses GPUs if there are any.")] = "auto"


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
    saved = header.get("flags", {})
    if not names <= saved.keys():
        raise RunError(f"{settings.out} cannot be resumed: its run.json does not hold the run's flags.")
    for name in sorted(names & set(given) - _MAY_CHANGE - {"overrides"}):
        if (ours := getattr(settings, name)) not in (saved[name], header["settings"].get(name)):
            flag = f"--{name.replace('_', '-')}"
            raise RunError(f"{settings.out} was started with {flag} {saved[name]}, and cannot resume with {ours}.")
    saved["data"] = saved["data"] and Path(saved["data"])
    if under_torchrun():
        saved["nproc"] = None
    kept = {name: saved[name] for name in names - set(given)}
    kept["overrides"] = _resumed_overrides(settings, saved["overrides"], given)
    return dataclasses.replace(settings, **kept)


def _resumed_overrides(settings: Settings, saved: list[str], given: Collection[str]) -> tuple[str, ...]:
    """`--set` replaces the run's own as a whole, but each flag that is short for it is a flag like any other."""
    before = _by_name(saved)
    # A size that is asked for now outranks one that the run was started with.
    outranked = {field for flag, field in _LAYOUT_FLAGS.items() if flag in given}
    kept = SHORT_FOR_SET if "overrides" in given else before.keys() - outranked
    now = {name: each for name, each in before.items() if name in kept} | _by_name(settings.overrides)
    for name in sorted((before | now).keys() - _SET_MAY_CHANGE):
        if before.get(name) != now.get(name):
            was, asked = (each.get(name, f"{name} unset") for each in (before, now))
            raise RunError(f"{settings.out} was started with --set {was}, and cannot resume with {asked}.")
    return tuple(now.values())


def check_same_run(folder: Path, description: dict[str, Any]) -> None:
    """What the flags left open must have come out as before."""
    header = read_header(folder) or description
    sha256 = header.get("data_sha256", description["data_sha256"])  # moekit 0.1.0 wrote none
    if header.get("data") != description["data"] or sha256 != description["data_sha256"]:
        raise RunError(f"{folder} was trained on other data, or with another tokenizer.")
    flags = description["flags"]
    limits = "moe_router_topk_limited_devices" in _by_name(flags["overrides"]) or flags["limit_devices"]
    if limits and (ep := header.get("layout", {}).get("ep")) != description["layout"]["ep"]:
        raise RunError(f"{folder} limits a token to some of its {ep} expert-parallel ranks, so it needs --ep {ep}.")


def _by_name(overrides: Iterable[str]) -> dict[str, str]:
    return {each.partition("=")[0].strip().replace("-", "_"): each for each in overrides}
