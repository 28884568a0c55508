"""The fused op as the `forward` of a transformers experts module, on views of that module's own parameters."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from moekit.conversion.mlps import plain_activation
from moekit.hf.counting import count_first_call
from moekit.hf.routes import route_by_route
from moekit.kernels.activations import Elementwise, RowFunction, is_named
from moekit.kernels.fused import Options, autocast_input, fused_experts
from moekit.kernels.operands import ExpertWeights
from moekit.token_dispatcher.loans import Loans

NAME = "moekit"  # in transformers' registries


def experts_forward(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    num_routes: int | None = None,
    loans: Loans | None = None,
    backend: str = "auto",
) -> Tensor:
    """[T, H], [T, k] and [T, k] -> [T, H]. The names are transformers', and `num_routes` is `fused_experts`'."""
    experts = expert_weights(module)
    activation = _activation(module)
    count = len(experts.weight1)
    count_first_call(module, top_k_index)
    # An id just past the last expert means none. Under expert parallelism so does any higher one.
    unused = top_k_index >= count if getattr(module, "_is_expert_parallel", False) else top_k_index == count
    x, autocast = autocast_input(hidden_states)
    x = x if autocast else x.to(experts.weight1[0].dtype)  # some families keep an fp32 residual stream

    run: Any = fused_experts
    if getattr(module, "has_post_expert_norm", False):
        run = partial(_normed_experts, module)
    if loans is not None:  # then ids past the module's own experts name borrowed ones
        run = partial(loans.compute, run)
        unused = top_k_index < 0
    if torch.compiler.is_compiling() and not is_named(activation):
        run = torch.compiler.disable(run)  # a graph would not keep the function alive for its backward
    y = run(x, top_k_index.masked_fill(unused, -1), top_k_weights, experts, Options(activation, backend), num_routes)
    return y.to(hidden_states.dtype)


def can_lend(module: Any) -> bool:
    """Whether a copy of an expert's weights and biases is all that it takes to compute it."""
    return not getattr(module, "has_post_expert_norm", False)


def expert_weights(module: Any) -> ExpertWeights:
    """Read at each call, since PEFT and expert parallelism put other tensors in their place for just that long."""
    names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    weight1, weight2 = (getattr(module, name) for name in names)
    for name, weight in zip(names, (weight1, weight2), strict=True):
        is_torchao = type(weight).__module__.startswith("torchao.")  # its tensors claim the dtype that they had
        if is_torchao or not (weight.is_floating_point() and weight.element_size() > 1):
            raise ValueError(
                f'experts_implementation="{NAME}" takes no quantised experts, but {type(module).__name__}.{name} is '
                f"{type(weight) if is_torchao else weight.dtype}. Dequantise the model, or use another implementation."
            )
    if module.is_transposed:
        weight1 = weight1.mT
        weight2 = weight2.mT
    biases = (getattr(module, f"{name}_bias") if module.has_bias else None for name in names)
    return ExpertWeights(weight1, weight2, *biases)


def _activation(module: Any) -> Elementwise:
    """A family's own gate runs as it is written. That also settles whether gate and up columns are interleaved."""
    gate = vars(module).get("_apply_gate", type(module)._apply_gate)  # unbound, or dynamo may misread its name
    if module.has_gate and getattr(gate, "__name__", None) != "_default_apply_gate":
        return RowFunction(module._apply_gate)
    return plain_activation(module.act_fn)


def _normed_experts(
    module: Any,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: ExpertWeights,
    options: Options,
    num_routes: int | None,
) -> Tensor:
    """As `fused_experts`, with the module's norm between each expert and its routing weight."""

    def compute(rows: Tensor, row_ids: Tensor) -> Tensor:
        outputs = fused_experts(rows, row_ids, rows.new_ones(row_ids.shape), experts, options)
        return module._apply_post_expert_norm(outputs, row_ids[:, 0].clamp(min=0))

    return route_by_route(compute, x, ids, weights, len(experts.weight1), num_routes)
