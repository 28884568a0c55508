"""`moekit train`."""

import math
import signal
import time
from pathlib import Path
from typing import Annotated, Literal

import typer

from moekit.cli.options import DISPATCH_DTYPE, MAX_RANK_LOAD, RANKS_PER_NODE, in_panel
from moekit.cli.report import report
from moekit.cli.signals import Stopped
from moekit.cli.train.corpus import MAX_VOCAB_SIZE
from moekit.cli.train.launch import run
from moekit.cli.train.settings import Settings, resumed_settings
from moekit.io.console import console
from moekit.io.messages import RunError, printable
from moekit.io.run_folder import METRICS_FILE

_SHORT_FOR_SET = ("ranks_per_node", "dispatch_dtype", "max_rank_load")
_MAX_SAMPLE_TOKENS = 2**20  # each takes a forward pass, and nothing shows until the last


def train(
    context: typer.Context,
    data: Annotated[
        Path | None,
        in_panel("Data", "Text, JSON Lines, or a Megatron .bin/.idx pair.", show_default="Python's docstrings"),
    ] = None,
    tokenizer: Annotated[str | None, in_panel("Data", "A Hugging Face name or folder.", show_default="bytes")] = None,
    text_key: Annotated[str, in_panel("Data", "The key of the text in each JSON record.")] = "text",
    encoding: Annotated[str | None, in_panel("Data", "Of the text, if it is not UTF-8, UTF-16 or UTF-32.")] = None,
    vocab_size: Annotated[
        int | None, in_panel("Data", "For .bin/.idx data without its tokenizer.", min=2, max=MAX_VOCAB_SIZE)
    ] = None,
    out: Annotated[Path | None, in_panel("Run", "A new or empty folder.", show_default="runs/DATE-TIME")] = None,
    resume: Annotated[
        bool, in_panel("Run", "Continue the run in --out from its last checkpoint, with its own flags.", "--resume")
    ] = False,
    save_every: Annotated[int, in_panel("Run", "Steps between checkpoints, and one at the end. 0: none.", min=0)] = 100,
    steps: Annotated[int, in_panel("Run", "Optimizer steps.", min=1)] = 300,
    batch_size: Annotated[int, in_panel("Run", "Sequences per step, over all ranks.", min=1)] = 16,
    micro_batch_size: Annotated[
        int | None, in_panel("Run", "Sequences per pass on a rank.", min=1, show_default="its whole share")
    ] = None,
    seq_length: Annotated[int, in_panel("Run", "Tokens per sequence.", min=2)] = 64,
    lr: Annotated[float, in_panel("Run", "The peak learning rate.", min=0)] = 3e-3,
    seed: Annotated[int, in_panel("Run", "For the weights, batches and sample.", min=0, max=2**31)] = 1234,
    eval_every: Annotated[int, in_panel("Run", "Steps between held-out losses.", min=1)] = 50,
    sample_tokens: Annotated[int, in_panel("Run", "Tokens to generate at the end.", min=0)] = 160,
    layers: Annotated[int, in_panel("Model", "Transformer layers.", min=1)] = 3,
    hidden_size: Annotated[int, in_panel("Model", "The model's width.", min=1)] = 96,
    heads: Annotated[int, in_panel("Model", "Attention heads.", min=1)] = 4,
    experts: Annotated[int, in_panel("Model", "Experts per layer.", min=1)] = 8,
    expert_size: Annotated[int, in_panel("Model", "An expert's width.", min=1)] = 128,
    top_k: Annotated[int, in_panel("Model", "Experts per token.", min=1)] = 2,
    limit_devices: Annotated[int | None, in_panel("Model", "The most ranks that a token may use.", min=1)] = None,
    aux_loss: Annotated[float, in_panel("Model", "The balance loss's coefficient.", min=0)] = 0.01,
    z_loss: Annotated[float, in_panel("Model", "The z-loss's coefficient.", min=0)] = 0.001,
    dtype: Annotated[Literal["fp32", "bf16", "fp16"], in_panel("Model", "Of the parameters.")] = "fp32",
    layer: Annotated[Literal["moekit", "stock"], in_panel("Model", "stock is Megatron's own MoE layer.")] = "moekit",
    backend: Annotated[
        Literal["auto", "cpu", "grouped_mm", "triton"], in_panel("Model", "Of the fused experts.")
    ] = "auto",
    overrides: Annotated[
        list[str] | None,
        in_panel(
            "Model",
            "Any TransformerConfig field, or option of the dispatcher. Repeatable; outranks the flags.",
            "--set",
            metavar="NAME=VALUE",
        ),
    ] = None,
    ep: Annotated[
        int | None,
        in_panel("Ranks", "Ranks that share a layer's experts.", min=1, show_default="2, or 1 on one GPU"),
    ] = None,
    tp: Annotated[int, in_panel("Ranks", "Ranks that split each matrix, and the sequence between them.", min=1)] = 1,
    pp: Annotated[int, in_panel("Ranks", "Pipeline stages.", min=1)] = 1,
    ranks_per_node: Annotated[str | None, RANKS_PER_NODE] = None,
    dispatch_dtype: Annotated[Literal["fp8"] | None, DISPATCH_DTYPE] = None,
    max_rank_load: Annotated[float | None, MAX_RANK_LOAD] = None,
    nproc: Annotated[
        int | None,
        in_panel("Ranks", "Ranks to start: a multiple of --ep × --tp × --pp.", min=1, show_default="that product"),
    ] = None,
    device: Annotated[Literal["auto", "cpu", "cuda"], in_panel("Ranks", "auto uses GPUs if there are any.")] = "auto",
) -> None:
    """Train a small MoE GPT in Megatron-Core, on ranks that it starts itself or under torchrun."""
    flags = dict(locals())
    del flags["context"]
    if resume and out is None:
        raise RunError("--resume needs --out, the folder of the run to continue.")
    if sample_tokens > _MAX_SAMPLE_TOKENS:
        raise RunError(f"--sample-tokens {sample_tokens} is over the limit of {_MAX_SAMPLE_TOKENS:,}.")
    if not math.isfinite(lr + aux_loss + z_loss):
        raise RunError("--lr, --aux-loss and --z-loss must be finite numbers.")
    folder = out or Path("runs") / time.strftime("%Y%m%d-%H%M%S")
    shorthands = [f"{name}={value}" for name in _SHORT_FOR_SET if (value := flags.pop(name)) is not None]
    flags.update(out=folder, overrides=(*shorthands, *(overrides or ())))
    settings = Settings(**flags)
    if resume:
        given = [name for name in flags if getattr(context.get_parameter_source(name), "name", "") != "DEFAULT"]
        settings = resumed_settings(settings, given + ["overrides"] * bool(shorthands))
    try:
        if run(settings):
            report(folder)
    except (Stopped, KeyboardInterrupt) as stop:
        cause = stop.signal if isinstance(stop, Stopped) else signal.SIGINT
        message = f"\nStopped by {cause.name}."
        if (folder / METRICS_FILE).exists():
            message += f" The steps so far are in {folder}, and --resume continues from its last checkpoint."
        console(stderr=True).print(printable(message))
        raise typer.Exit(128 + cause) from None
