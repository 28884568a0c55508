"""A recipe for GPUs, in Megatron's own training loop, on a CPU: `cpu_host`, and what the loop needs beyond it."""

import importlib
import importlib.util
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.dist_checkpointing import serialization
from megatron.core.transformer import TransformerConfig

from moekit.cpu_host.checkpoints import Claims, fit_request
from moekit.cpu_host.device import cpu_host, on_cpu
from moekit.cpu_host.settings import fit_to_cpu
from moekit.distributed.agreement import on_first_rank
from moekit.io.callers import calling_module
from moekit.io.routing_log import RoutingLog
from moekit.megatron.patching import Patches, applied, wrapped

# The loops test for a GPU here. All other code, moekit's included, must go on seeing that there is none.
_NEEDS_A_GPU = ("megatron.training.initialize", "megatron.bridge.training.initialize")


@contextmanager
def rehearsal(say: Callable[[str], None], replaced: Sequence[str] = ()) -> Iterator[Claims]:
    """`say` is given a line about what was changed, which tells of the `replaced` packages too."""
    claims = Claims()
    with loop_on_cpu(say, replaced), applied(_log(), _checkpoints(claims)):
        yield claims


@contextmanager
def loop_on_cpu(say: Callable[[str], None], replaced: Sequence[str] = ()) -> Iterator[None]:
    """The part of a rehearsal that stands in for the GPU."""
    untold = ["gloo for nccl", "torch.compile off", *replaced]  # the arguments' changes wait for the config's
    known: set[str] = set()

    def fit(settings: object) -> None:
        changes = fit_to_cpu(settings)
        untold.extend(f"{name}={value}" for name, value in changes.items() if name not in known)
        known.update(changes)

    def validate(real: Callable[..., Any], args: Any, *more: Any, **options: Any) -> Any:
        if getattr(args, "batch_invariant_mode", False):
            raise ValueError(
                "There is no GPU, and Megatron's own kernels for --batch-invariant-mode need one. To rehearse the MoE "
                "layers' part, pass --set batch_invariant_mode=true or --set moe_ep_invariant_combine=true to "
                "`moekit run` in place of Megatron's flags."
            )
        fit(args)
        return real(args, *more, **options)

    def post_init(real: Callable[..., None], config: TransformerConfig) -> None:
        fit(config)
        if untold:
            say(f"no GPU, so this is a rehearsal on the CPU, with {', '.join(untold)}")
            untold.clear()
        real(config)

    fitting = [wrapped(TransformerConfig, "__post_init__", post_init)]
    if importlib.util.find_spec("megatron.training"):  # 0.16.1's wheel has none
        # It may import `validate_args` by name, and must be imported with torch as it really is.
        importlib.import_module("megatron.training.initialize")
        fitting.append(wrapped(importlib.import_module("megatron.training.arguments"), "validate_args", validate))
    with applied(*fitting), cpu_host(), applied(_gpu()):
        yield


def _gpu() -> Patches:
    def for_the_loop(real: Callable[[], object], answer: object) -> Callable[[], object]:
        return lambda: answer if calling_module() in _NEEDS_A_GPU else real()

    # From compute capability 10, Megatron asks nothing of CUDA_DEVICE_MAX_CONNECTIONS.
    properties = SimpleNamespace(name="CPU", major=10, minor=0, total_memory=0)
    yield torch.cuda, "is_available", for_the_loop(torch.cuda.is_available, True)
    yield torch.cuda, "device_count", for_the_loop(torch.cuda.device_count, 1)
    yield torch.cuda, "get_device_properties", lambda device=None: properties
    yield torch.cuda, "get_device_capability", lambda device=None: (properties.major, properties.minor)
    yield torch.cuda, "device_memory_used", lambda device=None: 0
    yield torch.Tensor, "to", on_cpu(torch.Tensor.to)  # as the tools that are built on Megatron move tensors


def _checkpoints(claims: Claims) -> Patches:
    """Distributed ones in any training loop. cli/run/checkpoints.py covers the other formats of Megatron's loop."""

    def save(real: Callable[..., Any], sharded_state_dict: Any, checkpoint_dir: str, *args: Any, **kwargs: Any) -> Any:
        on_first_rank(lambda: claims.claim_checkpoint(checkpoint_dir))
        return real(sharded_state_dict, checkpoint_dir, *args, **kwargs)

    def load(real: Callable[..., Any], sharded_state_dict: Any, checkpoint_dir: str, *args: Any, **kwargs: Any) -> Any:
        fit_request(sharded_state_dict, checkpoint_dir)
        return real(sharded_state_dict, checkpoint_dir, *args, **kwargs)

    def open_log(real: Callable[..., None], log: RoutingLog, folder: Path) -> None:
        claims.claim_output(str(folder))
        real(log, folder)

    yield from wrapped(serialization, "save", save)
    yield from wrapped(serialization, "load", load)
    yield from wrapped(RoutingLog, "__init__", open_log)


def _log() -> Patches:
    """Megatron would warn of the CPU's generator, which stands for the GPU's, and of the mark in a new checkpoint."""
    expected = {
        "megatron.core.tensor_parallel.random": "CPU RNG state changed within GPU RNG context",
        serialization.__name__: "Overwriting old incomplete / corrupted checkpoint...",
    }

    def is_news(record: logging.LogRecord) -> bool:
        return record.msg != expected[record.name]

    for logger in map(logging.getLogger, expected):
        yield logger, "filters", [*logger.filters, is_news]
