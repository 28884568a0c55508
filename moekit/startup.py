"""`MOEKIT_INSTALL`: `install` in every process that inherits the variable, as the ranks of Ray and `spawn` do.

Python runs moekit.pth as it starts, and that imports this module only if the variable is set.
"""

import functools
import os

from moekit.io.before_import import before_megatron
from moekit.io.messages import RunError

VARIABLE = "MOEKIT_INSTALL"


@functools.cache  # Python reads a virtual environment's .pth files twice
def install_with_megatron() -> None:
    """It waits for the process's own import of Megatron, and imports neither that nor torch sooner."""
    value = os.environ.get(VARIABLE, "").strip()
    if value not in ("", "0"):
        assignments = [] if value == "1" else value.replace(",", " ").split()
        before_megatron(functools.partial(_install, assignments))


def _install(assignments: list[str]) -> None:
    try:
        from moekit.cli.run.command import parse_keywords
        from moekit.megatron import install

        if not all("=" in each for each in assignments):
            raise RunError(f"it must be 0, 1 or a list of NAME=VALUE, and is {os.environ[VARIABLE]!r}.")
        install(**parse_keywords(assignments)).may_go_unused = True  # as in a driver, or a data loader's worker
    except RunError as error:
        raise RunError(f"{VARIABLE}: {str(error).removeprefix('--set').lstrip(': ')}") from None
