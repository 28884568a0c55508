"""The terminal, for the commands and for progress bars. The layer does not load it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from moekit.io.messages import one_line


def console(stderr: bool = False) -> Console:
    """Paths and samples are the user's text, so nothing that is printed is read as markup."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def progress_bar(verb: str, nbytes: int) -> Iterator[Callable[[float], None]]:
    """Yields the function that advances it. It shows only on a terminal."""
    terminal = console(stderr=True)
    if not terminal.is_terminal:
        yield lambda done: None
        return
    columns = (verb, BarColumn(), DownloadColumn(), TimeRemainingColumn())
    with Progress(*columns, console=terminal, refresh_per_second=2) as bar:
        task = bar.add_task("", total=nbytes)
        yield lambda done: bar.advance(task, done)


def print_notes(lines: Iterable[str]) -> None:
    for line in lines:
        console(stderr=True).print(f"note: {one_line(line)}", style="yellow")
