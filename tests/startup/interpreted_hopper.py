"""Under TRITON_INTERPRET=1, the CPU counts as an sm90 card, and tests/gluon_interpreter.py stands in for Gluon.

It acts as moekit's modules are imported, so it also serves the processes that a command under test starts.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import spec_from_file_location
from pathlib import Path

_TRITON = "moekit.kernels.experts.triton"


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if os.environ.get("TRITON_INTERPRET") != "1":
            return None
        if name == f"{_TRITON}.hopper.gluon":
            return spec_from_file_location(name, Path(__file__).parents[1] / "gluon_interpreter.py")
        if name != f"{_TRITON}.tiles":
            return None
        spec = PathFinder.find_spec(name, path)
        run = spec.loader.exec_module

        def as_sm90(tiles):
            run(tiles)
            tiles.architecture = lambda device: 90

        spec.loader.exec_module = as_sm90
        return spec


def install():
    sys.meta_path.insert(0, _Finder)
