"""`copy.deepcopy` of modules that hold process groups, for EMA and reference models."""

import copy
from typing import Any, Self

import torch
from torch.distributed import distributed_c10d


class SharesGroups:
    """A copy talks over the same process groups. Made under `inference_mode`, it can still count and train."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo.update((id(group), group) for group in distributed_c10d._world.pg_map)
        twin = memo[id(self)] = object.__new__(type(self))
        state = {name: value for name, value in vars(self).items() if name != "_compiled_call_impl"}
        with torch.inference_mode(False):
            vars(twin).update(copy.deepcopy(state, memo))
        return twin
