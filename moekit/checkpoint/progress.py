"""A progress bar in bytes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from moekit.io.console import console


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
