"""From settings to a job that every rank can run, with all checks made on the way."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from moekit.cli.machine import choose_device
from moekit.cli.train.corpus import Corpus
from moekit.cli.train.fields import config_fields
from moekit.cli.train.overrides import parse_overrides
from moekit.cli.train.settings import LAYOUT_FIELDS, Layout, Settings, choose_layout
from moekit.config import DispatchOptions, MoEConfig, check_config
from moekit.distributed.nodes import check_nodes
from moekit.io.messages import RunError, quietly

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig


@dataclass(frozen=True)
class Job:
    settings: Settings
    corpus: Corpus
    fields: dict[str, Any]  # of the TransformerConfig
    device: str  # "cpu" or "cuda"
    layout: Layout
    micro_batch_size: int
    dispatch: DispatchOptions
    steps_done: int = 0  # by the checkpoint to start from
    seconds_spent: float = 0.0  # on those

    def transformer_config(self) -> "TransformerConfig":
        with quietly():
            from megatron.core.transformer import TransformerConfig

            return TransformerConfig(**self.fields)

    def describe(self) -> dict[str, Any]:
        """For the run folder: the flags as given, and what was made of those left open."""
        chosen = {"ep": self.layout.ep, "device": self.device, "micro_batch_size": self.micro_batch_size}
        flags = {
            name: str(each.absolute()) if isinstance(each, Path) else each for name, each in vars(self.settings).items()
        }
        return {
            "flags": flags,
            "settings": flags | chosen | {"vocab_size": self.corpus.vocab_size},
            "layout": self.layout._asdict(),
            "world_size": self.layout.ranks,
            "tokens": self.corpus.size,
            "data": repr(self.corpus.sampled_fingerprint()),
            "data_sha256": self.corpus.sha256,
        }

    def must_agree(self) -> dict[str, Any]:
        """What all ranks of a run must have in common, by flag. Paths may differ between machines."""
        flags = {name: value for name, value in vars(self.settings).items() if name not in ("out", "tokenizer")}
        data = (self.corpus.size, self.corpus.vocab_size, self.corpus.sha256)
        flags |= {"data": data, "set": flags.pop("overrides")}
        return {f"--{name.replace('_', '-')}": value for name, value in flags.items()}


def plan_job(settings: Settings, corpus: Corpus, world_size: int | None = None) -> Job:
    """`world_size` is given where the ranks are already running, as under torchrun."""
    device = choose_device(settings.device, ranks=1)
    gpus = torch.cuda.device_count() if device == "cuda" else None
    overrides = parse_overrides(settings.overrides)
    flags = dict(zip(LAYOUT_FIELDS, (settings.ep, settings.tp, settings.pp, None), strict=True))
    layout = choose_layout(
        {name: overrides.pop(name, flags[name]) for name in LAYOUT_FIELDS}, settings.nproc, world_size, gpus
    )
    of_dispatch = {name: overrides.pop(name) for name in vars(DispatchOptions()) if name in overrides}
    fields = config_fields(settings, layout, overrides)
    micro_batch_size = settings.micro_batch_size or max(settings.batch_size // layout.dp, 1)
    if settings.batch_size % (micro_batch_size * layout.dp):
        each = f" with --micro-batch-size {micro_batch_size}" if settings.micro_batch_size else ""
        raise RunError(f"--batch-size {settings.batch_size} cannot be split evenly over {layout.dp} ranks{each}.")

    try:
        job = Job(settings, corpus, fields, device, layout, micro_batch_size, DispatchOptions(**of_dispatch))
        check_nodes(layout.ep * layout.expert_tp, job.dispatch.ranks_per_node)
        if settings.layer == "stock" and (switched_on := job.dispatch.switched_on()):
            raise RunError(f"{next(iter(switched_on))} is an option of moekit's layer, and not of --layer stock.")
        # moekit's checks go first: they are quicker, and some of Megatron's assertions say nothing.
        ours = {field.name for field in dataclasses.fields(MoEConfig)}
        check_config(MoEConfig(**{name: value for name, value in fields.items() if name in ours}), layout.ep)
        check_config(job.transformer_config(), layout.ep)
    except Exception as error:  # TransformerConfig raises many kinds
        raise RunError(str(error) or f"Megatron refuses these options ({type(error).__name__}).") from None
    return job
