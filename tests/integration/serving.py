"""Many jobs of Megatron's training loop for one import of Megatron: each rank of each job is a fork of one process.

That process is this file as a script under `moekit run`. It reads a job from each line of its input.
"""

import gc
import importlib.util
import json
import os
import runpy
import sys
import tempfile
import traceback
from contextlib import contextmanager, nullcontext
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples/pretrain_gpt.py"
MOCK_DOCUMENTS = 1000  # to shuffle the short samples of Megatron's 100,000 takes two seconds in each job


@contextmanager
def serving(folder, device, *options):
    """Yields the function that runs a job in `folder`, and returns whether it succeeded and its output."""
    import pytest

    from tests.integration.commands import MOEKIT, finish, start

    if not importlib.util.find_spec("megatron.training"):
        pytest.skip("this megatron-core has no megatron.training")
    environment = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    server = start(*MOEKIT, "run", *options, __file__, device, environment=environment, cwd=folder, stdin=-1)

    def run(flags, script=EXAMPLE, ranks=1):
        print(json.dumps([list(map(str, flags)), str(script), ranks]), file=server.stdin, flush=True)
        return json.loads(server.stdout.readline())

    try:
        assert "ready\n" in server.stdout, finish(server)
        yield run
    finally:
        finish(server)


def _serve():
    runpy.run_path(str(EXAMPLE))  # its imports
    importlib.import_module("megatron.core.tokenizers.text")
    from megatron.core.datasets.gpt_dataset import MockGPTLowLevelDataset

    MockGPTLowLevelDataset.size = MOCK_DOCUMENTS
    gc.freeze()
    print("ready", flush=True)
    for line in sys.stdin:
        flags, script, ranks = json.loads(line)
        with tempfile.TemporaryDirectory() as folder:
            children = [os.fork() or _be_rank(flags, script, rank, ranks, folder) for rank in range(ranks)]
            statuses = [os.waitpid(child, 0)[1] for child in children]
            print(json.dumps([not any(statuses), Path(folder, "log").read_text()]), flush=True)


def _be_rank(flags, script, rank, ranks, folder):
    import torch.distributed as dist

    for descriptor in (1, 2):
        os.dup2(os.open(f"{folder}/log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.argv[1:] = flags
    status = 1
    try:
        if ranks > 1:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
            dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store"), rank=rank, world_size=ranks)
        runpy.run_path(script, run_name="__main__")
        status = 0
    except SystemExit as end:
        status = int(bool(end.code))
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    os._exit(status)


def _gpu():
    """moekit sees a GPU, and the parts of a rehearsal that only stand in for one are added here."""
    import torch

    from moekit.cpu_host.transformer_engine import StandIn

    torch.cuda.device_count = lambda: 1
    sys.meta_path.insert(0, StandIn())
    importlib.import_module("megatron.training")
    from moekit.cpu_host.rehearsal import loop_on_cpu

    return loop_on_cpu(print)


if __name__ == "__main__":
    with _gpu() if sys.argv[1] == "gpu" else nullcontext():
        _serve()
