"""`cpu_host`: patches under which Megatron takes the CPU for a GPU.

They undo themselves, and leave Megatron's MoE maths alone, so that stock remains something to compare against.
"""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.models.common.embeddings import rotary_pos_embedding
from megatron.core.tensor_parallel import random as megatron_random

from moekit.io.callers import calling_module
from moekit.megatron.compat import LAZY_CUDA_CALL
from moekit.megatron.fixes import torch_fallbacks
from moekit.megatron.patching import Patches, applied, arguments_of
from moekit.torch_internals import forget_compiler_rules


@contextmanager
def cpu_host() -> Iterator[None]:
    """Within this context "cuda" means the CPU and "nccl" means gloo, so Megatron builds, trains and saves.

    It includes `torch_fallbacks`, and turns `torch.compile` off. It affects the whole process.
    """
    # torch makes tables of its own functions on first use, and they must hold the real ones.
    torch.compile(_nothing, backend="eager")
    with torch.device("cpu"):
        torch.empty(0)
    had_group = dist.is_initialized()
    try:
        with (
            torch_fallbacks(),
            torch.compiler.set_stance("force_eager"),
            applied(_device(), _streams(), _random_numbers(), _tensors(), _groups(), _collectives()),
        ):
            yield
    finally:
        # `init_process_group` makes dynamo rebuild its table of torch functions, which would keep the patched ones.
        if not had_group:
            forget_compiler_rules()


def _nothing(*args: object, **kwargs: object) -> None:
    pass


class TorchWithOneDevice:
    """`torch`, for a module that calls `torch.device("cuda", index)`. That class itself cannot be patched."""

    def __getattr__(self, name: str) -> Any:
        return (lambda *args: torch.device("cpu")) if name == "device" else getattr(torch, name)


def _device() -> Patches:
    yield rotary_pos_embedding, "torch", TorchWithOneDevice()
    yield torch.cuda, "current_device", lambda: "cpu"
    # Separate lambdas, since dynamo's table of torch functions refuses one object under two names.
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
    yield megatron_random, LAZY_CUDA_CALL, lambda callback: callback()


def _is_cuda(device: object) -> bool:
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


def on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, given the CPU wherever its caller names a GPU."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return function(*("cpu" if _is_cuda(each) else each for each in args), **kwargs)

    return call


def _tensors() -> Patches:
    real_type = torch.Tensor.type

    def type_name(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Megatron's optimizers tell dtypes apart by names such as "torch.cuda.FloatTensor"."""
        result = real_type(tensor, *args, **kwargs)
        asked_by_optimizer = isinstance(result, str) and calling_module().startswith("megatron.core.optimizer")
        return result.replace("torch.", "torch.cuda.") if asked_by_optimizer else result

    for name in ("tensor", "empty", "zeros", "ones", "full", "arange", "empty_like", "rand", "randn", "randint"):
        yield torch, name, on_cpu(getattr(torch, name))
    yield ShardedTensor, "init_data", on_cpu(ShardedTensor.init_data)  # whose default factory is the real `torch.empty`
    yield torch.Tensor, "cuda", lambda tensor, *args, **kwargs: tensor
    yield torch.Tensor, "type", type_name


def _groups() -> Patches:
    def over_gloo(create: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(create)
        def create_group(*args: Any, **kwargs: Any) -> Any:
            given = arguments_of(create, *args, **kwargs)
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
