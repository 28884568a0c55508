"""The `moekit` command. A subcommand is a package or module of its name, and `launcher` starts their ranks."""

import sys
from typing import Annotated

import typer

import moekit
from moekit.cli.bench import command as bench_command
from moekit.cli.checkpoint import checkpoint
from moekit.cli.doctor import command as doctor_command
from moekit.cli.report import report
from moekit.cli.run import command as run_command
from moekit.cli.train import command as train_command
from moekit.cli.tune import command as tune_command
from moekit.cli.upcycle import command as upcycle_command
from moekit.io.console import console
from moekit.io.messages import RunError, one_line

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command(context_settings=run_command.CONTEXT_SETTINGS)(run_command.run)
app.command()(train_command.train)
app.command()(report)
app.command()(bench_command.bench)
app.command()(doctor_command.doctor)
app.command()(tune_command.tune)
app.command()(upcycle_command.upcycle)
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
