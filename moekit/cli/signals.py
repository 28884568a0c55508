"""Letting a command clean up when it is told to stop."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Stopped(SystemExit):
    """A signal told the command to stop. The exit status is the one that a shell gives for that signal."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.signal = signal.Signals(number)


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Raise `Stopped`. By default SIGTERM and SIGHUP end Python at once, which would leave unfinished folders."""
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    previous = {number: handler for number, handler in handlers.items() if handler != signal.SIG_IGN}

    def stop(number: int, _: object) -> None:
        for each in previous:
            signal.signal(each, signal.SIG_IGN)  # a second Ctrl-C must not cut the cleaning short
        raise Stopped(number)

    try:
        for number in previous:
            signal.signal(number, stop)
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
