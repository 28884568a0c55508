"""`copy.deepcopy` of modules that hold process groups, for EMA and reference models."""

import copy
from typing import Any, Self

import torch

from moekit.torch_internals import COMPILED_CALL, process_groups


class SharesGroups:
    """A copy talks over the same process groups. Made under `inference_mode`, it can still count and train."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo.update((id(group), group) for group in process_groups())
        twin = memo[id(self)] = object.__new__(type(self))
        state = {name: value for name, value in vars(self).items() if name != COMPILED_CALL}
        with torch.inference_mode(False):
            vars(twin).update(copy.deepcopy(state, memo))
        return twin
