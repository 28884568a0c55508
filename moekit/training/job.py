"""From settings to a job that every rank can run, with all checks made on the way."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from moekit.config import MoEConfig, check_config
from moekit.messages import RunError, quietly
from moekit.training.corpus import Corpus
from moekit.training.fields import config_fields
from moekit.training.overrides import parse_overrides
from moekit.training.settings import Settings

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig

_DEFAULT_EP = 2


@dataclass(frozen=True)
class Job:
    settings: Settings
    corpus: Corpus
    fields: dict[str, Any]  # of the TransformerConfig
    device: str  # "cpu" or "cuda"
    world_size: int
    micro_batch_size: int

    @property
    def ep(self) -> int:
        return self.fields["expert_model_parallel_size"]

    def transformer_config(self) -> "TransformerConfig":
        with quietly():
            from megatron.core.transformer import TransformerConfig

            return TransformerConfig(**self.fields)

    def describe(self) -> dict[str, Any]:
        """For the run folder: the flags as given, and what was made of those left open."""
        chosen = {"ep": self.ep, "device": self.device, "micro_batch_size": self.micro_batch_size}
        flags = dataclasses.asdict(self.settings) | chosen | {"vocab_size": self.corpus.vocab_size}
        flags = {name: str(value) if isinstance(value, Path) else value for name, value in flags.items()}
        return {"settings": flags, "world_size": self.world_size, "tokens": self.corpus.size}

    def must_agree(self) -> dict[str, Any]:
        """What all ranks of a run must have in common, by flag. Paths may differ between machines."""
        flags = {name: value for name, value in vars(self.settings).items() if name not in ("out", "tokenizer")}
        flags |= {"data": self.corpus.fingerprint(), "set": flags.pop("overrides")}
        return {f"--{name.replace('_', '-')}": value for name, value in flags.items()}


def choose_device(settings: Settings) -> str:
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise RunError("--device cuda was asked for, but torch sees no GPU.")
    return "cuda" if settings.device != "cpu" and torch.cuda.is_available() else "cpu"


def plan_job(settings: Settings, corpus: Corpus, world_size: int | None = None) -> Job:
    """`world_size` is given where the ranks are already running, as under torchrun."""
    device = choose_device(settings)
    gpus = torch.cuda.device_count() if device == "cuda" else None
    overrides = parse_overrides(settings.overrides)
    asked_ep = overrides.pop("expert_model_parallel_size", settings.ep)
    ep, ranks = choose_ranks(asked_ep, settings.nproc, world_size, gpus)
    fields = config_fields(settings, ep, overrides)
    job = Job(settings, corpus, fields, device, ranks, _micro_batch_size(settings, ranks))

    try:
        # moekit's checks go first: they are quicker, and some of Megatron's assertions say nothing.
        ours = {field.name for field in dataclasses.fields(MoEConfig)}
        check_config(MoEConfig(**{name: value for name, value in fields.items() if name in ours}), ep)
        check_config(job.transformer_config(), ep)
    except Exception as error:  # TransformerConfig raises many kinds
        raise RunError(str(error) or f"Megatron refuses these options ({type(error).__name__}).") from None
    return job


def choose_ranks(ep: int | None, nproc: int | None, world_size: int | None, gpus: int | None) -> tuple[int, int]:
    """The expert-parallel size and the number of ranks. `gpus` is None for a run on CPUs."""
    if world_size and nproc:
        raise RunError("--nproc has no meaning under torchrun, which has already started the ranks.")
    ranks = world_size or nproc
    if ep is None:
        fits = ranks % _DEFAULT_EP == 0 if ranks else gpus != 1
        ep = _DEFAULT_EP if fits else 1
    if ep < 1:
        raise RunError(f"expert_model_parallel_size={ep} must be 1 or more.")
    ranks = ranks or ep
    if ranks % ep:
        raise RunError(f"--ep {ep} does not divide the {ranks} ranks.")
    if gpus is not None and not world_size and ranks > gpus:
        raise RunError(f"{ranks} ranks need a GPU each, but there are {gpus}. Use fewer, or --device cpu.")
    return ep, ranks


def _micro_batch_size(settings: Settings, ranks: int) -> int:
    size = settings.micro_batch_size or max(settings.batch_size // ranks, 1)
    if settings.batch_size % (size * ranks):
        each = f" with --micro-batch-size {size}" if settings.micro_batch_size else ""
        raise RunError(f"--batch-size {settings.batch_size} cannot be split evenly over {ranks} ranks{each}.")
    return size
