"""One rank's six GEMMs at full size, on random inputs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moekit.cli.bench.problem import DTYPES
from moekit.cli.bench.workloads import Workload
from moekit.kernels import checks
from moekit.kernels.backends import shrunk
from moekit.kernels.comparison import ROUNDING, Mismatch, compare
from moekit.kernels.experts.activations import Activation
from moekit.kernels.experts.operands import Call, ExpertWeights
from moekit.kernels.experts.triton.choice import ExpertsCase
from moekit.kernels.experts.triton.down_backward import down_backward
from moekit.kernels.experts.triton.plan import plan_tiles
from moekit.kernels.experts.triton.project import project
from moekit.kernels.experts.triton.tiles import Tiling, architecture, default_tiling
from moekit.kernels.experts.triton.up import up
from moekit.kernels.experts.triton.weight_gradient import Rows, weight_gradient
from moekit.kernels.permute import permutation

_CHECKED_AS = {"up": "up", "down": "down", "down_backward": "down backward", "dx": "dX", "dw1": "dW1", "dw2": "dW2"}
_PIECE = 2**24  # elements that are compared at a time, in float64
_REPEATS = 10


class Problem:
    """Every expert is as likely as any other. The weights' gradients are added to fp32 buffers, as under Megatron."""

    def __init__(self, workload: Workload, gated: bool, device: torch.device) -> None:
        torch.manual_seed(0)
        self.device = device
        self.dtype = DTYPES[workload.dtype]
        experts = workload.local_experts
        hidden = workload.hidden_size
        width = workload.expert_size
        z_width = 2 * width if gated else width
        ids = torch.randint(experts, (workload.tokens, workload.top_k), device=device)
        self.call = Call(
            self._normal(workload.tokens, hidden),
            torch.rand(ids.shape, device=device),
            ExpertWeights(self._matrices(experts, z_width, hidden), self._matrices(experts, hidden, width)),
            permutation.sort_in_torch(ids, experts, ids.numel()),
            Activation("silu" if gated else "gelu", gated),
        )
        self.z = self._normal(workload.rows, z_width)
        self.a = self._normal(workload.rows, width)
        self.main_grad = torch.zeros(experts * z_width * hidden, device=device)  # for one weight at a time
        self.reference_tiling = default_tiling(architecture(device), self.dtype, rows_per_expert=1000)
        self.case = ExpertsCase(
            self.dtype, shrunk(hidden), shrunk(width), workload.top_k, self.call.activation, main_grad=torch.float32
        )

    def gemm(self, name: str, tiling: Tiling) -> Callable[[], object]:
        """What runs the GEMM that has this `name` in a `Tiling`. The tokens also stand in for dY, and Z for dZ."""
        call = self.call
        weight1, weight2, _, _ = call.experts
        plan = plan_tiles(call.permutation, tiling)
        tokens = Rows(call.x, call.permutation.row_to_slot)
        gemms: dict[str, Callable[[], object]] = {
            "up": partial(up, call, plan, keep_z=True),
            "down": partial(project, self.a, weight2, False, None, call.weights, plan),
            "down_backward": partial(down_backward, call, self.z, call.x, plan, needs_g=True),
            "dx": partial(project, self.z, weight1, True, None, call.weights, plan),
            "dw1": partial(weight_gradient, self._buffer(weight1), Rows(self.z), tokens, plan, accumulate=True),
            "dw2": partial(weight_gradient, self._buffer(weight2), tokens, Rows(self.a), plan, accumulate=True),
        }
        return gemms[name]

    def check(self, name: str, tiling: Tiling) -> None:
        """Compare that GEMM with its twin, on a small input that gets the same machine code."""
        case = self.case._replace(tiling=tiling, backward=name not in ("up", "down"))
        pair = next(each for each in checks.pairs(case, self.device) if each.name == _CHECKED_AS[name])
        compare(pair.name, pair.kernel(), pair.twin(), pair.rounding)

    def check_at_full_size(self, name: str, tiling: Tiling) -> None:
        """Compare that GEMM with the portable one, and with itself. A race may show only when every SM is busy."""
        actual = self._results(name, tiling)
        for ours, theirs in zip(actual, self._results(name, self.reference_tiling), strict=True):
            for pieces in zip(ours.flatten().split(_PIECE), theirs.flatten().split(_PIECE), strict=True):
                compare(f"{name} at full size", *pieces, ROUNDING[self.dtype])
        for _ in range(_REPEATS if self.device.type == "cuda" else 1):
            if not all(map(torch.equal, actual, self._results(name, tiling))):
                raise Mismatch(f"{name} gives other bits when it is repeated")

    def _results(self, name: str, tiling: Tiling) -> list[Tensor]:
        self.main_grad.zero_()
        results: Any = self.gemm(name, tiling)()
        if results is None:
            return [self.main_grad.clone()]
        return [results] if isinstance(results, Tensor) else list(results)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def _matrices(self, count: int, height: int, width: int) -> Tensor:
        return self._normal(count, height, width).mul_(width**-0.5)

    def _buffer(self, weight: object) -> Tensor:
        assert isinstance(weight, Tensor)
        return self.main_grad[: weight.numel()].view(weight.shape)
