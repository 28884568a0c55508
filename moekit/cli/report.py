"""`moekit report`."""

from pathlib import Path
from typing import Annotated

import typer

from moekit.messages import console, printable


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The output folder of a run.")],
) -> None:
    """Draw a run's losses and expert load into DIR/report.png, and name dead or overloaded experts."""
    from moekit.training.report import write_report

    for line in write_report(folder):
        console().print(printable(line))
