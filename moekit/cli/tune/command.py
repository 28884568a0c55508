"""`moekit tune`."""

import math
import time
from typing import Annotated, Literal

import typer

from moekit.cli.bench.workloads import PRESETS, make_workload
from moekit.cli.options import in_panel
from moekit.io.messages import RunError


def tune(
    preset: Annotated[str | None, typer.Argument(metavar="[PRESET]", help=f"One of {', '.join(PRESETS)}.")] = None,
    tokens: Annotated[int | None, in_panel("Shape", "T, in a micro-batch on each rank.", "--tokens", "-T")] = None,
    hidden_size: Annotated[int | None, in_panel("Shape", "H, the model's width.", "--hidden-size", "-H")] = None,
    expert_size: Annotated[
        int | None, in_panel("Shape", "F, an expert's width on a rank.", "--expert-size", "-F")
    ] = None,
    experts: Annotated[int | None, in_panel("Shape", "E, over all ranks.", "--experts", "-E")] = None,
    top_k: Annotated[int | None, in_panel("Shape", "k, experts per token.", "--top-k", "-k")] = None,
    ep: Annotated[int, in_panel("Shape", "The ranks that will share the experts. Tuning needs one GPU.")] = 1,
    dtype: Annotated[Literal["fp32", "bf16", "fp16"], in_panel("Shape", "Of the GEMMs.")] = "bf16",
    gated: Annotated[bool, in_panel("Shape", "Whether the activation has a gate, as SwiGLU does.")] = True,
    minutes: Annotated[float, in_panel("Run", "The most time to take.")] = 5,
) -> None:
    """Time the Triton kernels' candidate tiles on this GPU, and store the fastest for training to use."""
    if not 0 < minutes < math.inf:
        raise RunError(f"--minutes is {minutes}, and must be a finite number above 0.")
    deadline = time.monotonic() + 60 * minutes
    sizes = {"tokens": tokens, "hidden_size": hidden_size, "expert_size": expert_size, "experts": experts}
    workload = make_workload(preset, "cuda", **sizes, top_k=top_k, ep=ep, dtype=dtype, groups=1, kept_groups=1)
    if workload.hidden_size % 16 or workload.expert_size % 16:
        raise RunError("-H and -F must be multiples of 16. Other sizes run on one small tile, with nothing to choose.")

    # This imports torch, which takes seconds.
    from moekit.cli.tune.run import choose_device, tune_workload

    tune_workload(workload, gated, choose_device(), deadline)
