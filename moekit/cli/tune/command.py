"""`moekit tune`."""

import math
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from moekit.cli.bench.workloads import PRESETS, Workload, from_preset
from moekit.cli.options import in_panel
from moekit.io.messages import RunError

if TYPE_CHECKING:
    import torch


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
    sizes = {
        "tokens": tokens,
        "hidden_size": hidden_size,
        "expert_size": expert_size,
        "experts": experts,
        "top_k": top_k,
    }
    for name, size in (sizes | {"ep": ep}).items():
        if size is not None and size < 1:
            raise RunError(f"--{name.replace('_', '-')} is {size}, and must be 1 or more.")
    given: dict[str, Any] = {name: size for name, size in sizes.items() if size is not None}
    if preset is not None:
        workload = from_preset(preset, "cuda", **given, ep=ep, dtype=dtype, groups=1, kept_groups=1)
    elif len(given) == len(sizes):
        workload = Workload("custom", **given, ep=ep, dtype=dtype)
    else:
        raise RunError(f"Name a preset ({', '.join(PRESETS)}), or give all of -T, -H, -F, -E and -k.")
    if workload.hidden_size % 16 or workload.expert_size % 16:
        raise RunError("-H and -F must be multiples of 16. Other sizes run on one small tile, with nothing to choose.")

    # This imports torch, which takes seconds.
    from moekit.cli.tune.run import tune_workload

    device = _choose_device()
    _check_fits(workload, device)
    tune_workload(workload, gated, device, deadline)


def _choose_device() -> "torch.device":
    import torch

    from moekit.kernels.backends import why_no_triton

    cpu = torch.device("cpu")
    if not why_no_triton(cpu):  # Triton has been told to interpret
        return cpu
    device = torch.device("cuda", 0) if torch.cuda.is_available() else cpu
    if reason := why_no_triton(device):
        raise RunError(f"moekit tune {reason}.")
    return device


def _check_fits(workload: Workload, device: "torch.device") -> None:
    """As a layer that has only one rank's experts."""
    from moekit.cli.bench.machine import check_fits

    local = workload.local_experts
    check_fits(replace(workload, experts=local, ep=1, top_k=min(workload.top_k, local)), device.type)
