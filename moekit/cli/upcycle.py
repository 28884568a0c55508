"""`moekit upcycle`."""

import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from moekit.cli.options import in_panel
from moekit.messages import RunError, console, printable, quietly

_MAX_EXPERTS = 4096


def upcycle(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder, or a name on the Hugging Face hub.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty folder.")],
    experts: Annotated[int, in_panel("Experts", "Experts per layer.", min=1, max=_MAX_EXPERTS)] = 8,
    top_k: Annotated[int, in_panel("Experts", "Experts per token.")] = 2,
    granularity: Annotated[int, in_panel("Experts", "Cut each copy of the MLP into this many experts.")] = 1,
    layers: Annotated[
        str | None, in_panel("Experts", "Qwen only: the layers to convert, such as 0,2,8-11.", show_default="all")
    ] = None,
    shared_expert_size: Annotated[
        int | None, in_panel("Experts", "Qwen2 only: a shared expert's width.", show_default="none")
    ] = None,
    seed: Annotated[int, in_panel("Experts", "For the routers and shared experts.")] = 0,
    max_shard_size: Annotated[str, in_panel("Output", "Of a weights file, and so of the memory that is used.")] = "2GB",
) -> None:
    """Turn a dense Llama, Mistral or Qwen checkpoint into a Mixtral or Qwen-MoE one with the same logits."""
    chosen, max_shard_bytes = None if layers is None else _parse_layers(layers), _parse_size(max_shard_size)
    if not model:
        raise RunError("MODEL is empty. Name a folder, or a model on the hub.")
    _require_transformers()
    with _unwinding_on_signals():
        from moekit.upcycle.run import upcycle_checkpoint  # imports torch, which takes seconds

        with quietly():
            summary = upcycle_checkpoint(
                model,
                out,
                experts=experts,
                top_k=top_k,
                granularity=granularity,
                layers=chosen,
                shared_expert_size=shared_expert_size,
                seed=seed,
                max_shard_bytes=max_shard_bytes,
            )
    console().print(printable(summary))


def _parse_layers(text: str) -> list[int]:
    layers: list[int] = []
    for part in text.split(","):
        ends = re.fullmatch(r"\s*(\d{1,4})(?:-(\d{1,4}))?\s*", part)
        span = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else ()
        if not span:
            raise RunError(f"--layers {text!r} should be indices from 0, or rising ranges of them, such as 0,2,8-11.")
        layers += span
    return layers


def _parse_size(text: str) -> int:
    size = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([KMGT])(I?)B?", text.strip().upper())
    if not size or not float(size[1]):
        raise RunError(f"--max-shard-size {text!r} should be a size with a unit, such as 500MB or 1.5GiB.")
    return int(float(size[1]) * (1024 if size[3] else 1000) ** ("KMGT".index(size[2]) + 1))


def _require_transformers() -> None:
    try:
        found = metadata.version("transformers")
    except metadata.PackageNotFoundError:
        found = None
    if found is None or int(found.partition(".")[0]) < 5:
        state = f"{found} is" if found else "none is"
        raise RunError(f"moekit upcycle needs transformers 5 or later, and {state} installed: pip install 'moekit[hf]'")


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """By default SIGTERM and SIGHUP end Python at once, which would leave the unfinished folder on the disk."""
    stops = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    previous = {number: signal.getsignal(number) for number in stops if signal.getsignal(number) != signal.SIG_IGN}

    def stop(number: int, _: object) -> None:
        for each in previous:
            signal.signal(each, signal.SIG_IGN)  # a second Ctrl-C must not cut the cleaning short
        raise SystemExit(128 + number)

    try:
        for number in previous:
            signal.signal(number, stop)
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
