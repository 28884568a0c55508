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
def keeping_handlers() -> Iterator[None]:
    """Afterwards each of `STOP_SIGNALS` has the handler that it had before."""
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Raise `Stopped`. By default SIGTERM and SIGHUP end Python at once, which would leave unfinished folders."""
    heeded = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]

    def stop(number: int, _: object) -> None:
        for each in heeded:
            signal.signal(each, signal.SIG_IGN)  # a second Ctrl-C must not cut the cleaning short
        raise Stopped(number)

    with keeping_handlers():
        for number in heeded:
            signal.signal(number, stop)
        yield
