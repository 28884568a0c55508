"""Check a run's input, and start its ranks or join those of torchrun."""

import dataclasses
import logging
import os
import pickle
import signal
import sys
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moekit.cli.train import worker
from moekit.cli.train.corpus import prepare_corpus
from moekit.cli.train.resume import check_same_run
from moekit.cli.train.settings import Settings
from moekit.io.console import console
from moekit.io.messages import RunError, printable
from moekit.io.run_folder import RUN_FILE, check_unused, claim, rewind_metrics, saved_steps

if TYPE_CHECKING:
    from moekit.cli.train.job import Job

# torch and Megatron take seconds to import, so they are imported where they are first needed.


def run(settings: Settings) -> bool:
    """Train. Returns whether this process speaks for the run, which under torchrun only rank 0 does."""
    if settings.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory(prefix="moekit-") as scratch, ExitStack() as held:
        if all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR")):
            _join_ranks(settings, Path(scratch), held)
            return os.environ["RANK"] == "0"
        if not settings.resume:
            check_unused(settings.out)
        _start_ranks(_open(_prepare(settings, Path(scratch)), held), Path(scratch))
        return True


def _prepare(settings: Settings, scratch: Path, world_size: int | None = None) -> "Job":
    corpus = prepare_corpus(settings, scratch)
    from moekit.cli.train.job import plan_job

    job = plan_job(settings, corpus, world_size)
    from megatron.core.optimizer.distrib_optimizer import HAVE_APEX_OR_TE

    if job.device == "cpu" and HAVE_APEX_OR_TE:
        raise RunError("With Transformer Engine or Apex installed, Megatron needs a GPU. Use an environment without.")
    return job


def _open(job: "Job", held: ExitStack) -> "Job":
    """Claim the folder until `held` closes, and find the step to start from."""
    settings, fields, layout, description = job.settings, job.fields, job.layout, job.describe()
    if settings.resume:
        check_same_run(settings.out, description)
        if (done := max(saved_steps(settings.out), default=0)) > settings.steps:
            raise RunError(f"{settings.out} is already at step {done}, past --steps {settings.steps}.")
    held.enter_context(claim(settings.out, description, settings.resume))
    done = max(saved_steps(settings.out), default=0)
    job = dataclasses.replace(job, steps_done=done, seconds_spent=rewind_metrics(settings.out, done))
    splits = "".join(f", {name}={size}" for name, size in (("TP", layout.tp), ("PP", layout.pp)) if size > 1)
    start = f", from step {done}" if done else ", from the start: it has no checkpoint" if settings.resume else ""
    summary = (
        f"Data    {job.corpus.name}: {job.corpus.size:,} tokens, vocabulary of {job.corpus.vocab_size:,}\n"
        f"Model   {fields['num_layers']} layers of width {fields['hidden_size']}, top-{fields['moe_router_topk']} "
        f"of {fields['num_moe_experts']} experts, {job.settings.layer} layer\n"
        f"Ranks   {job.world_size} on {job.device}, EP={job.ep}{splits}\n"
        f"Output  {settings.out}{start}\n"
    )
    console().print(printable(summary))
    return job


def _join_ranks(settings: Settings, scratch: Path, held: ExitStack) -> None:
    """Each machine checks its own copy of the input, and then all go ahead or none does."""
    import torch.distributed as dist

    from moekit.cli.train.job import choose_device
    from moekit.cli.train.rank import process_group, train
    from moekit.distributed.agreement import from_group

    job, problem = None, None
    try:
        job = _prepare(settings, scratch, int(os.environ["WORLD_SIZE"]))
    except RunError as error:
        problem = str(error)
    with process_group(choose_device(settings)):
        on_cpu: Any = dist.new_group(backend="gloo")

        def from_all(value: object) -> list[Any]:
            return from_group(value, on_cpu)

        _raise_first(from_all(problem))
        assert job is not None
        check_agreement(from_all(job.must_agree()))
        try:
            if dist.get_rank() == 0:
                job = _open(job, held)
        except RunError as error:
            problem = str(error)
        _raise_first(from_all(problem))
        out, done = from_all((job.settings.out, job.steps_done))[0]
        save_every = settings.save_every
        if (save_every or done) and not all(from_all((out / RUN_FILE).exists())):
            unshared = f"Checkpoints need {out} on a file system that all ranks share."
            if done:
                raise RunError(unshared)
            save_every = 0
            if dist.get_rank() == 0:
                console(stderr=True).print(printable(f"warning: {unshared} This run will save none."), style="yellow")
        job = dataclasses.replace(
            job, settings=dataclasses.replace(settings, out=out, save_every=save_every), steps_done=done
        )
        train(job)


def check_agreement(by_rank: list[dict[str, Any]]) -> None:
    """Nothing is broadcast, so ranks that differ would train on with different weights."""
    for rank, theirs in enumerate(by_rank):
        for name, value in by_rank[0].items():
            if theirs[name] != value:
                raise RunError(f"Ranks 0 and {rank} differ in {name}. Give every machine the same flags and data.")


def _raise_first(problems: list[str | None]) -> None:
    for rank, problem in enumerate(problems):
        if problem:
            raise RunError(problem if all(problems) else f"On rank {rank}: {problem}")


def _start_ranks(job: "Job", scratch: Path) -> None:
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    (scratch / worker.JOB_FILE).write_bytes(pickle.dumps(job))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(cores // job.world_size, 1)))
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # the ranks are all on this machine
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # with -P, ranks import what this process does
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=job.world_size,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        rdzv_configs={"is_host": True},
        local_addr="127.0.0.1",
        max_restarts=0,
        logs_specs=DefaultLogsSpecs(log_dir=str(scratch)),
    )
    logging.disable(logging.ERROR)  # the launcher's account of a failure would bury the cause
    try:
        elastic_launch(config, sys.executable)("-P", "-m", worker.__name__, str(scratch), str(os.getpid()))
    except SignalException as error:
        raise Stopped(error.sigval) from None
    except ChildFailedError as error:
        exit_codes = {rank: failure.exitcode for rank, failure in error.failures.items()}
        raise RunError(name_cause(exit_codes, scratch / worker.FAILURE_FILE, job.settings.out)) from None
    finally:
        logging.disable(logging.NOTSET)
        console().show_cursor(True)  # a rank that was killed left its progress bar open


class Stopped(Exception):
    """The run was ended by a signal, and all its ranks have gone."""

    def __init__(self, number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}.")
        self.number = number


def name_cause(exit_codes: dict[int, int], failure_file: Path, out: Path) -> str:
    """A rank that died without a word outranks the others' complaints that it has gone."""
    report = failure_file.read_text(encoding="utf-8") if failure_file.exists() else ""
    cause, _, traceback = report.partition("\n")
    # The launcher ends the surviving ranks with SIGTERM, so that is the cause only if nothing else is.
    rank, code = min(exit_codes.items(), key=lambda item: (item[1] == -signal.SIGTERM, item[1] > 0))
    terminated = [each for each in exit_codes if exit_codes[each] == -signal.SIGTERM]
    if code > 0 and terminated and " by peer" in cause:
        rank, code = terminated[0], -signal.SIGTERM
    if code < 0:
        hint = " The machine may have run out of memory." if code == -signal.SIGKILL else ""
        return f"Rank {rank} was killed by {signal.Signals(-code).name}.{hint}"
    if not cause:
        return f"Rank {rank} exited with status {code}."
    if not traceback:
        return cause
    try:
        (out / "error.log").write_text(traceback, encoding="utf-8")
    except OSError:  # which may be the very cause
        return cause
    return f"{cause} (traceback in {out / 'error.log'})"
