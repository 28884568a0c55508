"""Run a file as `python FILE FLAGS` would, in this process.

`runpy.run_path` does not: it leaves `sys.path` alone, and gives `__main__` back before the script's threads and
exit handlers have run.
"""

import builtins
import signal
import sys
import types
from importlib.machinery import SourceFileLoader
from pathlib import Path

from moekit.io.messages import RunError


class Script:
    def __init__(self, name: str, flags: list[str]) -> None:
        self.argv = [name, *flags]
        self.path = Path(name).absolute()
        if not self.path.is_file():
            raise RunError(f"{name} is not a file. The script comes after moekit's flags, and before its own.")
        self.source = self.path.read_bytes()

    def take_over_process(self) -> None:
        """From now on `sys.argv` and `sys.path` are the script's."""
        sys.argv = self.argv
        if not sys.flags.safe_path:  # with which Python adds no folder, for moekit or for a script
            sys.path[0] = str(self.path.resolve().parent)

    def run(self) -> None:
        """An error ends in Python's own report and exit status, so that the command line never rewords it."""
        filename = str(self.path)
        module = types.ModuleType("__main__")
        vars(module).update(__file__=filename, __loader__=SourceFileLoader("__main__", filename), __builtins__=builtins)
        sys.modules["__main__"] = module  # where pickle and spawned workers look for the script's classes
        try:
            exec(compile(self.source, filename, "exec", dont_inherit=True), vars(module))
        except SystemExit:
            raise
        except RunError as error:  # moekit's own, such as that this Megatron is too old
            sys.exit(str(error))
        except BaseException as error:
            below_this_frame = error.__traceback__ and error.__traceback__.tb_next
            sys.excepthook(type(error), error.with_traceback(below_this_frame), below_this_frame)
            sys.exit(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1)
