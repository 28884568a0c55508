"""Transformer Engine's linears. Their parameters are registered in its order, by which optimizer state is saved."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moekit.cpu_host.transformer_engine.norms import WithExtraState, norm_parameters, normalize


class _Linears(WithExtraState):
    """Any number of matrices of one shape, each with its bias. The keywords that it ignores choose kernels."""

    fp8 = False
    fp8_calibration = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        return_bias: bool = False,
        parallel_mode: str | None = None,
        sequence_parallel: bool = False,
        tp_group: ProcessGroup | None = None,
        tp_size: int = 1,
        init_method: Callable[[Tensor], object] | None = None,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        params_dtype: torch.dtype | None = None,
        device: Any = None,
        **_: Any,
    ) -> None:
        super().__init__()
        self.tp_group = tp_group
        self.tp_size = tp_size if tp_group is None else tp_group.size()
        self.parallel_mode = parallel_mode  # read at each call: Megatron unsets it to overlap the shared expert
        self.sequence_parallel = sequence_parallel and self.tp_size > 1
        self.in_features = in_features // (self.tp_size if parallel_mode == "row" else 1)
        self.out_features = out_features // (self.tp_size if parallel_mode == "column" else 1)
        self.use_bias = bias
        self.return_bias = return_bias
        self.fp8_meta = {"fp8_checkpoint": False}
        self.param_init_meta: dict[str, object] = {}
        self._factory: dict[str, Any] = {"dtype": params_dtype, "device": device}
        self._init_method = init_method or (lambda weight: nn.init.normal_(weight, std=0.023))
        self._get_tracker = get_rng_state_tracker
        self._tracker_name = (rng_tracker_name,) if rng_tracker_name else ()

    def _add_matrix(self, suffix: str = "") -> None:
        weight = nn.Parameter(torch.empty(self.out_features, self.in_features, **self._factory))
        with self._get_tracker().fork(*self._tracker_name) if self._get_tracker else nullcontext(), torch.no_grad():
            self._init_method(weight)
        _mark_split(weight, 1 if self.parallel_mode == "row" else 0)
        setattr(self, f"weight{suffix}", weight)
        if not self.use_bias:
            setattr(self, f"bias{suffix}", torch.empty(0, **self._factory))
            return
        bias = nn.Parameter(torch.zeros(self.out_features, **self._factory))
        if self.parallel_mode == "column":
            _mark_split(bias, 0)
        elif self.parallel_mode == "row":
            vars(bias)["sequence_parallel"] = self.sequence_parallel
        setattr(self, f"bias{suffix}", bias)

    def _multiply(self, x: Tensor, suffix: str = "") -> Tensor:
        from megatron.core import tensor_parallel  # which imports this module

        mode = self.parallel_mode if self.tp_size > 1 else None
        weight = getattr(self, f"weight{suffix}")
        bias = getattr(self, f"bias{suffix}") if self.use_bias and not self.return_bias else None
        if mode == "column" and self.sequence_parallel:
            x = tensor_parallel.gather_from_sequence_parallel_region(x, group=self.tp_group)
        elif mode == "column":
            x = tensor_parallel.copy_to_tensor_model_parallel_region(x, group=self.tp_group)
        if mode != "row":
            return _no_view(F.linear(x, weight, bias))
        if self.sequence_parallel:
            y = tensor_parallel.reduce_scatter_to_sequence_parallel_region(F.linear(x, weight), group=self.tp_group)
        else:
            y = tensor_parallel.reduce_from_tensor_model_parallel_region(F.linear(x, weight), group=self.tp_group)
        return _no_view(y) if bias is None else y + bias

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        pass


def _mark_split(parameter: nn.Parameter, dim: int) -> None:
    vars(parameter).update(tensor_model_parallel=True, partition_dim=dim, partition_stride=1)


def _no_view(y: Tensor) -> Tensor:
    """Megatron may change a linear's output in place, or free it."""
    return y.clone()


class Linear(_Linears):
    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__(in_features, out_features, **options)
        self._add_matrix()

    def forward(self, x: Tensor, is_first_microbatch: bool | None = None) -> Any:
        y = self._multiply(x)
        return (y, self.bias) if self.return_bias else y


class LayerNormLinear(_Linears):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        *,
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        return_layernorm_output: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(in_features, out_features, **options)
        self.eps = eps
        self.normalization = normalization
        self.zero_centered_gamma = zero_centered_gamma
        self.return_layernorm_output = return_layernorm_output  # adapters set it, to get their input
        self.layer_norm_weight, self.layer_norm_bias = norm_parameters(
            in_features, normalization != "RMSNorm", zero_centered_gamma, self.sequence_parallel, **self._factory
        )
        self._add_matrix()

    def forward(self, x: Tensor, is_first_microbatch: bool | None = None) -> Any:
        normed = normalize(x, self.layer_norm_weight, self.layer_norm_bias, self.eps, self.zero_centered_gamma)
        y = self._multiply(normed)
        more = [self.bias] * self.return_bias + [normed] * self.return_layernorm_output
        return (y, *more) if more else y


class GroupedLinear(_Linears):
    """`weight0`, `bias0`, `weight1` and so on. Megatron gives it each rank's own share of the widths."""

    def __init__(self, num_gemms: int, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__(in_features, out_features, **options)
        self.num_gemms = num_gemms
        for index in range(num_gemms):
            self._add_matrix(str(index))

    def forward(self, x: Tensor, m_splits: Sequence[int], is_first_microbatch: bool | None = None) -> Any:
        groups = x.flatten(0, -2).split([int(count) for count in m_splits])
        y = torch.cat([self._multiply(rows, str(index)) for index, rows in enumerate(groups)])
        if x.ndim != 2:
            y = y.unflatten(0, x.shape[:-1])
        return (y, [getattr(self, f"bias{index}") for index in range(self.num_gemms)]) if self.return_bias else y
