"""`shard`: check everything, and then apply a policy to a model."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from moekit.sharding import parameters, tensor_parallel
from moekit.sharding.adapters import adapt_inside
from moekit.sharding.experts import check_dispatch, spread_experts
from moekit.sharding.layout import Layout, sizes_of
from moekit.sharding.pipeline import Stage
from moekit.sharding.plan import Plan, make_plan
from moekit.sharding.sharded import ShardedModel
from moekit.torch_internals import async_tensor_parallel_options, convert_tensors


def shard(
    model: nn.Module,
    mesh: DeviceMesh,
    sequence_parallel: bool = False,
    stage_layers: Sequence[int] | None = None,
    *,
    fused_attention: bool = False,
    compile: bool = False,
    overlap: bool = False,
    **dispatch_options: Any,
) -> ShardedModel:
    """Shard `model` in place, on every rank, with rank 0's weights. After a ValueError it is as it was.

    Args:
        mesh: has any of the dimensions "dp", "pp", "tp" and "ep".
        sequence_parallel: the `tp` ranks also split the sequences, between attention and MLP.
        stage_layers: the number of layers on each `pp` stage. By default as even as can be.
        fused_attention: use torch's `scaled_dot_product_attention`.
        compile: fuse norms, bias and activation, and dropout and residual, with `torch.compile`.
        overlap: run sequence parallelism's collectives during their GEMMs. It needs `compile`, and NVLink.
        dispatch_options: `overlap_chunks` and the other fields of `DispatchOptions`, as in `MoEConfig`.
    """
    with torch.device("cpu"):  # the caller may still be where the model was built, on the meta device
        sizes = sizes_of(mesh)
        plan = make_plan(model, sizes, stage_layers)
        check_dispatch(plan, sizes, dispatch_options)
        if sequence_parallel and "tp" not in (mesh.mesh_dim_names or ()):
            raise ValueError('sequence_parallel=True needs a "tp" dimension in the mesh.')
        if (fused_attention or compile) and plan.policy is None:
            raise ValueError("fused_attention and compile need a policy, which says what to fuse.")
        if overlap and not (sequence_parallel and compile):
            raise ValueError("overlap=True needs sequence_parallel=True and compile=True.")
        if overlap and mesh.device_type != "cuda":
            raise ValueError(f"overlap=True uses asynchronous tensor parallelism, which {mesh.device_type} lacks.")

        skeleton = parameters.skeleton_of(model)
        values = parameters.starting_values(model, plan)
        layout = Layout(mesh, plan.spread_over_tp)
        tp = tensor_parallel.TensorParallel(layout.tp, sequence_parallel)

        # A module's forward method is wrapped from the inside out.
        if fused_attention:
            _fuse_attention(model, plan)
        parameters.distribute(model, plan, layout, tensor_parallel.split_dims(plan))
        spread_experts(plan, layout, dispatch_options)
        if tp.size > 1:
            tensor_parallel.split_modules(plan, tp)
        if compile:
            _compile_layers(plan, layout.tp, overlap)
        if tp.size > 1:
            tensor_parallel.separate_dropout(plan, model.config, tp, layout.device)
        partial_gradients = tensor_parallel.partial_gradients(plan, tp)
        adapt_inside(model, plan, layout, partial_gradients)
        parameters.compute_locally(model, partial_gradients, whole=plan.splits)

        # Only now that its share is known does a parameter get memory.
        stage = Stage(model, plan, layout, tp)
        parameters.shard_over_data(stage, plan, layout)
        device = layout.device  # `to_empty` would allocate a tied weight twice
        convert_tensors(stage, lambda each: torch.empty_like(each, device=device) if each.is_meta else each.to(device))
        return ShardedModel(stage, plan, skeleton, values)


def _fuse_attention(model: Any, plan: Plan) -> None:
    fused = {module: split.fused for module, split in plan.splits.items() if split.fused is not None}
    if not fused:
        model.set_attn_implementation("sdpa")
    for module, forward in fused.items():
        module.forward = partial(forward, module)


def _compile_layers(plan: Plan, tp: DeviceMesh, overlap: bool) -> None:
    """Each split module with its collectives, and each norm. An MoE block has its own kernels, and shapes that vary."""
    options = async_tensor_parallel_options(tp.get_group()) if overlap and tp.size() > 1 else {}
    children = (child for layer in plan.layers for child in layer.children())
    modules = [*plan.splits, *(child for child in children if type(child).__name__.endswith("Norm"))]
    # They may all share one budget, and each needs graphs for training and evaluation, and for even and odd lengths.
    with_room = torch.compiler.config.patch(recompile_limit=64)  # type: ignore[attr-defined]
    for module in modules:
        module.forward = with_room(torch.compile(module.forward, options=options))
