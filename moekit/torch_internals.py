"""Every private name of torch that moekit uses, each with the reason why no public one serves.

Most are plain aliases, so they cost no Python call. Importing this file loads nothing that `import torch` does not.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._profiler import ActiveProfilerType
from torch.autograd import forward_ad
from torch.distributed import ProcessGroup, distributed_c10d
from torch.nn.modules import module as torch_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _python_dispatch, _pytree, checkpoint

_C: Any = torch._C

# Tensors

# Checks a value on the device. Any public check would make the host wait for it.
assert_async = torch._assert_async
# The nested containers that torch and transformers register. There is no public module for them.
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only
# The extension module, through which ctypes finds the OpenMP and MKL that torch is linked to.
EXTENSION_PATH: str = _C.__file__


def was_written_to(tensor: Tensor) -> bool:
    """Only the version counter tells that without reading the values."""
    return tensor._version > 0


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


# oneDNN's GEMM. `torch.mm` does not choose it for every dtype and shape where it is faster.


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def onednn_supports(dtype: torch.dtype) -> bool:
    """Whether this CPU has instructions for a 16-bit dtype."""
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float16 and torch.ops.mkldnn._is_mkldnn_fp16_supported()


# Modules

# A module's own tables, for `getattr(module, PARAMETERS)`. Reading `module.weight` costs a Python call, the public
# iterators cost several, and `setattr` refuses to put a computed tensor in a parameter's place.
PARAMETERS = "_parameters"
BUFFERS = "_buffers"
MODULES = "_modules"
# Hooks can be added and removed in public, but not listed.
FORWARD_PRE_HOOKS = "_forward_pre_hooks"
FORWARD_HOOKS = "_forward_hooks"
BACKWARD_PRE_HOOKS = "_backward_pre_hooks"
HOOK_TABLES = (FORWARD_PRE_HOOKS, FORWARD_HOOKS, BACKWARD_PRE_HOOKS, "_backward_hooks")
GLOBAL_HOOK_TABLES: tuple[dict[int, Callable], ...] = tuple(
    getattr(torch_module, f"_global{name}") for name in HOOK_TABLES
)
# What `__call__` runs. Some wrappers replace it on an instance.
CALL_IMPL = "_call_impl"
# Set by `module.compile()`. It is bound to the original, so a copy must leave it out.
COMPILED_CALL = "_compiled_call_impl"
# The class attribute that torch writes into a state dict's metadata, where a loader can read it.
STATE_DICT_VERSION = "_version"


def has_other_hooks(tables: Iterable[dict[int, Callable]], engines: tuple[str, ...]) -> bool:
    """Whether any hook comes from outside the packages `engines`, and does more than keep track of modules."""
    harmless = (*engines, "torch.utils.module_tracker")
    for hooks in tables:
        for hook in hooks.values():
            if not (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(harmless):
                return True
    return False


def non_persistent_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """What `to` and `to_empty` are made of. Neither can treat one tensor differently from another."""
    module._apply(convert)


# Autograd

# The engine runs the ready node with the highest sequence number first. Nothing public reads or sets that order.
next_sequence_nr = torch.autograd._get_sequence_nr
will_run = _C._will_engine_execute_node  # in this backward pass, which may ask for only some gradients


def sequence_nr(node: Any) -> int:
    return node._sequence_nr()


def set_sequence_nr(node: Any, number: int) -> None:
    node._set_sequence_nr(number)


def after_backward(callback: Callable[[], None]) -> None:
    """Call it when the running backward pass ends. Public hooks belong to one tensor or node."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# Telling a forward pass from its recompute, whoever's checkpoint it is in.
current_graph_task_id = _C._current_graph_task_id  # -1 outside backward
current_autograd_node = _C._current_autograd_node
is_forward_ad_enabled = _C._is_fwd_grad_enabled  # False inside a Function's forward, but not under `no_grad`
CheckpointFrame = checkpoint._CheckpointFrame
# The stack of `saved_tensors_hooks`, which is public only for pushing.
top_saved_tensors_hooks = _C._autograd._top_saved_tensors_default_hooks
pop_saved_tensors_hooks = _C._autograd._pop_saved_tensors_default_hooks
push_saved_tensors_hooks = _C._autograd._push_saved_tensors_default_hooks


def function_of(node: Any) -> type[torch.autograd.Function]:
    return node._forward_cls


# Tracing. `torch.compiler.is_compiling` is the only public question of this kind.

TorchDispatchMode = _python_dispatch.TorchDispatchMode  # torch's manual imports it from there too
count_dispatch_modes = _C._len_torch_dispatch_stack
current_dispatch_mode = _python_dispatch._get_current_dispatch_mode
without_top_dispatch_mode = _python_dispatch._pop_mode_temporarily
without_dispatch_modes = _python_dispatch._disable_current_modes
are_func_transforms_active = _C._are_functorch_transforms_active
without_func_transforms = _C._DisableFuncTorch
is_jit_tracing = _C._is_tracing  # `torch.jit.is_tracing` costs two Python calls
forward_ad_level = partial(getattr, forward_ad, "_current_level")  # -1 outside forward-mode AD
disable_compile = torch._disable_dynamo  # unlike `torch.compiler.disable`, it does not import the compiler


@cache
def composition_of(op: Any, is_cuda: bool) -> Callable[..., Any] | None:
    """What runs an op that torch has only as a composition of others. `op.decompose` may take another in Python."""
    has = partial(_C._dispatch_has_kernel_for_dispatch_key, op.name())
    if op.namespace != "aten" or not has("CompositeImplicitAutograd") or has("CUDA" if is_cuda else "CPU"):
        return None
    return partial(op._op_dk, _C.DispatchKey.CompositeImplicitAutograd)


def is_exporting() -> bool:
    """torch 2.11's compiler answers True to the public call, export or not. The flag behind it is right."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def forget_compiler_rules() -> None:
    """The compiler's table of torch's functions, which `torch.compiler.reset` keeps."""
    torch._dynamo.trace_rules.clear_lru_cache()


# Profiling. A range costs host time even when nobody records it, and nothing public says whether anybody does.

is_profiling = torch.autograd._profiler_enabled


def profiler_emits_nvtx() -> bool:
    return _C._autograd._profiler_type() == ActiveProfilerType.NVTX


# Distributed

# Patched so that clipping and loss scaling judge the experts of all ranks. Neither has a hook.
TOTAL_NORM = "_get_total_norm"  # of `torch.nn.utils.clip_grad`
CLIP_GRADS = "_clip_grads_with_norm_"  # likewise
UNSCALE_GRADS = "_unscale_grads_"  # of `GradScaler`
# Of `checkpoint.state_dict_saver`: every kind of save ends there, and no planner or writer is told who takes part.
SAVE_STATE_DICT = "_save_state_dict"
# A method of the modules that `fully_shard` has sharded. Importing `FSDPModule` would load all of FSDP2.
FSDP_STATE = "_get_fsdp_state"
# The DDP wrapper whose forward pass is running, or None.
active_ddp = DistributedDataParallel._get_active_ddp_module


def fsdp_pre_forward(module: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
    """FSDP2's forward pre-hook. `register_fsdp_forward_method` runs it too, but 2.11 then skips a recompute's casts."""
    state = module._get_fsdp_state()
    policy = state._mp_policy
    if policy.cast_forward_inputs and policy.param_dtype:
        inputs = tuple(each.to(policy.param_dtype) for each in inputs)
    return state._pre_forward(module, inputs, {})[0]


def fsdp_post_forward(module: Any, output: Tensor) -> Tensor:
    return module._get_fsdp_state()._post_forward(module, (), output)


def ddp_parameters(wrapper: DistributedDataParallel) -> list[nn.Parameter]:
    """Those that it keeps equal on all ranks. `parameters()` also has those that it was told to ignore."""
    return wrapper._module_parameters


def process_groups() -> Iterable[ProcessGroup]:
    return distributed_c10d._world.pg_map


def local_shape_and_offset(shape: Any, mesh: Any, placements: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of this rank's part of a DTensor that does not exist yet."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(shape, mesh, placements)


def async_tensor_parallel_options(group: ProcessGroup) -> dict[str, Any]:
    """Inductor's options for overlapping this group's collectives with their GEMMs. The feature is experimental."""
    from torch.distributed import _symmetric_memory

    if enable := getattr(_symmetric_memory, "enable_symm_mem_for_group", None):
        enable(group.group_name)
    return {"_micro_pipeline_tp": True}


def storage_info(file: str, offset: int, length: int) -> Any:
    """An item's place in a distributed checkpoint. The format's `.metadata` is a pickle that names this class."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)
