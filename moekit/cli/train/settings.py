"""Everything that the command line decides about a run."""

from dataclasses import dataclass
from pathlib import Path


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
