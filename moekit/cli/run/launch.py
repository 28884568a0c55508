"""Lets Megatron's training loop start without a launcher, and from the megatron-core wheel."""

import functools
import os
from pathlib import Path
from typing import Any

import torch.distributed as dist

from moekit.megatron.patching import Patches, arguments_of


def one_rank_without_launcher() -> Patches:
    real_init = dist.init_process_group

    @functools.wraps(real_init)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        """A rank that is alone has nobody to meet, so it needs no address."""
        given = arguments_of(real_init, *args, **kwargs)
        size = given.get("world_size", -1)
        is_alone = size == 1 or (size == -1 and os.environ.get("WORLD_SIZE", "1") == "1")
        has_address = "MASTER_ADDR" in os.environ or given.get("init_method") not in (None, "env://")
        if is_alone and not has_address and given.get("store") is None:
            given |= {"init_method": None, "store": dist.HashStore(), "rank": 0, "world_size": 1}
        return real_init(**given)

    yield dist, "init_process_group", init_process_group


def prebuilt_dataset_helpers() -> Patches:
    """The loop runs `make` for the datasets' C++ helpers. The wheel has them built, and has no Makefile."""
    from megatron.core.datasets import utils as dataset_utils  # after moekit.megatron, which must import Megatron first

    if not Path(dataset_utils.__file__).with_name("Makefile").exists():
        yield dataset_utils, "compile_helpers", lambda: None
