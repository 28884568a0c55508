"""The flags of `moekit run`."""

from typing import Annotated, Literal

import typer

from moekit.io.messages import RunError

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
    from moekit.cli.run.keywords import read_keywords
    from moekit.cli.run.preparation import prepared
    from moekit.cli.run.script import Script

    if assignments and layer == "stock":
        raise RunError("--set changes moekit's layer, which --layer stock does not use. Leave one of them out.")
    program = Script(script, flags or [])
    program.take_over_process()  # first, since the script's folder may have the Megatron that is to be used
    options = read_keywords(assignments or []) if layer == "moekit" else None
    with prepared(options, may_differ or []):
        program.run()
