"""Making another library's router choose given experts, and still weigh them by its own code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from moekit.kernels.ids import as_routes


class ForcedTopK(TorchFunctionMode):
    """In this mode a top-k over all experts answers with `ids` [..., k], and with those experts' scores."""

    def __init__(self, ids: Tensor, num_experts: int) -> None:
        super().__init__()
        self.ids = ids
        self.num_experts = num_experts
        self.answer: Tensor | None = None  # [T, k] int64, once the router has asked
        self._unmasked: dict[Tensor, Tensor] = {}

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.masked_fill, Tensor.masked_fill) and args:
            self._unmasked[result] = args[0]
        if func not in (torch.topk, Tensor.topk) or not args:
            return result
        # A limit on groups masks scores to sway the choice. An expert that is chosen anyway has its real score.
        scores = self._unmasked.get(args[0], args[0])
        if scores.ndim != 2 or scores.shape[1] < self.num_experts:  # a top-k of groups, or inside them
            return result
        num_tokens, k = result.indices.shape
        self.answer = as_routes(self.ids, num_tokens, k, scores.device).clone()  # it may be an inference tensor
        _check_range(self.answer, scores.shape[1])
        return torch.return_types.topk((scores.gather(1, self.answer), self.answer))


def _check_range(ids: Tensor, num_experts: int) -> None:
    rule = f"A transformers router has no unused slots, so expert_ids must be between 0 and {num_experts - 1}"
    outside = (ids < 0) | (ids >= num_experts)
    if not ids.is_cpu:
        torch._assert_async(~outside.any(), rule)  # reading the answer would wait for the device
    elif outside.any():
        raise ValueError(f"{rule}, but one is {int(ids[outside][0])}.")
