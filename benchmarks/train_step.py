"""The time of a step of the default `moekit train`, with moekit's layer and with stock's. targets.py judges it.

Both models train on the same ranks and take turns at each step, so a machine's changing speed affects both alike.
"""

import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch.distributed as dist

from moekit.cli.launcher import Worker, launch
from moekit.cli.train.corpus import prepare_corpus
from moekit.cli.train.job import Job, plan_job
from moekit.cli.train.settings import Settings
from moekit.io.messages import quietly

LAYERS = ("moekit", "stock")
WARM_UP = 10  # steps that are not counted


def step_seconds() -> dict[str, float]:
    """By `--layer`, the median step."""
    with tempfile.TemporaryDirectory(prefix="moekit-") as name:
        folder = Path(name)
        corpus = prepare_corpus(Settings(out=folder), folder)
        jobs = [plan_job(Settings(out=folder, device="cpu", layer=layer), corpus) for layer in LAYERS]
        (seconds,) = launch(partial(_time_steps, jobs), jobs[0].layout.ranks, environment={"CUDA_VISIBLE_DEVICES": ""})
    return seconds


def _time_steps(jobs: list[Job], worker: Worker) -> Iterator[dict[str, float]]:
    from megatron.core import parallel_state

    from moekit.cli.train.rank import process_group
    from moekit.cli.train.trainer import Trainer
    from moekit.megatron import cpu_host

    worker.take_own_cores()
    store = dist.FileStore(str(worker.folder / "store"))
    with process_group("cpu", store=store, rank=worker.rank, world_size=worker.world_size), cpu_host(), quietly():
        parallel_state.initialize_model_parallel(**jobs[0].layout.sizes())
        trainers = {job.settings.layer: Trainer(job) for job in jobs}
        times: dict[str, list[float]] = {layer: [] for layer in trainers}
        for step in range(1, jobs[0].settings.steps + 1):
            for layer, trainer in trainers.items():
                start = time.perf_counter()
                trainer.step(step)  # which ends with a collective
                times[layer].append(time.perf_counter() - start)
        yield {layer: statistics.median(each[WARM_UP:]) for layer, each in times.items()}
