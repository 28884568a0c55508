"""`moekit train`: check a run's input, and start its ranks or join those of torchrun.

torch and Megatron take seconds to import, so they are imported where they are first needed.
"""

import dataclasses
import inspect
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from moekit.cli.options import DISPATCH_DTYPE, MAX_RANK_LOAD, RANKS_PER_NODE, in_panel
from moekit.cli.report import report
from moekit.cli.signals import Stopped, unwinding_on_signals
from moekit.cli.train.corpus import prepare_corpus
from moekit.cli.train.settings import SHORT_FOR_SET, Settings, check_same_run, resumed_settings, under_torchrun
from moekit.io.console import console
from moekit.io.messages import RunError, printable
from moekit.io.run_folder import METRICS_FILE, RUN_FILE, check_unused, claim, metrics_until, saved_steps

if TYPE_CHECKING:
    from moekit.cli.launcher import RankFailed
    from moekit.cli.train.job import Job

_MAX_SAMPLE_TOKENS = 2**20  # each takes a forward pass, and nothing shows until the last
_SET_HELP = "Any TransformerConfig field, or option of the dispatcher. Repeatable; outranks the flags."


def _with_settings_as_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Typer passes the fields of `Settings` as `**flags`, but for those that the command declares itself."""
    parameters = dict(inspect.signature(Settings).parameters) | dict(inspect.signature(command).parameters)
    del parameters["flags"]
    vars(command)["__signature__"] = inspect.Signature(list(parameters.values()))
    command.__annotations__ = {name: each.annotation for name, each in parameters.items()}
    return command


@_with_settings_as_flags
def train(
    *,
    context: typer.Context,
    out: Annotated[Path | None, in_panel("Run", "A new or empty folder.", show_default="runs/DATE-TIME")] = None,
    overrides: Annotated[list[str] | None, in_panel("Model", _SET_HELP, "--set", metavar="NAME=VALUE")] = None,
    ranks_per_node: Annotated[str | None, RANKS_PER_NODE] = None,
    dispatch_dtype: Annotated[Literal["fp8"] | None, DISPATCH_DTYPE] = None,
    max_rank_load: Annotated[float | None, MAX_RANK_LOAD] = None,
    **flags: Any,
) -> None:
    """Train a small MoE GPT in Megatron-Core, on ranks that it starts itself or under torchrun."""
    folder = out or Path("runs") / time.strftime("%Y%m%d-%H%M%S")
    shorthands = [f"{name}={value}" for name in SHORT_FOR_SET if (value := context.params[name]) is not None]
    settings = Settings(out=folder, overrides=(*shorthands, *(overrides or ())), **flags)
    if settings.resume and out is None:
        raise RunError("--resume needs --out, the folder of the run to continue.")
    if settings.sample_tokens > _MAX_SAMPLE_TOKENS:
        raise RunError(f"--sample-tokens {settings.sample_tokens} is over the limit of {_MAX_SAMPLE_TOKENS:,}.")
    if not math.isfinite(settings.lr + settings.aux_loss + settings.z_loss):
        raise RunError("--lr, --aux-loss and --z-loss must be finite numbers.")
    if settings.resume:
        sources = {name: getattr(context.get_parameter_source(name), "name", "") for name in context.params}
        settings = resumed_settings(settings, [name for name in sources if sources[name] != "DEFAULT"])
    if settings.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    try:
        with tempfile.TemporaryDirectory(prefix="moekit-") as scratch, ExitStack() as held:
            (_join_ranks if under_torchrun() else _start_ranks)(settings, Path(scratch), held)
        if not under_torchrun() or os.environ["RANK"] == "0":
            report(folder)
    except (Stopped, KeyboardInterrupt) as stop:
        cause = stop.signal if isinstance(stop, Stopped) else signal.SIGINT
        message = f"\nStopped by {cause.name}."
        if (folder / METRICS_FILE).exists():
            message += f" The steps so far are in {folder}, and --resume continues from its last checkpoint."
        console(stderr=True).print(printable(message))
        raise typer.Exit(128 + cause) from None


def _prepare(settings: Settings, scratch: Path, world_size: int | None = None) -> "Job":
    corpus = prepare_corpus(settings, scratch)
    from moekit.cli.train.job import plan_job
    from moekit.cli.train.memory import check_fits

    job = plan_job(settings, corpus, world_size)
    check_fits(job, int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if world_size else job.layout.ranks)
    from megatron.core.optimizer.distrib_optimizer import HAVE_APEX_OR_TE

    if job.device == "cpu" and HAVE_APEX_OR_TE:
        raise RunError("With Transformer Engine or Apex installed, Megatron needs a GPU. Use an environment without.")
    return job


def open_run(job: "Job", held: ExitStack) -> "Job":
    """Claim the folder until `held` closes, and find the step to start from."""
    settings = job.settings
    fields = job.fields
    layout = job.layout
    description = job.describe()
    if settings.resume:
        check_same_run(settings.out, description)
        if (done := max(saved_steps(settings.out), default=0)) > settings.steps:
            raise RunError(f"{settings.out} is already at step {done}, past --steps {settings.steps}.")
    held.enter_context(claim(settings.out, description, settings.resume))
    done = max(saved_steps(settings.out), default=0)
    kept = metrics_until(settings.out, done)
    seconds = kept[-1].get("seconds", 0.0) if kept else 0.0
    splits = "".join(f", {name}={size}" for name, size in (("TP", layout.tp), ("PP", layout.pp)) if size > 1)
    start = f", from step {done}" if done else ", from the start: it has no checkpoint" if settings.resume else ""
    summary = (
        f"Data    {job.corpus.name}: {job.corpus.size:,} tokens, vocabulary of {job.corpus.vocab_size:,}\n"
        f"Model   {fields['num_layers']} layers of width {fields['hidden_size']}, top-{fields['moe_router_topk']} "
        f"of {fields['num_moe_experts']} experts, {settings.layer} layer\n"
        f"Ranks   {layout.ranks} on {job.device}, EP={layout.ep}{splits}\n"
        f"Output  {settings.out}{start}\n"
    )
    console().print(printable(summary))
    return dataclasses.replace(job, steps_done=done, seconds_spent=seconds)


def _join_ranks(settings: Settings, scratch: Path, held: ExitStack) -> None:
    """Each machine checks its own copy of the input, and then all go ahead or none does."""
    import torch.distributed as dist

    from moekit.cli.machine import choose_device
    from moekit.cli.train.rank import process_group, train
    from moekit.distributed.agreement import from_group

    with process_group(choose_device(settings.device, ranks=1)):
        on_cpu: Any = dist.new_group(backend="gloo")
        from_all = partial(from_group, group=on_cpu)
        with _failing_together(from_all):
            job = _prepare(settings, scratch, dist.get_world_size())
        check_agreement(from_all(job.must_agree()))
        with _failing_together(from_all):
            if dist.get_rank() == 0:
                job = open_run(job, held)
        out, done = from_all((job.settings.out, job.steps_done))[0]
        if (settings.save_every or done) and not all(from_all((out / RUN_FILE).exists())):
            if dist.get_rank() == 0 and not settings.resume:
                (out / RUN_FILE).unlink()  # so that the next try finds the folder empty
            advice = "" if done else " To train without them, pass --save-every 0."
            raise RunError(f"Checkpoints need {out} on a file system that all ranks share.{advice}")
        train(dataclasses.replace(job, settings=dataclasses.replace(settings, out=out), steps_done=done))


def check_agreement(by_rank: list[dict[str, Any]]) -> None:
    """Nothing is broadcast, so ranks that differ would train on with different weights."""
    for rank, theirs in enumerate(by_rank):
        for name, value in by_rank[0].items():
            if theirs[name] != value:
                raise RunError(f"Ranks 0 and {rank} differ in {name}. Give every machine the same flags and data.")


@contextmanager
def _failing_together(from_all: Callable[[object], list[Any]]) -> Iterator[None]:
    """If any rank has a `RunError`, all raise the first."""
    own = None
    try:
        yield
    except RunError as error:
        own = str(error)
    problems = from_all(own)
    for rank, problem in enumerate(problems):
        if problem:
            raise RunError(problem if all(problems) else f"On rank {rank}: {problem}")


def _start_ranks(settings: Settings, scratch: Path, held: ExitStack) -> None:
    if not settings.resume:
        check_unused(settings.out)  # before the seconds that the other checks take
    job = open_run(_prepare(settings, scratch), held)
    from moekit.cli.launcher import RankFailed, launch
    from moekit.cli.train.rank import join_and_train

    # This process has imported Megatron for its checks, and forked ranks need not do so again.
    fork = job.device == "cpu" and sys.platform == "linux"
    work = partial(join_and_train, job)
    try:
        with unwinding_on_signals():
            list(launch(work, job.layout.ranks, threads=_threads(job.layout.ranks), show_output=True, fork=fork))
    except RankFailed as failure:
        raise RunError(_explain(failure, job.settings.out / "error.log")) from None
    finally:
        console().show_cursor(True)  # a rank that was killed left its progress bar open


def _threads(world_size: int) -> int:
    """For each rank. As under torchrun, a number that the user has set is not shared out."""
    import torch

    if {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys():
        return torch.get_num_threads()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores // world_size, 1)


def _explain(failure: "RankFailed", log: Path) -> str:
    """The traceback of an error that was not foreseen goes to `log`."""
    cause = f"Rank {failure.rank} failed: {failure}"
    if not failure.traceback:
        return failure.message if failure.exit_code is None else f"{cause}."
    try:
        log.write_text(failure.traceback, encoding="utf-8")
    except OSError:  # which may be the very cause
        return cause
    return f"{cause} (traceback in {log})"
