"""The experts' six GEMMs for sm90, in Gluon, the lower-level language that ships inside Triton. Start at pipeline.py.

They compute what the portable kernels one folder up do, and are launched by the same functions, given a `HopperTile`.
`gl` is Gluon on a GPU, and a stand-in with the same names under TRITON_INTERPRET=1.
"""

from importlib import import_module
from typing import Any, TypeAlias

from moekit.kernels.launch import INTERPRETED

# For annotations. In a kernel they stand in quotes, since Triton looks up every other name.
Descriptor: TypeAlias = Any  # of TMA
Shared: TypeAlias = Any  # buffers or barriers in shared memory

gl: Any = import_module(f"{__name__}.{'interpreter' if INTERPRETED else 'gluon'}")
