"""What the commands' flags have in common."""

from typing import Any

import typer


def in_panel(panel: str, help: str, *names: str, **options: Any) -> Any:
    """A flag that `--help` lists under `panel`."""
    return typer.Option(*names, help=help, rich_help_panel=panel, **options)
