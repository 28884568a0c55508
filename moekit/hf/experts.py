"""The fused op as the `forward` of a transformers experts module, on views of that module's own parameters."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from moekit.config import DispatchOptions
from moekit.config.options import INVARIANCE
from moekit.conversion.mlps import plain_activation
from moekit.kernels.dtypes import working_dtype
from moekit.kernels.eager import autocast_input
from moekit.kernels.experts.activations import Elementwise, RowFunction, is_named
from moekit.kernels.experts.op import Options, fused_experts
from moekit.kernels.experts.operands import ExpertWeights
from moekit.kernels.invariant import batch_invariant
from moekit.kernels.permute.permutation import check_ids, permute, sort_slots, unpermute
from moekit.moe.chunks import RecomputeBound
from moekit.moe.experts import Run
from moekit.moe.routed import LocalExperts
from moekit.router.router import Routing, at_least_fp32
from moekit.transformers_internals import APPLY_GATE, APPLY_POST_EXPERT_NORM, DEFAULT_APPLY_GATE, IS_EXPERT_PARALLEL

NAME = "moekit"  # in transformers' registries
_ALL_OFF = DispatchOptions()
_OPTIONS = "_moekit_options"  # on experts whose block is batch-invariant
SHARED_EXPERTS = ("shared_mlp", "shared_experts")  # the names that one has where it is beside the block, and not in it


def experts_forward(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    num_routes: int | None = None,
    run: Run | None = None,
    experts: ExpertWeights | None = None,
    backend: str = "auto",
    dispatch: DispatchOptions = _ALL_OFF,
    unrounded: bool = False,
) -> Tensor:
    """[T, H], [T, k] and [T, k] -> [T, H]. The first names are transformers'.

    `num_routes` and `run` are those of `GroupedMLP`. moekit's dispatcher passes the module's weights as `experts`.
    With `unrounded`, the result is one rank's part for `moe_ep_invariant_combine`, in at least fp32.
    """
    if dispatch.batch_invariant_mode and not hasattr(module, _OPTIONS):
        raise ValueError(
            f"batch_invariant_mode cannot reach the router beside this {type(module).__name__}. Load the model after "
            f'moekit.hf.register(), with experts_implementation="{NAME}".'
        )
    dispatch = getattr(module, _OPTIONS, dispatch)
    if dispatch.batch_invariant_mode:
        _check_invariance(module, dispatch, is_dispatched=experts is not None)
    experts = experts or expert_weights(module)
    activation = _activation(module)
    count = len(experts.weight1)
    # An id just past the last expert means none. Under expert parallelism so does any higher one.
    unused = top_k_index >= count if getattr(module, IS_EXPERT_PARALLEL, False) else top_k_index == count
    x, autocast = autocast_input(hidden_states)
    x = x if autocast else x.to(experts.weight1[0].dtype)  # some families keep an fp32 residual stream

    in_tree = dispatch.moe_ep_invariant_combine
    op: Any = fused_experts
    if _has_norm(module):
        op = partial(_normed_experts, module)
    if run is not None:  # then ids past the module's own experts name replicas
        op = partial(run, op)
        unused = top_k_index < 0
    if torch.compiler.is_compiling() and not is_named(activation):
        op = torch.compiler.disable(op)  # a graph would not keep the function alive for its backward
    options = Options(
        activation,
        backend,
        follows_order=True,
        batch_invariant=dispatch.batch_invariant_mode,
        ep_invariant=in_tree,
        unrounded=unrounded or (in_tree and not autocast and x.dtype != hidden_states.dtype),  # so it rounds only once
    )
    y = op(x, top_k_index.masked_fill(unused, -1), top_k_weights, experts, options, num_routes)
    return y if unrounded else y.to(hidden_states.dtype)


def _check_invariance(module: Any, options: DispatchOptions, is_dispatched: bool) -> None:
    """transformers' default dispatcher adds a token's routes in one way in training, and in another in a rollout."""
    option = "moe_ep_invariant_combine" if options.moe_ep_invariant_combine else "batch_invariant_mode"
    if options.moe_ep_invariant_combine and _has_norm(module):
        raise ValueError(f"{option} does not support the norm after each of {type(module).__name__}.")
    if getattr(module, IS_EXPERT_PARALLEL, False) and not is_dispatched:
        raise ValueError(f'{option} needs moekit\'s dispatcher. Pass ep_implementation="{NAME}".')


def make_batch_invariant(block: Any, experts: Any, options: DispatchOptions, backend: str) -> None:
    """`block` is the module around `experts`. Its router, and any shared expert, stay transformers' own."""
    setattr(experts, _OPTIONS, options)
    is_whole_layer = hasattr(block, "self_attn")  # as in Gemma 4, whose `mlp` is a shared expert
    for part in (block.router, block.mlp) if is_whole_layer else (block,):
        run_batch_invariant(part, backend)


def run_batch_invariant(module: nn.Module, backend: str) -> None:
    module.forward = batch_invariant(partial(_unless_split, module, module.forward), backend)


def _unless_split(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Tensor parallelism is applied after the model is built."""
    for name, weight in module.named_parameters():
        mesh = getattr(weight, "device_mesh", None)
        if mesh is not None and "tp" in (dims := mesh.mesh_dim_names or ()):
            size = mesh.size(dims.index("tp"))
            if size > 2 and not cast(Any, weight).placements[dims.index("tp")].is_replicate():
                raise ValueError(
                    f"batch_invariant_mode cannot go with tp={size}, which splits {type(module).__name__}.{name}: "
                    "a collective adds more than two ranks' parts in an order that depends on the token's place."
                )
    return forward(*args, **kwargs)


def invariance_of(block: nn.Module) -> dict[str, Any]:
    """The options of invariance that `make_batch_invariant` has turned on for `block`."""
    experts = getattr(block, "experts", None)
    inside = experts.modules() if isinstance(experts, nn.Module) else ()  # PEFT may have wrapped them
    return {name: True for each in inside for name in INVARIANCE if getattr(getattr(each, _OPTIONS, _ALL_OFF), name)}


def local_experts(module: Any, forward: Callable[..., Tensor], unrounded: bool = False) -> LocalExperts:
    """For `RoutedExperts`. `forward` leads to `experts_forward` on this module.

    The weights are read once, so a chunk's recompute has them although they have left the module by then.
    """
    experts = expert_weights(module)

    def compute(rows: Tensor, ids: Tensor, weights: Tensor, num_routes: int | None, run: Run | None = None) -> Tensor:
        y = forward(rows, ids, weights, num_routes=num_routes, run=run, experts=experts, unrounded=unrounded)
        return y if unrounded else y.to(rows.dtype)

    if _has_norm(module):  # whose parameters a replica would lack, and a recompute has to find in the module
        return LocalExperts(module, compute, can_defer_wgrad=True)
    return LocalExperts(module, compute, can_replicate=True, can_defer_wgrad=True, recompute=RecomputeBound)


def _has_norm(module: Any) -> bool:
    return getattr(module, "has_post_expert_norm", False)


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
    gate = vars(module).get(APPLY_GATE, getattr(type(module), APPLY_GATE))  # unbound, or dynamo may misread its name
    if module.has_gate and getattr(gate, "__name__", None) != DEFAULT_APPLY_GATE:
        return RowFunction(getattr(module, APPLY_GATE))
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
        return getattr(module, APPLY_POST_EXPERT_NORM)(outputs, row_ids[:, 0].clamp(min=0))

    return route_by_route(compute, x, ids, weights, len(experts.weight1), num_routes)


def as_routing(top_k_index: Tensor, top_k_weights: Tensor) -> Routing:
    """A transformers router's choice [T, k]."""
    return at_least_fp32(Routing(top_k_index.long(), top_k_weights))


def route_by_route(
    compute: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    num_experts: int,
    num_routes: int | None,
) -> Tensor:
    """The weighted sum [T, H] of what `compute` makes of rows [R, H] and their ids [R, 1], in at least fp32.

    R is `num_routes`, or else T·k. Rows beyond the routes in use have the id -1, and must come out finite.
    """
    if not torch.compiler.is_compiling():  # the sort trusts them
        check_ids(ids, num_experts)
    row_to_slot, slot_to_row, _ = sort_slots(ids, num_experts, "auto")
    slots = row_to_slot[:num_routes]
    maps = slots // ids.shape[1], slot_to_row, "auto"
    row_ids, scale = (each.reshape(-1, 1)[slots] for each in (ids, weights.masked_fill(ids < 0, 0)))
    rows = compute(permute(x, *maps), row_ids)
    return unpermute(rows * scale.to(working_dtype(rows.dtype)), *maps)
