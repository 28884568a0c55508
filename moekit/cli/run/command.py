"""`moekit run`: check the flags, and then run the script in this process as `python SCRIPT FLAGS` would."""

import builtins
import multiprocessing
import os
import signal
import sys
import types
from concurrent.futures import ProcessPoolExecutor
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from moekit.cli.run.preparation import prepared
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
    if assignments and layer == "stock":
        raise RunError("--set changes moekit's layer, which --layer stock does not use. Leave one of them out.")
    has_variable = os.environ.get("MOEKIT_INSTALL", "").strip() not in ("", "0")
    if has_variable and (assignments or layer == "stock"):
        raise RunError("MOEKIT_INSTALL chooses the layer and its options. Unset it to use --set or --layer stock.")
    path = Path(script).absolute()
    if not path.is_file():
        raise RunError(f"{script} is not a file. The script comes after moekit's flags, and before its own.")
    source = path.read_bytes()
    sys.argv = [script, *(flags or [])]
    # Before `--set` is checked, since the script's folder may have the Megatron that is to be used.
    if not sys.flags.safe_path:  # with which Python adds no folder, for moekit or for a script
        sys.path[0] = str(path.resolve().parent)
    options = _read_keywords(assignments or []) if layer == "moekit" and not has_variable else None
    with prepared(options, may_differ or []):
        _run_as_main(source, str(path))


def _read_keywords(assignments: list[str]) -> dict[str, Any]:
    """The checks import torch and Megatron, which must be left to the script. So another process makes them."""
    if not assignments:
        return {}
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as helper:
        return helper.submit(_parse_quietly, assignments).result()


def _parse_quietly(assignments: list[str]) -> dict[str, Any]:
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


def _run_as_main(source: bytes, filename: str) -> None:
    """An error ends in Python's own report and exit status, so that the command line never rewords it.

    `runpy.run_path` would give `__main__` back before the script's threads and exit handlers have run.
    """
    module = types.ModuleType("__main__")
    vars(module).update(__file__=filename, __loader__=SourceFileLoader("__main__", filename), __builtins__=builtins)
    sys.modules["__main__"] = module  # where pickle and spawned workers look for the script's classes
    try:
        exec(compile(source, filename, "exec", dont_inherit=True), vars(module))
    except SystemExit:
        raise
    except RunError as error:  # moekit's own, such as that this Megatron is too old
        sys.exit(str(error))
    except BaseException as error:
        below_this_frame = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(below_this_frame), below_this_frame)
        sys.exit(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1)
