"""The terminal, for the commands and for progress bars. The layer does not load it."""

from rich.console import Console


def console(stderr: bool = False) -> Console:
    """Paths and samples are the user's text, so nothing that is printed is read as markup."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
