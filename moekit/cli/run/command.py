"""The flags of `moekit run`. Those of `--set` are checked before the script starts."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from typing import Annotated, Any, Literal

import typer

from moekit.cpu_host.gpu_packages import replace_without_gpu
from moekit.io.messages import RunError, quietly

# The first word that is no flag of ours is the script, and all that follows is the script's.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file that trains with Megatron.")],
    flags: Annotated[list[str] | None, typer.Argument(metavar="[ITS FLAGS]", help="Passed on as they are.")] = None,
    layer: Annotated[Literal["moekit", "stock"], typer.Option(help="Whose MoE layer Megatron builds.")] = "moekit",
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="A keyword of swap_moe. May be repeated.")
    ] = None,
    may_differ: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A setting or tensors that need not be the checkpoint's. May be repeated."),
    ] = None,
) -> None:
    """Run a Megatron script, unedited, on moekit's MoE layer. Without a GPU it is rehearsed on the CPU.

    For several ranks: torchrun --nproc-per-node 8 -m moekit run SCRIPT ...
    """
    from moekit.cli.run.preparation import prepared
    from moekit.cli.run.script import Script

    if assignments and layer == "stock":
        raise RunError("--set changes moekit's layer, which --layer stock does not use. Leave one of them out.")
    has_variable = os.environ.get("MOEKIT_INSTALL", "").strip() not in ("", "0")
    if has_variable and (assignments or layer == "stock"):
        raise RunError("MOEKIT_INSTALL chooses the layer and its options. Unset it to use --set or --layer stock.")
    program = Script(script, flags or [])
    program.take_over_process()  # first, since the script's folder may have the Megatron that is to be used
    options = read_keywords(assignments or []) if layer == "moekit" and not has_variable else None
    with prepared(options, may_differ or []):
        program.run()


def read_keywords(assignments: list[str]) -> dict[str, Any]:
    """The checks import torch and Megatron, which must be left to the script. So another process makes them."""
    if not assignments:
        return {}
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as helper:
        return helper.submit(_read, assignments).result()


def _read(assignments: list[str]) -> dict[str, Any]:
    with quietly():
        replace_without_gpu()
        return parse_keywords(assignments)


def parse_keywords(assignments: list[str]) -> dict[str, Any]:
    """`swap_moe`'s, checked."""
    from moekit.cli.train.overrides import parse_assignment
    from moekit.megatron.specs import swap_keywords, swap_options

    hints = swap_keywords()
    unknown = f"swap_moe takes only {', '.join(hints)}."
    options = dict(parse_assignment(each, hints, unknown) for each in assignments)
    try:
        swap_options(**options)
    except (TypeError, ValueError) as error:
        raise RunError(f"--set: {error}") from None
    return options
