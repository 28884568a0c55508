"""The `moekit` command. Each module here is one subcommand."""

import sys
from typing import Annotated

import typer

import moekit
from moekit.cli.bench import bench
from moekit.cli.checkpoint import checkpoint
from moekit.cli.doctor import doctor
from moekit.cli.report import report
from moekit.cli.train import train
from moekit.cli.upcycle import upcycle
from moekit.messages import RunError, console, one_line

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(train)
app.command()(report)
app.command()(bench)
app.command()(doctor)
app.command()(upcycle)
app.add_typer(checkpoint, name="checkpoint")


def _show_version(wanted: bool) -> None:
    if wanted:
        console().print(f"moekit {moekit.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """A Mixture-of-Experts layer for Megatron-Core."""


def main() -> None:
    try:
        app(prog_name="moekit")
    except (RunError, OSError) as error:
        console(stderr=True).print(f"error: {one_line(error)}", style="red")
        sys.exit(1)
