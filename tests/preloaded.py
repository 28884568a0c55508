"""What the process that ranks are forked from imports once, since each rank would take seconds to."""

import gc
import importlib

from tests.ranks import OBJECTS_BETWEEN_COLLECTIONS

gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
for name in ("tests.megatron_setup", "hypothesis.strategies", "moekit.sharding", "peft", "pytest"):
    importlib.import_module(name)
for family in ("bloom", "llama", "mixtral", "qwen3_moe"):
    importlib.import_module(f"transformers.models.{family}.modeling_{family}")
gc.freeze()  # or each rank's collector would walk, and so copy, all of it
