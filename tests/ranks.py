"""Real ranks for tests: NCCL if there is a GPU for each, and gloo otherwise.

A group of ranks serves a whole folder of tests, because starting one and warming it up cost more than most tests do.
"""

import importlib
import io
import multiprocessing
import os
import tempfile
import traceback
import warnings
from contextlib import nullcontext, suppress
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

from tests import environment

TIMEOUT = 180  # seconds, after which a test counts as hung
OBJECTS_BETWEEN_COLLECTIONS = 100_000  # at Python's own threshold, imports and tracing spend long in the collector

only_size = None  # pytest's --ranks
calls = 0  # that ranks have served

_groups = {}


def run_on(size, function, *args, **kwargs):
    """Call a module-level function on each of `size` ranks, and return their results in order."""
    return _run(size, torch.cuda.device_count() >= (1 if only_size else size), function, args, kwargs)


def run_on_cpu(size, function, *args, **kwargs):
    """As `run_on`, but never on GPUs."""
    return _run(size, False, function, args, kwargs)


def _run(size, on_gpus, function, args, kwargs):
    global calls
    if only_size and (size, on_gpus) != (only_size, torch.cuda.is_available()):
        pytest.skip(f"has other ranks than those of --ranks={only_size}")
    calls += 1
    if (size, on_gpus) not in _groups:
        _groups[size, on_gpus] = _Group(size, on_gpus)
    try:
        return _groups[size, on_gpus].run(function, args, kwargs)
    except BaseException:
        _groups.pop((size, on_gpus)).close()  # the ranks that did not fail may be stuck in a collective
        raise


def close_all():
    while _groups:
        _groups.popitem()[1].close()


def device():
    """Where the calling process should put its tensors."""
    on_gpu = dist.get_backend() == "nccl" if dist.is_initialized() else torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


def _dumps(value):
    """Through torch, because importing megatron-core 0.21 stops plain pickle from loading tensors."""
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def _loads(message):
    """A rank on the CPU may be sent tensors from the tests' GPU."""
    return torch.load(io.BytesIO(message), None if torch.cuda.is_available() else "cpu", weights_only=False)


class _Group:
    def __init__(self, size, on_gpus):
        # A fork is quick, but CUDA does not survive one. The fork server is a new process, which sees no GPU.
        context = multiprocessing.get_context("spawn" if on_gpus else "forkserver")
        context.set_forkserver_preload(["tests.preloaded"])
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, size, on_gpus, self.folder.name, theirs))
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def run(self, function, args, kwargs):
        for pipe in self.pipes:
            pipe.send_bytes(_dumps((function, args, kwargs)))
        results = {}
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            ready = wait(waiting, TIMEOUT)
            assert ready, f"ranks {[self.pipes.index(pipe) for pipe in waiting]} hung"
            for pipe in ready:
                outcome, results[pipe] = _loads(pipe.recv_bytes())
                if outcome == "skipped":
                    pytest.skip(results[pipe])
                assert outcome == "passed", f"rank {self.pipes.index(pipe)} failed:\n{results[pipe]}"
        return [results[pipe] for pipe in self.pipes]

    def close(self):
        for process in self.processes:
            _kill_children(process)
            process.kill()
            process.join()
        self.folder.cleanup()


def _kill_children(process):
    """After a save, megatron-core 0.16.1 leaves a process behind. Without psutil it cannot save."""
    if not environment.lacking("psutil"):
        import psutil

        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children():
                child.kill()


def _share_one_gloo_thread():
    """Each gloo group would poll in a thread of its own, and Megatron makes dozens on every rank."""
    gloo = dist.ProcessGroupGloo
    shared = gloo.create_device(interface="lo")

    class OnSharedDevice(gloo):
        def __init__(self, store, rank, size, timeout, **_):
            options = gloo._Options()
            options._devices, options._timeout = [shared], timeout
            super().__init__(store, rank, size, options)

    dist.distributed_c10d.ProcessGroupGloo = OnSharedDevice


def _take_gpu(rank, size):
    """NCCL refuses two ranks of one host on one GPU. So those claim a host each, and talk over loopback sockets."""
    gpus = torch.cuda.device_count()
    if size > gpus:
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_NET="Socket", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(rank % gpus)


def _megatron_host(on_gpus):
    if environment.lacking("megatron-core") and not environment.STRICT:
        return nullcontext()
    from moekit.megatron import cpu_host, torch_fallbacks

    return torch_fallbacks() if on_gpus else cpu_host()


def _serve(rank, size, on_gpus, folder, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if on_gpus:
        environment.hide_unsupported()
        _take_gpu(rank, size)
    else:
        importlib.import_module("tests.preloaded")  # in case the fork server has not
        _share_one_gloo_thread()
    host = _megatron_host(on_gpus)

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dist.init_process_group("nccl" if on_gpus else "gloo", f"file://{folder}/store", rank=rank, world_size=size)
    with host:
        while True:
            try:
                message = pipe.recv_bytes()
            except EOFError:
                return
            try:
                function, args, kwargs = _loads(message)
                reply = _dumps(("passed", function(*args, **kwargs)))
            except BaseException as error:
                reason = environment.reason_to_skip(error)
                reply = _dumps(("skipped", reason) if reason else ("failed", traceback.format_exc()))
            pipe.send_bytes(reply)
