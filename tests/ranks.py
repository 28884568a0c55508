"""Real ranks for tests: NCCL if there is a GPU for each, and gloo otherwise.

A group of ranks serves a whole folder of tests, because starting one and warming it up cost more than most tests do.
"""

import io
import multiprocessing
import os
import tempfile
import traceback
import warnings
from contextlib import suppress
from multiprocessing.connection import wait

import psutil
import torch
import torch.distributed as dist

TIMEOUT = 180  # seconds, after which a test counts as hung
OBJECTS_BETWEEN_COLLECTIONS = 100_000  # at Python's own threshold, imports and tracing spend long in the collector

_groups = {}


def run_on(size, function, *args, **kwargs):
    """Call a module-level function on each of `size` ranks, and return their results in order."""
    if size not in _groups:
        _groups[size] = _Group(size)
    try:
        return _groups[size].run(function, args, kwargs)
    except BaseException:
        _groups.pop(size).close()  # the ranks that did not fail may be stuck in a collective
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
    return torch.load(io.BytesIO(message), weights_only=False)


class _Group:
    def __init__(self, size):
        # A fork is quick, but CUDA does not survive one.
        context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
        context.set_forkserver_preload(["tests.preloaded"])
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        on_gpus = torch.cuda.device_count() >= size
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
                succeeded, results[pipe] = _loads(pipe.recv_bytes())
                assert succeeded, f"rank {self.pipes.index(pipe)} failed:\n{results[pipe]}"
        return [results[pipe] for pipe in self.pipes]

    def close(self):
        for process in self.processes:
            with suppress(psutil.NoSuchProcess):  # after a save, megatron-core 0.16.1 leaves a process behind
                for child in psutil.Process(process.pid).children():
                    child.kill()
            process.kill()
            process.join()
        self.folder.cleanup()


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


def _serve(rank, size, on_gpus, folder, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if on_gpus:
        torch.cuda.set_device(rank)
    else:
        os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
        _share_one_gloo_thread()
    from moekit.megatron import cpu_host, torch_fallbacks

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dist.init_process_group("nccl" if on_gpus else "gloo", f"file://{folder}/store", rank=rank, world_size=size)
    with torch_fallbacks() if on_gpus else cpu_host():
        while True:
            try:
                message = pipe.recv_bytes()
            except EOFError:
                return
            try:
                function, args, kwargs = _loads(message)
                reply = _dumps((True, function(*args, **kwargs)))
            except BaseException:
                reply = _dumps((False, traceback.format_exc()))
            pipe.send_bytes(reply)
