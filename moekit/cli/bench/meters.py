"""Measuring a step: its time in a training loop, its memory and its traffic.

The meters for memory and traffic slow a step down, so no timed step runs under them.
"""

import ctypes
import gc
import re
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from moekit.cli.launcher import Rank
from moekit.torch_internals import TorchDispatchMode, tree_leaves

BURST_STEPS = 8  # few, since CUDA makes the host wait once its queue of launches is full


class Burst(NamedTuple):
    """Both are for one step, on the slowest rank."""

    seconds: float  # from the end of one step to the end of the next
    host_seconds: float  # until the call returns, which includes any wait for the device


def time_burst(step: Callable[[], object], rank: Rank) -> Burst:
    """Queue `BURST_STEPS` steps and wait only after the last, so that the host can run ahead as it does in training."""
    rank.start_together()
    step()  # not counted: it finds the device idle, and gives it work for the next to queue behind
    stop_clock = _start_clock(rank.device)
    host_times = []
    for _ in range(BURST_STEPS):
        start = perf_counter()
        step()
        host_times.append(perf_counter() - start)
    bursts = rank.gather(Burst(stop_clock() / BURST_STEPS, statistics.median(host_times)))
    return Burst(max(each.seconds for each in bursts), max(each.host_seconds for each in bursts))


def _start_clock(device: torch.device) -> Callable[[], float]:
    """Returns the function that stops it and gives the seconds. A GPU's clock starts and stops in its queue."""
    if device.type != "cuda":
        started = perf_counter()
        return lambda: perf_counter() - started
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    start.record()

    def stop() -> float:
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    return stop


def held_bytes(forward: Callable[[Tensor], Tensor], x: Tensor, parameters: Iterable[Tensor]) -> int:
    """What `forward` leaves alive: with its input if it keeps that, and without its output or the parameters."""
    if x.is_cuda:
        gc.collect()
        before = torch.cuda.memory_allocated(x.device)
        y = forward(x.clone())
        gc.collect()
        return max(torch.cuda.memory_allocated(x.device) - before - y.untyped_storage().nbytes(), 0)
    with _StorageWatch() as watch:
        y = forward(x.clone())
    gc.collect()
    others = {StorageWeakRef(tensor.untyped_storage()) for tensor in (y, *parameters)}
    return sum(size for storage, size in watch.sizes.items() if not storage.expired() and storage not in others)


def peak_bytes(step: Callable[[], object], device: torch.device) -> int | None:
    """The most memory in use during `step`, above what was in use before. None if the system cannot tell.

    On a CPU this is the resident set, which sees every thread and allocator: torch's, NumPy's and the GEMM
    libraries' own.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or the step would reuse freed pages that are still resident
        Path("/proc/self/clear_refs").write_text("5")  # lowers the high-water mark to the present size
        before = _resident_high_water()
    except (AttributeError, OSError):
        step()  # other ranks may be waiting for this one's collectives
        return None
    step()
    return max(_resident_high_water() - before, 0)


def sent_bytes(step: Callable[[], object]) -> int:
    """What this rank's collectives address to other ranks during `step`."""
    with torch.compiler.set_stance("force_eager"), _Wire() as wire:
        step()
    return wire.sent


def _resident_high_water() -> int:
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    if found is None:
        raise OSError("this kernel keeps no high-water mark")
    return 1024 * int(found[1])


class _StorageWatch(TorchDispatchMode):
    """Notes the storage of every op's result, so it also sees what a layer keeps outside autograd."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[StorageWeakRef, int] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor):
                self.sizes[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        return result


class _Wire(TorchDispatchMode):
    """Adds up what the collectives send, and refuses any that it cannot count."""

    sent = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "c10d":
            name = op.overloadpacket.__name__
            group = next(dist.ProcessGroup.unbox(each) for each in args if isinstance(each, torch.ScriptObject))
            if name == "alltoall_base_":
                rows = args[1]
                send_counts = args[4]
                kept = send_counts[group.rank()] if send_counts else len(rows) // group.size()
                self.sent += rows[kept:].nbytes
            elif name == "_allgather_base_":
                self.sent += args[1].nbytes * (group.size() - 1)
            elif group.size() > 1:
                raise NotImplementedError(f"the bytes that {op} sends cannot be counted")
        return op(*args, **(kwargs or {}))
