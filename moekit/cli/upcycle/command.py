"""`moekit upcycle`."""

from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from moekit.cli.options import in_panel, parse_indices, parse_size
from moekit.cli.signals import unwinding_on_signals
from moekit.io.console import console
from moekit.io.messages import RunError, printable, quietly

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
    chosen = None if layers is None else parse_indices("--layers", layers)
    max_shard_bytes = parse_size(max_shard_size)
    if not model:
        raise RunError("MODEL is empty. Name a folder, or a model on the hub.")
    _require_transformers()
    with unwinding_on_signals():
        from moekit.cli.upcycle.run import make_recipe, upcycle_checkpoint  # imports torch, which takes seconds

        recipe = make_recipe(experts, top_k, granularity, shared_expert_size)
        with quietly():
            summary = upcycle_checkpoint(model, out, recipe, chosen, seed, max_shard_bytes)
    console().print(printable(summary))


def _require_transformers() -> None:
    try:
        found = metadata.version("transformers")
    except metadata.PackageNotFoundError:
        found = None
    if found is None or int(found.partition(".")[0]) < 5:
        state = f"{found} is" if found else "none is"
        raise RunError(
            f"moekit upcycle needs transformers 5 or later, and {state} installed. "
            "In moekit's folder: pip install '.[hf]'"
        )
