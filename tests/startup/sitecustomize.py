"""Python runs this first in each process that a test starts."""

import gc

import interpreter_hooks

# Importing Megatron then takes a third less time.
gc.set_threshold(100_000)  # as `tests.ranks.OBJECTS_BETWEEN_COLLECTIONS`, which would import torch
interpreter_hooks.install()
