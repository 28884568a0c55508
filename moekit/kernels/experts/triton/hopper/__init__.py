"""The experts' six GEMMs for sm90, in Gluon, the lower-level language that ships inside Triton. Start at pipeline.py.

They compute what the portable kernels one folder up do, and are launched by the same functions, given a `HopperTile`.
`gl` is all that they use of Gluon. To run them on a CPU, the tests put an interpreter with the same names in its place.
"""

from typing import Any, TypeAlias

from moekit.kernels.experts.triton.hopper import gluon

# For annotations. In a kernel they stand in quotes, since Triton looks up every other name.
Descriptor: TypeAlias = Any  # of TMA
Shared: TypeAlias = Any  # buffers or barriers in shared memory

gl: Any = gluon
