"""The launcher, on real ranks. Most are forked, which is quick. The tests of bench and doctor start new ones."""

import os
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest
import torch
import torch.distributed as dist

from moekit.cli.launcher import RankFailed, launch
from moekit.cli.signals import STOP_SIGNALS
from moekit.io.messages import RunError
from tests.integration.commands import assert_gone

forked = partial(launch, threads=1, fork=True, show_output=True)


def _join(worker):
    store = dist.FileStore(str(worker.folder / "store"))
    dist.init_process_group("gloo", store=store, rank=worker.rank, world_size=worker.world_size)


def _describes_itself(worker):
    _join(worker)
    ranks = [None] * worker.world_size
    dist.all_gather_object(ranks, (worker.rank, os.environ["LOCAL_RANK"]))
    yield ranks
    yield os.environ["COLOUR"], os.environ["GLOO_SOCKET_IFNAME"][:2], torch.get_num_threads()


def test_rank_0s_results_come_in_order_and_signal_handlers_stay():
    handlers = list(map(signal.getsignal, STOP_SIGNALS))
    results = list(forked(_describes_itself, 2, environment={"COLOUR": "red"}))
    assert results == [[(0, "0"), (1, "1")], ("red", "lo", 1)]
    assert list(map(signal.getsignal, STOP_SIGNALS)) == handlers


def _places_itself(threads, policy, worker):
    torch.set_num_threads(threads)
    os.sched_setscheduler(0, policy, os.sched_param(0))
    worker.take_own_cores()
    _join(worker)
    places = [None] * worker.world_size
    dist.all_gather_object(places, (os.sched_getaffinity(0), os.sched_getscheduler(0)))
    yield places


def test_ranks_take_their_own_cores_only_if_there_are_enough_and_keep_a_chosen_policy():
    cores = os.sched_getaffinity(0)
    size = min(len(cores), 2)
    (apart,) = forked(partial(_places_itself, 1, os.SCHED_OTHER), size)
    assert sum(len(own) for own, _ in apart) == len(set().union(*(own for own, _ in apart)))
    assert {policy for _, policy in apart} == {os.SCHED_BATCH}
    (crowded,) = forked(partial(_places_itself, len(cores), os.SCHED_IDLE), 2)
    assert crowded == [(cores, os.SCHED_IDLE)] * 2


def _hangs_with_a_child(worker):
    child = subprocess.Popen(["sleep", "600"])
    yield os.getpid(), child.pid
    child.wait()


def test_a_result_comes_early_and_closing_ends_the_ranks_and_their_children():
    results = forked(_hangs_with_a_child, 1)
    processes = list(map(psutil.Process, next(results)))
    results.close()
    assert_gone(processes)


def test_the_deadline_ends_a_hang():
    results = forked(_hangs_with_a_child, 1, deadline=time.monotonic() + 2)
    processes = list(map(psutil.Process, next(results)))
    with pytest.raises(TimeoutError, match="time ran out"):
        next(results)
    assert_gone(processes)


def _launches(worker):
    for pids in forked(_hangs_with_a_child, 1):
        yield os.getpid(), pids


def test_ranks_and_their_children_do_not_outlive_a_killed_launcher(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # the launcher will leave its folder
    results = forked(_launches, 1)
    launcher, pids = next(results)
    processes = list(map(psutil.Process, pids))
    os.kill(launcher, signal.SIGKILL)
    assert_gone(processes)
    results.close()


def _fails_on_rank_1(fault, worker):
    _join(worker)
    yield "joined"
    dist.barrier()
    worker.announce(f"the work of rank {worker.rank}")
    if worker.rank == 1:
        fault()
    dist.barrier()  # where rank 0 finds that its peer has gone


def _raise(error):
    raise error


@pytest.mark.parametrize(
    ("fault", "exit_code"),
    [
        (partial(signal.raise_signal, signal.SIGKILL), -signal.SIGKILL),
        (partial(signal.raise_signal, signal.SIGTERM), -signal.SIGTERM),
        (partial(os._exit, 3), 3),
    ],
    ids=["SIGKILL", "SIGTERM", "exit"],
)
def test_a_death_is_named_and_not_the_others_complaints(fault, exit_code):
    results = forked(partial(_fails_on_rank_1, fault), 2)
    assert next(results) == "joined"
    with pytest.raises(RankFailed) as caught:
        next(results)
    assert caught.value == RankFailed(1, "the work of rank 1", "", exit_code=exit_code)


@pytest.mark.parametrize(
    ("error", "message"), [(RunError("Foreseen."), "Foreseen."), (ValueError("two\nlines"), "ValueError: two lines")]
)
def test_an_error_is_named_and_has_a_traceback_unless_it_was_foreseen(error, message):
    with pytest.raises(RankFailed) as caught:
        list(forked(partial(_fails_on_rank_1, partial(_raise, error)), 2))
    failure = caught.value
    assert failure == RankFailed(1, "the work of rank 1", message, failure.traceback)
    assert ("in _fails_on_rank_1" in failure.traceback) == (not isinstance(error, RunError))


def _quits(worker):
    print("first words\nlast words", file=sys.stderr, flush=True)
    os._exit(0)


@pytest.mark.slow
def test_a_new_process_that_quits_early_has_died_and_its_output_is_hidden(capfd):
    with pytest.raises(RankFailed) as caught:
        list(launch(_quits, 1))
    assert caught.value == RankFailed(0, None, "last words", exit_code=0)
    assert str(caught.value) == "its process ended with status 0 after 'last words'"
    assert capfd.readouterr() == ("", "")


def _stops_rank_1(worker):
    _join(worker)
    if worker.rank == 1:
        signal.raise_signal(signal.SIGTERM)
    time.sleep(600)


@pytest.mark.slow
def test_of_new_processes_the_one_that_died_is_named_and_not_those_ended_after_it():
    with pytest.raises(RankFailed) as caught:
        list(launch(_stops_rank_1, 2))
    assert (caught.value.rank, caught.value.killed_by) == (1, signal.SIGTERM)
