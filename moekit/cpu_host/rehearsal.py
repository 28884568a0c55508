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
from moekit.cpu_host.device import cpu_as_cuda, is_cuda
from moekit.cpu_host.settings import fit_to_cpu
from moekit.distributed.agreement import on_first_rank
from moekit.io.callers import calling_module
from moekit.io.routing_log import RoutingLog
from moekit.megatron.fallbacks import torch_fallbacks
from moekit.megatron.patching import Patches, applied, wrapped

# The loops test for a GPU here. All other code, moekit's included, must go on seeing that there is none.
_NEEDS_A_GPU = ("megatron.training.initialize", "megatron.bridge.training.initialize")


@contextmanager
def rehearsal(say: Callable[[str], None], replaced: Sequence[str] = ()) -> Iterator[Claims]:
    """`say` is given a line about what was changed, which tells of the `replaced` packages too."""
    claims = Claims()
    with torch_fallbacks(), loop_on_cpu(say, replaced), applied(_log(), _checkpoints(claims)):
        yield claims


@contextmanager
def loop_on_cpu(say: Callable[[str], None], replaced: Sequence[str] = ()) -> Iterator[None]:
    """The part of a rehearsal that stands in for the GPU."""
    changes = _Changes(say, replaced)
    # The arguments come first, so that `megatron.training` is imported with torch as it really is.
    with applied(_arguments(changes), _config(changes)), cpu_as_cuda(), applied(_gpu(), _moves()):
        yield


class _Changes:
    """Collects the changes to the arguments and then to the config, and prints them as one line."""

    def __init__(self, say: Callable[[str], None], replaced: Sequence[str]) -> None:
        self.say = say
        self.untold = ["gloo for nccl", "torch.compile off", *replaced]
        self.known: set[str] = set()

    def fit(self, settings: object) -> None:
        for name, value in fit_to_cpu(settings).items():
            if name not in self.known:
                self.known.add(name)
                self.untold.append(f"{name}={value}")

    def tell(self) -> None:
        if self.untold:
            self.say(f"no GPU, so this is a rehearsal on the CPU, with {', '.join(self.untold)}")
            self.untold = []


def _arguments(changes: _Changes) -> Patches:
    if not importlib.util.find_spec("megatron.training"):  # 0.16.1's wheel has none
        return

    def validate(real: Callable[..., Any], args: Any, *more: Any, **options: Any) -> Any:
        if getattr(args, "batch_invariant_mode", False):
            raise ValueError(
                "There is no GPU, and Megatron's own kernels for --batch-invariant-mode need one. To rehearse the MoE "
                "layers' part, pass --set batch_invariant_mode=true or --set moe_ep_invariant_combine=true to "
                "`moekit run` in place of Megatron's flags."
            )
        changes.fit(args)
        return real(args, *more, **options)

    importlib.import_module("megatron.training.initialize")  # which may import it by name
    yield from wrapped(importlib.import_module("megatron.training.arguments"), "validate_args", validate)


def _config(changes: _Changes) -> Patches:
    def post_init(real: Callable[..., None], config: TransformerConfig) -> None:
        changes.fit(config)
        changes.tell()
        real(config)

    return wrapped(TransformerConfig, "__post_init__", post_init)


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


def _moves() -> Patches:
    """The tools that are built on Megatron also move tensors with `to("cuda")`."""
    real_to = torch.Tensor.to

    def on_cpu(value: object) -> object:
        return "cpu" if is_cuda(value) else value

    def to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return real_to(tensor, *map(on_cpu, args), **{name: on_cpu(value) for name, value in kwargs.items()})  # type: ignore[call-overload]

    yield torch.Tensor, "to", to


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
