"""The time of a step of the default `moekit train`, with moekit's layer and with stock's. targets.py judges it.

Both models train on the same ranks and take turns at each step, so a machine's changing speed affects both alike.
"""

import dataclasses
import inspect
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from moekit.cli.launcher import Worker, launch
from moekit.cli.train.command import train
from moekit.cli.train.corpus import prepare_corpus
from moekit.cli.train.job import Job, plan_job
from moekit.cli.train.settings import Settings
from moekit.io.messages import quietly

LAYERS = ("moekit", "stock")
WARM_UP = 10  # steps that are not counted


def default_settings(out: Path, **flags: object) -> Settings:
    """Those of `moekit train --device cpu`, with some flags changed."""
    names = {field.name for field in dataclasses.fields(Settings)}  # the other flags are short for --set
    defaults = {name: each.default for name, each in inspect.signature(train).parameters.items() if name in names}
    return Settings(**defaults | {"out": out, "overrides": (), "device": "cpu"} | flags)


def step_seconds() -> dict[str, float]:
    """By `--layer`, the median step."""
    with tempfile.TemporaryDirectory(prefix="moekit-") as name:
        folder = Path(name)
        corpus = prepare_corpus(default_settings(folder), folder)
        jobs = [plan_job(default_settings(folder, layer=layer), corpus) for layer in LAYERS]
        (seconds,) = launch(partial(_time_steps, jobs), jobs[0].layout.ranks, environment={"CUDA_VISIBLE_DEVICES": ""})
    return seconds


def _time_steps(jobs: list[Job], worker: Worker) -> Iterator[dict[str, float]]:
    from megatron.core import parallel_state

    from moekit.cli.train.rank import launched_process_group
    from moekit.cli.train.trainer import Trainer
    from moekit.megatron import cpu_host

    with launched_process_group("cpu", worker), cpu_host(), quietly():
        parallel_state.initialize_model_parallel(**jobs[0].layout.sizes())
        trainers = {job.settings.layer: Trainer(job) for job in jobs}
        times: dict[str, list[float]] = {layer: [] for layer in trainers}
        for step in range(1, jobs[0].settings.steps + 1):
            for layer, trainer in trainers.items():
                start = time.perf_counter()
                trainer.step(step)  # which ends with a collective
                times[layer].append(time.perf_counter() - start)
        yield {layer: statistics.median(each[WARM_UP:]) for layer, each in times.items()}
