"""`moekit report`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from moekit.io.console import console
from moekit.io.messages import RunError, printable
from moekit.io.routing_log import FILE_NAME
from moekit.io.run_folder import METRICS_FILE


def report(
    folder: Annotated[
        Path,
        typer.Argument(metavar="DIR", help="The output folder of `moekit train`, or the one that `moekit run` named."),
    ],
) -> None:
    """Draw a run's losses and expert load into DIR/report.png, and name dead or overloaded experts.

    For a `moekit run` job, draw each layer's load, dead experts, dropped routes and traffic.
    """
    from moekit.cli.report.routing import write_routing_report
    from moekit.cli.report.training import write_report

    was_trained = os.path.isfile(folder / METRICS_FILE)
    if not (was_trained or os.path.isfile(folder / FILE_NAME)):
        raise RunError(
            f"{folder} is not the folder of a run that has made a step: it has no {METRICS_FILE} and no {FILE_NAME}."
        )
    for line in write_report(folder) if was_trained else write_routing_report(folder):
        console().print(printable(line))
