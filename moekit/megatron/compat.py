"""Every difference between the versions of megatron-core that moekit has to know about, and every private name of
Megatron that it uses.

Many jobs run on a checkout between two releases, so each difference has its own question to the installed code.
The comments give the first release that has each thing.
"""

import ast
import copy
import dataclasses
import functools
import gc
import importlib.util
import inspect
import logging
import multiprocessing
import os
import re
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.metadata import TensorProperties

from moekit.config.options import is_unknown_field
from moekit.io.messages import RunError
from moekit.megatron.patching import override_attrs, wrap_permanently

_OLDEST = (0, 16)
_NEWEST = (0, 21)


def check_version(core: Path) -> None:
    """From the files in the folder `core`, since importing an old version may fail in ways of its own."""
    info = (core / "package_info.py").read_text(encoding="utf-8")
    number = tuple(map(int, re.findall(r"^(?:MAJOR|MINOR|PATCH) = (\d+)", info, re.MULTILINE)))
    found = f"megatron-core {'.'.join(map(str, number))} in {core}"
    supported = "moekit supports megatron-core 0.16.1 to {}.{}".format(*_NEWEST)
    # Checkouts had the number 0.16 for months before they had what moekit builds on.
    moe = core / "transformer/moe"
    if number[:2] < _OLDEST or (
        number[:2] == _OLDEST
        and not ((moe / "router_replay.py").exists() and b"RouterBuilder" in (moe / "moe_layer.py").read_bytes())
    ):
        # Not an ImportError, which a script might take for a missing package, and go on without moekit.
        raise RunError(f"{supported}, and {found} is older.")
    if number[:2] > _NEWEST and os.environ.get("RANK", "0") == "0":
        logging.getLogger(__name__).warning(f"{supported}, and has not been tested with {found}.")


_ONLY_IMPORTS_HERE = False
if (_spec := importlib.util.find_spec("megatron.core")) and _spec.origin:
    _core = Path(_spec.origin).parent
    check_version(_core)
    # Before 0.21, importing Megatron reads `torch.jit.script` and never calls it. torch 2.16 has removed the name.
    if not hasattr(torch.jit, "script"):
        _ONLY_IMPORTS_HERE = b"\njit_fuser = torch.jit.script" in (_core / "jit.py").read_bytes()

with override_attrs(torch.jit, script=lambda function: function) if _ONLY_IMPORTS_HERE else nullcontext():
    from megatron.core import tensor_parallel, utils
    from megatron.core.fusions import fused_bias_swiglu
    from megatron.core.pipeline_parallel import utils as schedule_utils
    from megatron.core.transformer import TransformerConfig, cuda_graphs, enums, transformer_config, transformer_layer
    from megatron.core.transformer.moe import experts, moe_layer, moe_utils, router
    from megatron.core.transformer.spec_utils import ModuleSpec


@functools.cache
def _functions_of(module: ModuleType) -> dict[str, ast.FunctionDef]:
    top = ast.parse(inspect.getsource(module)).body
    scopes = {"": top} | {f"{node.name}.": node.body for node in top if isinstance(node, ast.ClassDef)}
    functions = ((prefix, node) for prefix, body in scopes.items() for node in body)
    return {prefix + node.name: node for prefix, node in functions if isinstance(node, ast.FunctionDef)}


@functools.cache
def _code(module: ModuleType, function: str) -> str:
    """For the changes that left no new name. It is read from the file, since outside code may have patched the class.

    The text has no comments, and one statement a line. It is empty if there is no such function.
    """
    node = _functions_of(module).get(function)
    return ast.unparse(node) if node else ""


def _has_module(name: str) -> bool:
    return importlib.util.find_spec(f"megatron.core.{name}") is not None


# Fields of the config.

_FIELDS = {field.name: field for field in dataclasses.fields(TransformerConfig)}
UNKNOWN_FIELDS = {
    name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    for name, field in _FIELDS.items()
    if is_unknown_field(name)
}


def refuse_unknown_fields(config: TransformerConfig) -> None:
    """A fork or a later version may have more options for its MoE layer, which moekit's would not follow."""
    for name, default in UNKNOWN_FIELDS.items():
        value = getattr(config, name, default)
        if value != default and (value or default is not dataclasses.MISSING):
            raise ValueError(
                f"moekit does not know this Megatron's {name}={value!r}, and would ignore it. "
                "Leave it out, or keep Megatron's own layer."
            )


def refuse_ignored_clamp(config: TransformerConfig) -> None:
    fused_swiglu = config.bias_activation_fusion and config.activation_func is F.silu
    if fused_swiglu and config.activation_func_clamp_value is not None and not FUSED_SWIGLU_CLAMPS:
        raise ValueError(
            "With bias_activation_fusion, this megatron-core ignores activation_func_clamp_value for SwiGLU, "
            "and moekit would not. Unset one of them."
        )


# Building and calling a layer.

HAS_LEGACY_GROUPED_MLP = hasattr(experts, "GroupedMLP")  # gone in 0.17
FUSED_SWIGLU_CLAMPS = any("clamp" in name for name in vars(fused_bias_swiglu))  # 0.20
SCHEDULE_FREES_INPUTS = "resize_(0)" in _code(schedule_utils, "ScheduleNode._forward")  # 0.20 only drops its reference
OFFLOAD_GROUP_OF_BOTH = (  # the experts' input and Z, as one group. 0.19
    "fused_group_mlp" if "fused_group_mlp" in inspect.getsource(transformer_config) else "moe_act"
)
HAS_TENSOR_METRICS = _has_module("tensor_observation")  # 0.20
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
LAYERS_SEE_PACKED_SEQUENCES = "packed_seq_params" in _ROUTER_KEYWORDS  # 0.20


def open_slot(slot: object) -> tuple[object, Any]:
    """The class in a spec's slot, and its submodules. MoE slots hold specs, or from 0.17 on partials."""
    if isinstance(slot, partial):
        return slot.func, slot.keywords.get("submodules")
    if isinstance(slot, ModuleSpec):
        return slot.module, slot.submodules
    return slot, None


def is_legacy_grouped_mlp(module: object) -> bool:
    """0.16.1's experts on the `grouped_gemm` package, which hold all experts in two flat parameters."""
    return module is getattr(experts, "GroupedMLP", NotImplemented)


def as_slot(build: Callable[..., nn.Module]) -> type:
    """Before 0.17, Megatron takes a function in a slot for the module itself, and calls only a class."""
    return type("Slot", (), {"__new__": lambda _, *args, **kwargs: build(*args, **kwargs)})


def layer_arguments(**arguments: Any) -> dict[str, Any]:
    """Those that stock's layer takes. They came one by one after 0.16.1."""
    taken = [each.arg for each in _functions_of(moe_layer)["MoELayer.__init__"].args.args]
    return {name: value for name, value in arguments.items() if name in taken}


def pass_arguments_to_subclasses() -> None:
    """Before 0.18, a transformer layer gives its process groups and `is_mtp_layer` only to `MoELayer` itself."""
    if "mlp.module in (MoELayer" in _code(transformer_layer, "TransformerLayer.__init__"):
        wrap_permanently(transformer_layer.TransformerLayer, "__init__", _with_moe_arguments)


def _with_moe_arguments(init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(init).bind(*args, **kwargs)
    given = call.arguments
    slot = given["submodules"].mlp
    module = slot.module if isinstance(slot, ModuleSpec) else None
    is_subclass = isinstance(module, type) and moe_layer.MoELayer in module.__mro__[1:]
    if is_subclass and module.__module__.startswith("moekit."):
        passed = {name: given[name] for name in ("pg_collection", "is_mtp_layer") if name in given}
        given["submodules"] = copy.copy(given["submodules"])
        given["submodules"].mlp = dataclasses.replace(slot, params=passed | slot.params)
    init(*call.args, **call.kwargs)


def checkpoint(function: Callable[[Tensor], Any], config: Any, tp_group: ProcessGroup, x: Tensor) -> Any:
    """Megatron's recompute. It is reentrant, and gives the parameters no gradient unless its input has one."""
    x = x if x.requires_grad else x.detach().requires_grad_()
    if hasattr(moe_layer, "precision_aware_checkpoint"):  # 0.21
        return moe_layer.precision_aware_checkpoint(function, config, tp_group, x)
    if config.fp8 or config.fp4:
        return moe_layer.te_checkpoint(function, False, tensor_parallel.get_cuda_rng_tracker, tp_group, x)
    return tensor_parallel.checkpoint(function, False, x)


def commit_offload(group: Any, output: Tensor, config: Any) -> Tensor:
    """End a group of fine-grained offloading. Nothing is released by force, since others may hold the input too."""
    if hasattr(group, "group_offload"):  # 0.19
        return group.group_offload(output, delay_offload=getattr(config, "delay_offload_until_cuda_graph", False))
    return group.group_commit(output, group.name)


def set_pre_mlp_norm(layer: Any, norm: nn.Module) -> None:
    """Give a transformer layer that was built without one a norm before its MLP, and note that as it would have."""
    config = layer.config
    layer.pre_mlp_layernorm = norm
    recomputed = config.recompute_modules if config.recompute_granularity == "selective" else ()
    layer.recompute_pre_mlp_layernorm = "layernorm" in recomputed
    if hasattr(layer, "mhc_checkpoint_pre_mlp_layernorm"):  # 0.20
        layer.mhc_checkpoint_pre_mlp_layernorm = True


def is_fsdp_2_unit(module: nn.Module) -> bool:
    """Whether version 2 of Megatron-FSDP has sharded it. Not every release has that class to import."""
    return "FsdpModule" in [base.__name__ for base in type(module).__mro__]


def can_fuse_gradients(linear: object) -> bool:
    """Whether a spec's linear can add to `main_grad`. Megatron's own need Apex for that."""
    is_local = open_slot(linear)[0] is tensor_parallel.ColumnParallelLinear
    return not is_local or tensor_parallel.layers._grad_accum_fusion_available


def router_arguments(**arguments: Any) -> dict[str, Any]:
    """Those that stock's layer gives to its router's constructor or call. They came one by one after 0.16.1."""
    return {name: value for name, value in arguments.items() if name in _ROUTER_KEYWORDS}


# Checkpoints.


@functools.cache
def repair_reading_of_shapes() -> None:
    """Before 0.20, Megatron gives all of a stored tensor's properties to `torch.empty`. torch has added `strides`."""
    from megatron.core.dist_checkpointing.strategies import torch as strategies

    owner = strategies.TorchDistLoadShardedStrategy

    def read(real: Callable[..., Any], strategy: Any, checkpoint_dir: Any, metadata: Any = None) -> Any:
        metadata = metadata or strategies._get_filesystem_reader(checkpoint_dir).read_metadata()
        for entry in metadata.state_dict_metadata.values():
            if hasattr(entry, "properties"):
                vars(entry.properties).pop("strides", None)
        return real(strategy, checkpoint_dir, metadata)

    code = _code(strategies, f"{owner.__name__}.load_tensors_metadata") if hasattr(TensorProperties, "strides") else ""
    if "properties.__dict__" in code:
        wrap_permanently(owner, "load_tensors_metadata", read)


def start_save_helper() -> None:
    """Megatron would spawn this process at its first save, where the script's imports of Megatron would fail."""
    if _ONLY_IMPORTS_HERE and _has_module("dist_checkpointing.strategies.filesystem_async"):
        from megatron.core.dist_checkpointing.strategies import filesystem_async

        if getattr(filesystem_async, "_results_queue", NotImplemented) is None:
            filesystem_async._results_queue = forked_queue()


def forked_queue() -> Any:
    """Its process collects no garbage: freeing a parent's process group there would join threads that it lacks."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return multiprocessing.get_context("fork").Manager().Queue()
    finally:
        if was_enabled:
            gc.enable()


# The router's losses.


def _spelling(function: str, pattern: str) -> str | None:
    match = re.search(pattern, _code(router, f"TopKRouter.{function}"))
    return match[1] if match else None


# With `calculate_per_token_loss`, stock multiplies each loss by a number of tokens. These are its ways to count them.
_TOKEN_COUNTS: dict[str | None, str] = {
    "num_tokens": "own",
    "num_local_tokens * self.tp_cp_group.size()": "own times splits",  # 0.19
    "aux_loss_scale_num_tokens": "in group",  # 0.20
}
_SEQUENCE_COUNTS: dict[str | None, str] = {
    "local_num_tokens": "one sequence",
    "local_num_tokens * bsz": "all sequences",  # 0.19
    "num_valid_tokens": "all sequences",  # 0.20
}
_BALANCE_TOKENS = _TOKEN_COUNTS.get(_spelling("attach_and_log_load_balancing_loss", r"activation, aux_loss \* (.+)\)"))
_Z_TOKENS = _TOKEN_COUNTS.get(_spelling("apply_z_loss", r"logits, z_loss \* (.+)\)"))
_SEQUENCES = _SEQUENCE_COUNTS.get(_spelling("_apply_seq_aux_loss", r"valid_token_count=([^,)]+)"))
# Before 0.20, an all-reduce in place turns a padded batch's own count into the group's.
_PADDED_COUNT_IS_SUMMED = ".clone()" not in _code(moe_utils, "get_tokens_per_expert_and_token_count")
Z_LOSS_IS_AVERAGED = "avg_group" in _code(router, "TopKRouter.apply_z_loss")  # over TP and CP, in the log. 0.19


def per_token_factor(
    name: str, own: Tensor | int, in_group: Tensor | int, splits: int, sequences: int, is_padded: bool
) -> Tensor | float:
    """What `calculate_per_token_loss` multiplies a loss by, given this rank's tokens and those of `splits` ranks.

    The older factors depend on the layout. They are kept, since a job that swaps layers must see the same gradients.
    """
    counted = _Z_TOKENS if name == "z_loss" else _BALANCE_TOKENS
    if counted is None or (name == "seq_aux_loss" and _SEQUENCES is None):
        raise ValueError(
            f"With calculate_per_token_loss, this Megatron scales {name} in a way that moekit does not know. "
            "Unset one of them, use a release of megatron-core, or keep Megatron's own layer."
        )
    if is_padded and _PADDED_COUNT_IS_SUMMED and name != "z_loss":
        own = in_group
    tokens = in_group if counted == "in group" else own * splits if counted == "own times splits" else own
    return tokens / sequences if name == "seq_aux_loss" and _SEQUENCES == "one sequence" else tokens


# Before 0.18 the log of losses is a dictionary in `moe_utils`.
moe_logging: Any = (
    importlib.import_module("megatron.core.transformer.moe.moe_logging")
    if _has_module("transformer.moe.moe_logging")
    else None
)


def pop_logged_losses(in_place: bool = False) -> dict[str, Tensor]:
    """This rank's per-layer sums since the last call, by name. CUDA graphs need the log to be zeroed `in_place`."""
    if moe_logging:
        log = moe_logging.get_moe_metrics_tracker().metrics
        sums = {name: entry.values for name, entry in log.items()}
    else:
        log = moe_utils.get_moe_layer_wise_logging_tracker()
        sums = {name: entry["values"] for name, entry in log.items()}
    if not in_place:
        log.clear()
        return sums
    copies = {name: values.clone() for name, values in sums.items()}
    for values in sums.values():
        values.zero_()
    return copies


def loss_reporter() -> tuple[object, str]:
    """The owner and name of the function with which a training loop reports its MoE losses, after each step."""
    return (moe_logging.MoEMetricsTracker, "report") if moe_logging else (moe_utils, "track_moe_metrics")


# CUDA graphs.

GRAPH_SCOPES_FIELD = "cuda_graph_modules" if "cuda_graph_modules" in _FIELDS else "cuda_graph_scope"  # 0.18
GraphScope = getattr(enums, "CudaGraphModule", None) or enums.CudaGraphScope
# 0.21 has named these for Transformer Engine, whose graphs they serve.
PartialCaptureSignal = (
    getattr(moe_layer, "TEMoECudaGraphPartialCaptureSignal", None) or moe_layer.MoECudaGraphPartialCaptureSignal
)
# Around a stage: it ends Transformer Engine's capture there, and on replay returns the graph's outputs in its place.
graphed_stage = (
    getattr(moe_layer, "maybe_skip_or_early_return_by_te_cuda_graph", None)
    or moe_layer.maybe_skip_or_early_return_by_cudagraph
)
GRAPHS_REUSE_INPUTS = hasattr(cuda_graphs, "TensorReusePool")  # later graphs may write to them. Gone in 0.19


# These are functions so that only a job with graphs reads that long file.


@torch.compiler.assume_constant_result
@functools.cache
def graph_warmup_ends() -> bool:
    """Before 0.17, `is_graph_warmup` stays true after the first one."""
    return "= False" in _code(cuda_graphs, "_set_warmup_end")


def graphs_wrap_lone_output() -> bool:
    """Gone in 0.18."""
    return "len(out) == 1" not in _code(cuda_graphs, "CudaGraphManager.__init__")


def graphs_take_no_grad_for_eval() -> bool:
    """Gone in 0.18."""
    return bool(re.search(r"is_grad_enabled\(\):\s+runner\.eval", _code(cuda_graphs, "CudaGraphManager.__call__")))


def graphs_limit_offloading() -> bool:
    """Whether the config refuses fine-grained offloading with a graph of the scope `moe`. 0.18"""
    code = _code(transformer_config, "TransformerConfig.__post_init__")
    return "not supported with activation offloading" in code or "local_partial_moe_offload" in code


# What `--nvtx-ranges` sets for the profiled steps. No version has a public way to ask.
nvtx_is_on: Callable[[], bool] = partial(getattr, utils, "_nvtx_enabled")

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

# Without Transformer Engine, 0.16.1's own router tests this name for None and never defines it.
UNDEFINED_NAMES = [(moe_utils, name) for name in ("te_general_gemm",) if not hasattr(moe_utils, name)]
