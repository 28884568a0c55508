"""Run Megatron without a GPU, or without Transformer Engine and Apex.

Both context managers are opt-in, undo themselves, and leave Megatron's MoE maths alone, so that stock remains
something to compare against.
"""

import copy
import functools
import inspect
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.common.embeddings import rotary_pos_embedding
from megatron.core.optimizer import distrib_optimizer
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.transformer import multi_token_prediction
from megatron.core.transformer.torch_norm import WrappedTorchNorm

from moekit.megatron.compat import UNDEFINED_NAMES

Patches = Iterator[tuple[object, str, object]]  # (owner, name, replacement)


@contextmanager
def cpu_host() -> Iterator[None]:
    """Within this context "cuda" means the CPU and "nccl" means gloo, so Megatron builds, trains and saves.

    It includes `torch_fallbacks`, and turns `torch.compile` off. It affects the whole process.
    """
    # torch makes tables of its own functions on first use, and they must hold the real ones.
    torch.compile(_nothing, backend="eager")
    with torch.device("cpu"):
        torch.empty(0)
    with (
        _fresh_compiler_rules_afterwards(),
        torch.compiler.set_stance("force_eager"),
        torch_fallbacks(),
        applied(_device(), _streams(), _random_numbers(), _tensors(), _groups(), _collectives()),
    ):
        yield


class _Shared:
    """Patches that are applied once, and last until the last of their users ends, in whatever order those do."""

    def __init__(self, *groups: Callable[[], Patches]) -> None:
        self._groups = groups
        self._undo = ExitStack()
        self._users = 0

    def __enter__(self) -> None:
        if not self._users:
            self._undo.enter_context(applied(*(group() for group in self._groups)))
        self._users += 1

    def __exit__(self, *error: object) -> None:
        self._users -= 1
        if not self._users:
            self._undo.close()


@contextmanager
def torch_fallbacks() -> Iterator[None]:
    """Mend what Megatron falls back on, on any device, when Transformer Engine and Apex are missing.

    Without this, torch's norms refuse sequence parallelism, and multi-token prediction does not build.
    It includes `mend_torch_adam`, for a model that is all stock's. Blocks may overlap.
    """
    with _MODULE_FALLBACKS, _ADAM:
        yield


@functools.cache
def mend_torch_adam() -> None:
    """For the whole process. Without it, a resumed distributed optimizer that falls back on torch's Adam diverges."""
    _ADAM.__enter__()


@contextmanager
def _fresh_compiler_rules_afterwards() -> Iterator[None]:
    """`init_process_group` has the compiler make its table again, which then holds our functions for torch's."""
    had_group = dist.is_initialized()
    try:
        yield
    finally:
        if not had_group:
            torch._dynamo.trace_rules.clear_lru_cache()


@contextmanager
def applied(*groups: Patches) -> Iterator[None]:
    with ExitStack() as undo:
        for group in groups:
            for owner, name, replacement in group:
                undo.enter_context(mock.patch.object(owner, name, replacement, create=True))
        yield


def _nothing(*args: object, **kwargs: object) -> None:
    pass


class _TorchWithOneDevice:
    """`torch`, for a module that calls `torch.device("cuda", index)`. That class itself cannot be patched."""

    def __getattr__(self, name: str) -> Any:
        return (lambda *args: torch.device("cpu")) if name == "device" else getattr(torch, name)


def _device() -> Patches:
    yield rotary_pos_embedding, "torch", _TorchWithOneDevice()
    yield torch.cuda, "current_device", lambda: "cpu"
    # A function each: the compiler's table refuses one that stands for two of torch's.
    yield torch.cuda, "set_device", lambda device: None
    yield torch.cuda, "synchronize", lambda device=None: None
    yield torch.cuda, "is_current_stream_capturing", lambda: False


class _InOrder:
    """There is nothing to wait for, since CPU work is done when its call returns."""

    __init__ = wait_stream = wait_event = wait = synchronize = _nothing

    def query(self) -> bool:
        return True


class _Event(_InOrder):
    def record(self, stream: object = None) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end_event: "_Event") -> float:
        """In milliseconds."""
        return 1000 * (end_event.seconds - self.seconds)


class _Stream(_InOrder):
    def record_event(self, event: _Event | None = None) -> _Event:
        event = event or _Event()
        event.record()
        return event


def _streams() -> Patches:
    only = _Stream()
    yield torch.cuda, "Stream", _Stream
    yield torch.cuda, "Event", _Event
    yield torch.cuda, "current_stream", lambda device=None: only
    yield torch.cuda, "default_stream", lambda device=None: only
    yield torch.cuda, "stream", nullcontext
    yield torch.Tensor, "record_stream", _nothing


def _random_numbers() -> Patches:
    """The CPU's generator stands for the GPU's, so Megatron's RNG tracker really forks and restores it."""
    generator = torch.default_generator
    yield torch.cuda, "manual_seed", generator.manual_seed
    yield torch.cuda, "default_generators", {"cpu": generator}  # indexed by current_device()
    for module in (torch.cuda, torch.cuda.random):
        yield module, "get_rng_state", lambda device=None: generator.get_state()
        yield module, "set_rng_state", lambda new_state, device=None: generator.set_state(new_state)
    yield megatron_random, "_lazy_call", lambda callback: callback()


def _is_cuda(device: object) -> bool:
    return str(device).startswith("cuda")


def _tensors() -> Patches:
    def on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        @functools.wraps(factory)
        def create(*args: Any, **kwargs: Any) -> torch.Tensor:
            if _is_cuda(kwargs.get("device")):
                kwargs["device"] = "cpu"
            return factory(*args, **kwargs)

        return create

    real_type = torch.Tensor.type

    def type_name(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Megatron's optimizers tell dtypes apart by names such as "torch.cuda.FloatTensor"."""
        result = real_type(tensor, *args, **kwargs)
        caller = sys._getframe(1).f_globals.get("__name__", "")
        asked_by_optimizer = isinstance(result, str) and caller.startswith("megatron.core.optimizer")
        return result.replace("torch.", "torch.cuda.") if asked_by_optimizer else result

    real_init_data = ShardedTensor.init_data

    def init_data(shard: ShardedTensor, device: object, *args: Any, **kwargs: Any) -> None:
        """Its default factory is the real `torch.empty`, bound when Megatron was imported."""
        real_init_data(shard, "cpu" if _is_cuda(device) else device, *args, **kwargs)

    for name in ("tensor", "empty", "zeros", "ones", "full", "arange", "empty_like", "rand", "randn", "randint"):
        yield torch, name, on_cpu(getattr(torch, name))
    yield ShardedTensor, "init_data", init_data
    yield torch.Tensor, "cuda", lambda tensor, *args, **kwargs: tensor
    yield torch.Tensor, "type", type_name


def _groups() -> Patches:
    def over_gloo(create: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(create)
        def create_group(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(create).bind(*args, **kwargs).arguments
            if "nccl" in str(given.get("backend")):
                given["backend"] = "gloo"
                given.pop("pg_options", None)
            if _is_cuda(given.get("device_id")):
                del given["device_id"]
            return create(**given)

        return create_group

    yield dist, "init_process_group", over_gloo(dist.init_process_group)
    yield dist, "new_group", over_gloo(dist.new_group)


def _collectives() -> Patches:
    real_all_to_all = dist.all_to_all_single
    real_all_gather = dist.all_gather

    def all_to_all_single(output: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
        """Megatron turns its split sizes into lists only if they are on a GPU."""

        def plain(value: Any) -> Any:
            return value.tolist() if torch.is_tensor(value) else value

        return real_all_to_all(output, input, *map(plain, args), **{name: plain(kwargs[name]) for name in kwargs})

    def all_gather(tensor_list: Any, tensor: Any, group: Any = None, async_op: bool = False) -> Any:
        """NCCL gathers tensors of different sizes, and gloo does not."""
        if async_op or len({each.shape for each in tensor_list}) == 1:
            return real_all_gather(tensor_list, tensor, group=group, async_op=async_op)
        tensor_list[dist.get_rank(group)].copy_(tensor)
        for rank, each in enumerate(tensor_list):
            dist.broadcast(each, group=group, group_src=rank)
        return None

    yield dist, "all_to_all_single", all_to_all_single
    yield dist, "all_gather", all_gather


def _norm() -> Patches:
    real_new = WrappedTorchNorm.__new__

    def new(cls: type, config: Any, *args: Any, **kwargs: Any) -> torch.nn.Module:
        """A norm works on any slice of the sequence, provided that its gradients are summed over the slices."""
        unsplit = copy.copy(config)
        unsplit.sequence_parallel = False
        norm = real_new(cls, unsplit, *args, **kwargs)
        for parameter in norm.parameters():
            parameter.sequence_parallel = config.sequence_parallel  # finalize_model_grads sums these
        return norm

    yield WrappedTorchNorm, "__new__", new


def _undefined_names() -> Patches:
    for module, name in UNDEFINED_NAMES:
        yield module, name, None


def _mtp() -> Patches:
    """0.21's multi-token prediction asks whether a module is of two classes that only Transformer Engine brings."""
    if not HAVE_TE and hasattr(multi_token_prediction, "is_inference_column_parallel_linear"):
        yield multi_token_prediction, "is_inference_column_parallel_linear", lambda module: False


def _adam() -> Patches:
    """The distributed optimizer assumes a fused Adam's single step count. torch's has one per parameter."""
    if distrib_optimizer.HAVE_APEX_OR_TE:
        return
    owner = distrib_optimizer.DistributedOptimizer
    real_save = owner.state_dict
    real_load = owner.load_state_dict
    real_set = owner._set_main_param_and_optimizer_states
    real_step = owner.step_with_ready_grads

    def step_with_ready_grads(self: Any) -> Any:
        self._steps_taken = getattr(self, "_steps_taken", 0) + 1
        return real_step(self)

    def state_dict(self: Any) -> Any:
        """Loading starts by asking for the state, which torch's Adam lacks until its first step.

        The experts' optimizer on a dense stage never has any, and yet rank 0's step count is saved for all ranks.
        """
        if not any(group["params"] for group in self.optimizer.param_groups):
            with mock.patch.dict(self.optimizer.state, none={"step": torch.tensor(getattr(self, "_steps_taken", 0.0))}):
                return real_save(self)
        if not self.optimizer.state:
            for group in self.optimizer.param_groups:
                for parameter in group["params"]:
                    moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                    self.optimizer.state[parameter] = {"step": torch.tensor(0.0), **moments}
        return real_save(self)

    def load_state_dict(self: Any, state_dict: Any) -> None:
        """Megatron gives all parameters one step tensor, which each of them would then advance."""
        real_load(self, state_dict)
        self._steps_taken = state_dict["optimizer"]["param_groups"][0]["step"]
        for state in self.optimizer.state.values():
            state["step"] = state["step"].clone()

    @torch.no_grad()  # in fp32 the main parameter is a view of the real one
    def set_states(self: Any, model_param: Any, tensors: dict[str, Any]) -> Any:
        """Keep the step just loaded: among a parameter's tensors, Megatron has none or a placeholder."""
        step = self._get_main_param_and_optimizer_states(model_param).get("step")
        return real_set(self, model_param, tensors if step is None else tensors | {"step": step})

    yield owner, "step_with_ready_grads", step_with_ready_grads
    yield owner, "state_dict", state_dict
    yield owner, "load_state_dict", load_state_dict
    yield owner, "_set_main_param_and_optimizer_states", set_states


_MODULE_FALLBACKS = _Shared(_norm, _mtp, _undefined_names)
_ADAM = _Shared(_adam)
