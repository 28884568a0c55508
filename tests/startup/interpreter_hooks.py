"""Under TRITON_INTERPRET=1, the CPU counts as an sm90 card, and tests/gluon_interpreter.py stands in for Gluon.

Triton's interpreter is also spared work that has no effect. All this happens as modules are imported, so it also
serves the processes that a command under test starts.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import spec_from_file_location
from pathlib import Path

_TRITON = "moekit.kernels.experts.triton"


def _as_sm90(tiles):
    tiles.architecture = lambda device: 90


def _without_waste(interpreter):
    # It would repeat each int32 operation in int64, for an assert that it then skips.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)

    # It would patch Triton's language anew at each call of a helper. Once for each module of a launch is enough.
    launch = interpreter.GridExecutor.__call__
    patch = interpreter._patch_lang
    patched = set()

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    interpreter.GridExecutor.__call__ = launch_afresh
    interpreter._patch_lang = patch_once


class _Finder:
    def __init__(self, as_hopper):
        self.changes = {"triton.runtime.interpreter": _without_waste}
        self.stand_ins = {}
        if as_hopper:
            self.changes[f"{_TRITON}.tiles"] = _as_sm90
            self.stand_ins[f"{_TRITON}.hopper.gluon"] = Path(__file__).parents[1] / "gluon_interpreter.py"

    def find_spec(self, name, path, target=None):
        if os.environ.get("TRITON_INTERPRET") != "1":
            return None
        if name in self.stand_ins:
            return spec_from_file_location(name, self.stand_ins[name])
        if name not in self.changes:
            return None
        spec = PathFinder.find_spec(name, path)
        run = spec.loader.exec_module

        def run_and_change(module):
            run(module)
            self.changes[name](module)

        spec.loader.exec_module = run_and_change
        return spec


def install(as_hopper=True):
    sys.meta_path.insert(0, _Finder(as_hopper))
