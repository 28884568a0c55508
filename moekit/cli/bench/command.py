"""`moekit bench`."""

import math
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from moekit.cli.bench.results import CHUNKED, Result
from moekit.cli.bench.workloads import PRESETS, Workload, make_workload
from moekit.cli.options import DISPATCH_DTYPE, MAX_RANK_LOAD, RANKS_PER_NODE, in_panel
from moekit.io.console import console
from moekit.io.messages import RunError, printable


def bench(
    presets: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PRESET]...", help=f"Any of {', '.join(PRESETS)}.", show_default="all"),
    ] = None,
    tokens: Annotated[int | None, in_panel("Shape", "T, on each rank.", "--tokens", "-T")] = None,
    hidden_size: Annotated[int | None, in_panel("Shape", "H, the model's width.", "--hidden-size", "-H")] = None,
    expert_size: Annotated[int | None, in_panel("Shape", "F, an expert's width.", "--expert-size", "-F")] = None,
    experts: Annotated[int | None, in_panel("Shape", "E, over all ranks.", "--experts", "-E")] = None,
    top_k: Annotated[int | None, in_panel("Shape", "k, experts per token.", "--top-k", "-k")] = None,
    dtype: Annotated[
        Literal["fp32", "bf16", "fp16"] | None,
        in_panel("Shape", "Of the tokens and weights.", show_default="bf16, or fp32 on a CPU"),
    ] = None,
    routing: Annotated[Literal["balanced", "skewed"], in_panel("Shape", "skewed favours a few experts.")] = "balanced",
    duty: Annotated[
        Literal["plain", "megatron"] | None,
        in_panel(
            "Shape",
            "megatron has a weight for each expert, the balance loss and main_grad.",
            show_default="the preset's, or plain",
        ),
    ] = None,
    ep: Annotated[int, in_panel("Ranks", "Local ranks that share the experts.")] = 1,
    limit_devices: Annotated[int | None, in_panel("Ranks", "The most ranks that a token may use.")] = None,
    overlap_chunks: Annotated[
        str | None, in_panel("Ranks", "Numbers of chunks to try beside 1.", metavar="N,...", show_default="2,4,8")
    ] = None,
    ranks_per_node: Annotated[str | None, RANKS_PER_NODE] = None,
    dispatch_dtype: Annotated[Literal["fp8"] | None, DISPATCH_DTYPE] = None,
    max_rank_load: Annotated[float | None, MAX_RANK_LOAD] = None,
    static_dispatch: Annotated[
        bool, in_panel("Ranks", "Collectives of fixed size, and no host sync.", "--static-dispatch")
    ] = False,
    device: Annotated[
        Literal["auto", "cpu", "cuda"], in_panel("Ranks", "auto uses GPUs if each rank gets one.")
    ] = "auto",
    only: Annotated[
        list[str] | None,
        in_panel(
            "Run", "Contenders, such as moekit,transformers,bmm. Repeatable.", metavar="NAMES", show_default="all"
        ),
    ] = None,
    batch_invariant_mode: Annotated[
        bool, in_panel("Run", "Add a row with the same bits in any batch.", "--batch-invariant-mode")
    ] = False,
    moe_ep_invariant_combine: Annotated[
        bool, in_panel("Run", "Add a row with the same bits at any EP size too.", "--moe-ep-invariant-combine")
    ] = False,
    seconds: Annotated[float, in_panel("Run", "The time to spend on timing each preset.")] = 10,
    steady: Annotated[
        bool | None, in_panel("Run", "Also time queued steps, and the host's share.", show_default="on a GPU")
    ] = None,
    graphs: Annotated[bool | None, in_panel("Run", "Also time CUDA graph replays.", show_default="on a GPU")] = None,
    kernels: Annotated[bool, in_panel("Run", "List each contender's time by kernel, or by op on a CPU.")] = False,
    json: Annotated[Path | None, in_panel("Run", "Write the results as JSON.", metavar="FILE")] = None,
    chart: Annotated[Path | None, in_panel("Run", "Draw the results as a PNG.", metavar="FILE")] = None,
) -> None:
    """Check and measure whole MoE layers in turn: moekit's back ends, their peers, and the dense bound."""
    sizes = {"tokens": tokens, "hidden_size": hidden_size, "expert_size": expert_size, "experts": experts}
    changes: dict[str, Any] = {**sizes, "top_k": top_k, "ep": ep, "routing": routing, "dtype": dtype, "duty": duty}
    if not 0 <= seconds < math.inf:
        raise RunError(f"--seconds is {seconds}, and must be a finite number, 0 or more.")
    _check_outputs(json, chart)
    if limit_devices is not None:
        if not 1 <= limit_devices <= ep:
            raise RunError(f"--limit-devices {limit_devices} must be from 1 to --ep {ep}.")
        changes |= {"groups": ep, "kept_groups": limit_devices}

    # These import torch, which takes seconds.
    from moekit.cli import machine
    from moekit.cli.bench import launch, report
    from moekit.cli.bench.contenders import choose_contenders, with_variants

    changes["dispatch"] = _dispatch_options(
        ep,
        _ranks_per_node(ranks_per_node or "auto"),
        dispatch_dtype=dispatch_dtype,
        max_rank_load=max_rank_load,
        static_dispatch=static_dispatch,
    )
    chosen = machine.choose_device(device, ep)
    if graphs and chosen != "cuda":
        raise RunError("--graphs needs a GPU for each rank, and this run is on the CPU.")
    contenders = choose_contenders([name.strip() for names in only or () for name in names.split(",")])
    variants = {CHUNKED.format(n): {"overlap_chunks": n} for n in _chunk_counts(overlap_chunks, ep) if n > 1}
    if batch_invariant_mode:
        variants["moekit-batch-invariant"] = {"batch_invariant_mode": True}
    if moe_ep_invariant_combine:
        variants["moekit-ep-invariant"] = {"moe_ep_invariant_combine": True}
    contenders = with_variants(contenders, variants)
    is_own_shape = not presets and [*sizes.values(), top_k].count(None) <= 1  # with one missing, it was forgotten
    names: list[str | None] = [None] if is_own_shape else list(dict.fromkeys(presets or PRESETS))
    workloads = [make_workload(name, chosen, **changes) for name in names]
    if not presets:
        workloads = _those_that_fit(workloads, chosen)
    graphs = chosen == "cuda" if graphs is None else graphs
    pending = launch.run(workloads, contenders, chosen, seconds, steady=steady, graphs=graphs, kernels=kernels)

    out = console()
    here = machine.this_machine(chosen)
    results = []
    out.print(printable(here.describe()))
    for result in pending:
        out.print()
        report.show(result, out)
        results.append(result)
        if json:  # after each, so that an interrupted run keeps what it has
            json.write_text(report.as_json(here, results), encoding="utf-8")
    out.print(f"\n{report.legend(results)}", style="dim")
    if chart:
        from moekit.cli.bench.chart import write_chart

        write_chart(chart, here.describe(), results)
    check_outcome(results)


def check_outcome(results: list[Result]) -> None:
    rows = [row for result in results for row in result.rows]
    if wrong := dict.fromkeys(row.name for row in rows if row.status == "wrong"):
        raise RunError(f"Wrong results from {', '.join(wrong)}.")
    if not any(row.status == "ok" for row in rows):
        raise RunError("No contender could be measured.")


def _chunk_counts(text: str | None, ep: int) -> list[int]:
    if text is None:
        return [2, 4, 8] if ep > 1 else []
    if not re.fullmatch(r"\d{1,9}(,\d{1,9})*", text := text.replace(" ", "")):
        raise RunError(f"--overlap-chunks {text!r} should be whole numbers, such as 2,4,8.")
    counts = list(map(int, text.split(",")))
    for count in counts:
        _dispatch_options(ep, "auto", overlap_chunks=count)
    return counts


def _ranks_per_node(text: str) -> int | str | None:
    return int(text) if text.isdecimal() else None if text.lower() == "none" else text


def _dispatch_options(ep: int, ranks_per_node: Any, **given: Any) -> dict[str, Any]:
    from moekit.config import DispatchOptions
    from moekit.distributed.nodes import check_nodes

    try:
        options = DispatchOptions(ranks_per_node=ranks_per_node, **given).switched_on()
        check_nodes(ep, ranks_per_node)
    except ValueError as error:
        raise RunError(str(error)) from None
    if options and ep == 1:
        raise RunError(
            f"--{next(iter(options)).replace('_', '-')} needs --ep 2 or more: with one rank, nothing travels."
        )
    return options if ranks_per_node else options | {"ranks_per_node": None}


def _check_outputs(json: Path | None, chart: Path | None) -> None:
    if chart and chart.suffix.lower() != ".png":
        raise RunError(f"--chart draws a PNG, so {chart} should end in .png.")
    if json and chart and json.resolve() == chart.resolve():
        raise RunError("--json and --chart name the same file.")
    for path in filter(None, (json, chart)):
        if not path.parent.is_dir():
            raise RunError(f"Cannot write {path}: there is no folder {path.parent}.")
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise RunError(f"Cannot write {path}: it is a folder, or permission is lacking.")


def _those_that_fit(workloads: list[Workload], device: str) -> list[Workload]:
    """A preset that the user did not name should not stop the others."""
    from moekit.cli.bench.problem import check_fits

    fitting = []
    refusals = []
    for workload in workloads:
        try:
            check_fits(workload, device)
            fitting.append(workload)
        except RunError as refusal:
            refusals.append(refusal)
    if not fitting:
        raise refusals[0]
    for reason in refusals:
        console(stderr=True).print(f"Skipped: {reason}", style="yellow")
    return fitting
