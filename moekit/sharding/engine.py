"""`shard`: check everything, and then apply a policy to a model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from moekit.sharding import parameters, tensor_parallel, weights
from moekit.sharding.adapters import adapt_inside
from moekit.sharding.experts import check_dispatch, spread_experts
from moekit.sharding.fusion import Fusions, compile_layers, fuse_attention
from moekit.sharding.layout import Layout, sizes_of
from moekit.sharding.plan import Plan, make_plan
from moekit.sharding.sharded import ShardedModel
from moekit.sharding.stage import Stage
from moekit.torch_internals import async_tensor_parallel_options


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
        fusions = Fusions(fused_attention, compile, overlap)
        fusions.check(plan, mesh.device_type, sequence_parallel)
        return _apply(plan, model, mesh, sequence_parallel, fusions, dispatch_options)


def _apply(
    plan: Plan,
    model: nn.Module,
    mesh: DeviceMesh,
    sequence_parallel: bool,
    fusions: Fusions,
    dispatch_options: dict[str, Any],
) -> ShardedModel:
    skeleton = weights.skeleton_of(model)
    values = weights.starting_values(model, plan)
    layout = Layout(mesh, plan.spread_over_tp)
    tp = tensor_parallel.TensorParallel(layout.tp, sequence_parallel)

    # A module's forward method is wrapped from the inside out.
    if fusions.attention:
        fuse_attention(model, plan)
    parameters.distribute(model, plan, layout, tensor_parallel.split_dims(plan))
    spread_experts(plan, layout, dispatch_options)
    if tp.size > 1:
        tensor_parallel.split_modules(plan, tp)
    if fusions.compile:
        compile_layers(
            plan, async_tensor_parallel_options(layout.tp.get_group()) if fusions.overlap and tp.size > 1 else {}
        )
    if tp.size > 1:
        tensor_parallel.separate_dropout(plan, model.config, tp, layout.device)
    partial_gradients = tensor_parallel.partial_gradients(plan, tp)
    adapt_inside(model, plan, layout, partial_gradients)
    parameters.compute_locally(model, partial_gradients, whole=plan.splits)

    # Only now that its share is known does a parameter get memory.
    stage = Stage(model, plan, layout, tp)
    parameters.shard_over_data(stage, plan, layout)
    parameters.allocate(stage, layout.device)
    return ShardedModel(stage, plan, skeleton, values)
