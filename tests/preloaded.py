"""What makes a process fit to be a rank on the CPU. Such ranks are forked from a process that has imported this."""

import atexit
import functools
import gc
import importlib
import os
import sys
from contextlib import suppress

from tests import environment

# Before the imports below, which look for all of these.
os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
environment.hide(environment.GPU_ONLY)
environment.hide_unsupported()

# Each rank would take seconds to import these.
FAMILIES = ("bloom", "llama", "mixtral", "qwen3_moe")
SAVING = "megatron.core.dist_checkpointing.strategies.filesystem_async"
MODULES = ["tests.megatron_setup", SAVING, "hypothesis.strategies", "moekit.sharding", "peft"]
MODULES += [f"transformers.models.{family}.modeling_{family}" for family in FAMILIES]
MODULES += ["torch.distributed.optim"]  # torch 2.11 scripts its classes on import, which fails under `cpu_host`

gc.set_threshold(importlib.import_module("tests.ranks").OBJECTS_BETWEEN_COLLECTIONS)
environment.import_old_megatron()
for name in MODULES:
    with suppress(ModuleNotFoundError):  # a test that needs it will say so
        importlib.import_module(name)

# For its first save megatron-core 0.16.1 spawns a process, which would import torch anew for every rank.
_saving = sys.modules.get(SAVING)
if hasattr(_saving, "_results_queue"):
    _saving._get_write_results_queue = functools.cache(importlib.import_module("moekit.megatron.compat").forked_queue)

gc.freeze()  # or each rank's collector would walk, and so copy, all of it
atexit.register(gc.unfreeze)  # or Triton would report its frozen objects as leaks
