"""Every difference between megatron-core 0.16.1 and 0.21 that moekit has to know about, and every private name of
Megatron that it uses."""

import importlib.util
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from megatron.core import tensor_parallel, utils
from megatron.core.transformer.moe import experts, moe_layer, moe_utils
from megatron.core.transformer.spec_utils import ModuleSpec, build_module
from torch import Tensor, nn
from torch.distributed import ProcessGroup

try:
    from megatron.core.transformer.moe.moe_logging import MoEMetricsTracker, get_moe_metrics_tracker
except ImportError:  # 0.16.1 keeps its log in a dictionary
    get_moe_metrics_tracker = None

IS_NEW = get_moe_metrics_tracker is not None
LAYERS_SEE_PACKED_SEQUENCES = IS_NEW
FUSED_SWIGLU_CLAMPS = IS_NEW
SCHEDULE_FREES_INPUTS = not IS_NEW  # 0.21 only drops its own reference
OFFLOAD_GROUP_OF_BOTH = "fused_group_mlp" if IS_NEW else "moe_act"  # the experts' input and Z, as one group

HAS_TENSOR_METRICS = importlib.util.find_spec("megatron.core.tensor_observation") is not None
# The layer passes its own on. The protocols may lag behind, but unlike the layer they are never patched.
_ROUTER_KEYWORDS = {
    name
    for function in (
        moe_layer.MoELayer.__init__,
        moe_layer.MoELayer.route,
        moe_layer.RouterBuilder.__call__,
        moe_layer.RouterInterface.forward,
    )
    for name in inspect.signature(function).parameters
}

# Private names, for `getattr`, `setattr` and patches. Megatron has no hook or public name for any of them.
GRAPH_RUNNER = "_CudaGraphRunner"  # of `cuda_graphs`
# `PagedStashRunner` reads these two from each dispatcher, to see whether a step overflowed.
COMM_MANAGER = "_comm_manager"
MAX_TOKENS_PER_RANK = "_max_tokens_per_rank"
TP_GROUP = "_tp_group"  # of a module. By it a checkpoint tells the module's copies apart
LOAD_BASE_CHECKPOINT = "_load_base_checkpoint"  # of `training.checkpointing`: reads any format, before it is applied
GLOBAL_ARGS = "_GLOBAL_ARGS"  # of `training.global_vars`, whose getters assert if a value is not yet set
GLOBAL_RUN_CONFIG = "_GLOBAL_RUN_CONFIG"
SYNCHRONIZE_STEPS = "_synchronize_steps"  # of `ChainedOptimizer`
GET_OPTIMIZER_STATES = "_get_main_param_and_optimizer_states"  # of `DistributedOptimizer`
SET_OPTIMIZER_STATES = "_set_main_param_and_optimizer_states"
LAZY_CUDA_CALL = "_lazy_call"  # of `tensor_parallel.random`
GROUPED_LINEAR_TYPES = "_GROUPED_LINEAR_TYPES"  # of the training loop's dumps of activations and gradients

# Without Transformer Engine, 0.16.1's own router tests this name for None and never defines it.
UNDEFINED_NAMES = [(moe_utils, name) for name in ("te_general_gemm",) if not hasattr(moe_utils, name)]


def open_slot(slot: object) -> tuple[object, Any]:
    """The class in a spec's slot, and its submodules. 0.21 fills MoE slots with partials, 0.16.1 with specs."""
    if isinstance(slot, partial):
        return slot.func, slot.keywords.get("submodules")
    if isinstance(slot, ModuleSpec):
        return slot.module, slot.submodules
    return slot, None


def is_legacy_grouped_mlp(module: object) -> bool:
    """0.16.1's experts on the `grouped_gemm` package, which hold all experts in two flat parameters."""
    return module is getattr(experts, "GroupedMLP", NotImplemented)


def build(slot: Any, *args: Any, name: str | None, **options: Any) -> Any:
    """The module in a slot of stock's `MoESubmodules`."""
    return slot(*args, **options, name=name) if IS_NEW else build_module(slot, *args, **options)


def checkpoint(function: Callable[[Tensor], Any], config: Any, tp_group: ProcessGroup, x: Tensor) -> Any:
    """Megatron's recompute. It is reentrant, and gives the parameters no gradient unless its input has one."""
    x = x if x.requires_grad else x.detach().requires_grad_()
    if IS_NEW:
        return moe_layer.precision_aware_checkpoint(function, config, tp_group, x)
    if config.fp8 or config.fp4:
        return moe_layer.te_checkpoint(function, False, tensor_parallel.get_cuda_rng_tracker, tp_group, x)
    return tensor_parallel.checkpoint(function, False, x)


def commit_offload(group: Any, output: Tensor, config: Any) -> Tensor:
    """End a group of fine-grained offloading. Nothing is released by force, since others may hold the input too."""
    if IS_NEW:
        return group.group_offload(output, delay_offload=config.delay_offload_until_cuda_graph)
    return group.group_commit(output, group.name)


def set_pre_mlp_norm(layer: Any, norm: nn.Module) -> None:
    """Give a transformer layer that was built without one a norm before its MLP, and note that as it would have."""
    config = layer.config
    layer.pre_mlp_layernorm = norm
    recomputed = config.recompute_modules if config.recompute_granularity == "selective" else ()
    layer.recompute_pre_mlp_layernorm = "layernorm" in recomputed
    if IS_NEW:
        layer.mhc_checkpoint_pre_mlp_layernorm = True


def per_token_factor(name: str, own: Tensor | int, in_group: Tensor | int, splits: int, sequences: int) -> Tensor | int:
    """What `calculate_per_token_loss` multiplies a loss by, given this rank's tokens and those of `splits` ranks.

    0.16.1's factors depend on the layout. They are kept, since a job that swaps layers must see the same gradients.
    """
    if IS_NEW:
        return own * splits if name == "z_loss" else in_group
    return own // sequences if name == "seq_aux_loss" else own


def pop_logged_losses(in_place: bool = False) -> dict[str, Tensor]:
    """This rank's per-layer sums since the last call, by name. CUDA graphs need the log to be zeroed `in_place`."""
    log = get_moe_metrics_tracker().metrics if IS_NEW else moe_utils.get_moe_layer_wise_logging_tracker()
    sums = {name: entry.values if IS_NEW else entry["values"] for name, entry in log.items()}
    if not in_place:
        log.clear()
        return sums
    copies = {name: values.clone() for name, values in sums.items()}
    for values in sums.values():
        values.zero_()
    return copies


def can_fuse_gradients(linear: object) -> bool:
    """Whether a spec's linear can add to `main_grad`. Megatron's own need Apex for that."""
    is_local = open_slot(linear)[0] is tensor_parallel.ColumnParallelLinear
    return not is_local or tensor_parallel.layers._grad_accum_fusion_available


def router_arguments(**arguments: Any) -> dict[str, Any]:
    """Those that stock's layer gives to its router's constructor or call. They came one by one after 0.16.1."""
    return {name: value for name, value in arguments.items() if name in _ROUTER_KEYWORDS}


def loss_reporter() -> tuple[object, str]:
    """The owner and name of the function with which a training loop reports its MoE losses, after each step."""
    return (MoEMetricsTracker, "report") if IS_NEW else (moe_utils, "track_moe_metrics")


# What `--nvtx-ranges` sets for the profiled steps. Neither version has a public way to ask.
nvtx_is_on: Callable[[], bool] = partial(getattr, utils, "_nvtx_enabled")
