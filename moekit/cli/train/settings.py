"""What the command line decides about a run: its flags, and how its ranks split the model."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from moekit.io.messages import RunError

_DEFAULT_EP = 2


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
        return dict(zip(FIELDS, self[1:], strict=True))


FIELDS = (
    "expert_model_parallel_size",
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "expert_tensor_parallel_size",
)


def choose_layout(asked: dict[str, Any], nproc: int | None, world_size: int | None, gpus: int | None) -> Layout:
    """`asked` has some of `FIELDS`, with None for no choice. `gpus` is None for a run on CPUs."""
    if world_size and nproc:
        raise RunError("--nproc has no meaning under torchrun, which has already started the ranks.")
    for name, size in asked.items():
        if size is not None and size < 1:
            raise RunError(f"{name}={size} must be 1 or more.")
    ep, tp, pp, expert_tp = map(asked.get, FIELDS)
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
