"""Python runs this first in each process that a test starts. Importing Megatron then takes a third less time."""

import gc

gc.set_threshold(100_000)  # as `tests.ranks.OBJECTS_BETWEEN_COLLECTIONS`, which would import torch
