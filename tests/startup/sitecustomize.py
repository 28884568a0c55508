"""Python runs this first in each process that a test starts."""

import gc

import interpreted_hopper

# Importing Megatron then takes a third less time.
gc.set_threshold(100_000)  # as `tests.ranks.OBJECTS_BETWEEN_COLLECTIONS`, which would import torch
interpreted_hopper.install()
