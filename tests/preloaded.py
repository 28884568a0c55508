"""What the process that ranks are forked from imports once, since each rank would take seconds to."""

import gc

import pytest  # noqa: F401
import transformers

import moekit.sharding  # noqa: F401

for family in ("Bloom", "Llama", "Mixtral", "Qwen3Moe"):
    getattr(transformers, f"{family}Model")
gc.freeze()  # or each rank's collector would walk, and so copy, all of it
