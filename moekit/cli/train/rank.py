"""What each rank does: join the others, then train. Rank 0 shows and records the progress."""

import math
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

import torch
import torch.distributed as dist
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from moekit.cli.launcher import Worker
from moekit.cli.train.job import Job
from moekit.cli.train.text import ByteTokenizer
from moekit.io.console import console
from moekit.io.messages import RunError, printable, quietly
from moekit.io.run_folder import append_metrics, rewind_metrics, write_header

with quietly():
    from megatron.core import parallel_state

    from moekit.cli.train.trainer import Trainer
    from moekit.megatron import cpu_host, torch_fallbacks


@contextmanager
def process_group(device: str, **rendezvous: Any) -> Iterator[None]:
    """Join the other ranks. Without `rendezvous`, they are found through torchrun's environment."""
    if device == "cuda":
        local_rank = int(os.environ["LOCAL_RANK"])
        gpus = torch.cuda.device_count()
        if local_rank >= gpus:
            raise RunError(f"Each rank needs a GPU, but this machine has {gpus}. Use fewer, or --device cpu.")
        torch.cuda.set_device(local_rank)
    dist.init_process_group("nccl" if device == "cuda" else "gloo", **rendezvous)
    yield
    dist.destroy_process_group()  # not after an error, when it could wait for ranks that are gone


def join_and_train(job: Job, worker: Worker) -> None:
    """For a rank that `moekit train` has started itself. The results are in the run folder."""
    if job.device == "cpu":
        worker.take_own_cores()
    store = dist.FileStore(str(worker.folder / "store"))
    with process_group(job.device, store=store, rank=worker.rank, world_size=worker.world_size):
        train(job)


def train(job: Job) -> None:
    warnings.filterwarnings("ignore", module="megatron")
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch")  # about how Megatron calls it
    with cpu_host() if job.device == "cpu" else torch_fallbacks():
        with quietly():
            parallel_state.initialize_model_parallel(**job.layout.sizes())
            trainer = Trainer(job)
        steps = _steps(trainer, job)
        if dist.get_rank() == 0:
            record_steps(steps, job)
        else:
            for _ in steps:
                pass
        prompt, continuation = trainer.sample()
        parallel_state.destroy_model_parallel()
    if dist.get_rank() == 0 and continuation:
        console().print(f"\nSample, continuing {len(prompt)} held-out tokens:", style="bold")
        console().print(printable(_decode(trainer, prompt + continuation)) + "\n")


def _steps(trainer: Trainer, job: Job) -> Iterator[dict[str, Any]]:
    """Train, and yield each step's metrics."""
    settings = job.settings
    start = time.monotonic() - job.seconds_spent
    for step in range(job.steps_done + 1, settings.steps + 1):
        metrics = trainer.step(step)
        if step % settings.eval_every == 0 or step == settings.steps:
            metrics["held_out_loss"] = trainer.held_out_loss()
        for name, value in metrics.items():
            if isinstance(value, float) and not math.isfinite(value):
                raise RunError(f"Training diverged: {name} is {value} at step {step}. Try a lower --lr.")
        yield metrics | {"seconds": round(time.monotonic() - start, 3)}
        # After the yield, so that a checkpoint's step is always in the metrics file.
        if settings.save_every and (step % settings.save_every == 0 or step == settings.steps):
            with quietly():
                trainer.save(step)


def record_steps(steps: Iterator[dict[str, Any]], job: Job) -> None:
    """Make the steps, write them to the run folder, and show them on a progress bar."""
    settings = job.settings
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
    terminal = console()  # a log file gets the held-out lines alone
    with Progress(*columns, console=terminal, refresh_per_second=2, disable=not terminal.is_terminal) as bar:
        task = bar.add_task("", total=settings.steps, completed=job.steps_done)
        # Until a step has worked, a resumed run's folder stays as it was.
        first = list(islice(steps, 1))
        write_header(settings.out, job.describe())
        rewind_metrics(settings.out, job.steps_done)
        for metrics in chain(first, steps):
            append_metrics(settings.out, metrics)
            loss = f"loss {metrics['loss']:.3f}"
            bar.update(task, advance=1, description=loss)
            if "held_out_loss" in metrics:
                step = str(metrics["step"]).rjust(len(str(settings.steps)))
                terminal.print(f"step {step}   {loss}   held-out loss {metrics['held_out_loss']:.3f}")


def _decode(trainer: Trainer, ids: list[int]) -> str:
    """Text, unless the data came as ids of a tokenizer that was not named."""
    if trainer.tokenizer is None and trainer.job.corpus.vocab_size > ByteTokenizer.vocab_size:
        return " ".join(map(str, ids))
    return (trainer.tokenizer or ByteTokenizer()).decode(ids)
