"""`moekit report`."""

from pathlib import Path
from typing import Annotated

import typer

from moekit.io.console import console
from moekit.io.messages import printable


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The output folder of a run.")],
) -> None:
    """Draw a run's losses and expert load into DIR/report.png, and name dead or overloaded experts."""
    from moekit.cli.train.report import write_report

    for line in write_report(folder):
        console().print(printable(line))
