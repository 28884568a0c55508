import os
import signal
import socket
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from moekit import checkpoint
from tests.environment import needs
from tests.integration.commands import MOEKIT, SMALL, assert_gone, finish, metrics, start
from tests.integration.forked import output_of, run_moekit, start_moekit

pytestmark = needs("megatron-core", "matplotlib")

# These tests need two ranks, which one GPU cannot serve.
TWO_RANKS = [*SMALL, "--ep=2", f"--device={'cuda' if torch.cuda.device_count() > 1 else 'cpu'}"]
STEPS = ["--steps=16", "--eval-every=8"]  # sooner or later, rounding flips a near-tie and two runs part


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """In a new interpreter, as a user starts it. Most other runs are forks, which are far cheaper."""
    folder = tmp_path_factory.mktemp("train") / "my [red] run"
    return folder, finish(start(*MOEKIT, "train", *TWO_RANKS, *STEPS, "--out", folder))


@pytest.fixture
def text(tmp_path):
    (tmp_path / "a.txt").write_text("The quick brown fox jumps over the lazy dog. " * 40)
    return tmp_path / "a.txt"


def assert_same_curve(folder, other):
    for ours, theirs in zip(metrics(folder), metrics(other), strict=True):
        assert ours.keys() == theirs.keys()
        for name in {"loss", "aux_loss", "z_loss", "held_out_loss"} & ours.keys():
            assert ours[name] == pytest.approx(theirs[name], rel=1e-4)


def test_it_learns_and_shows_its_results_and_no_warnings(first_run):
    folder, (status, out, err) = first_run
    assert (status, err) == (0, "")
    steps = metrics(folder)
    assert [each["step"] for each in steps] == list(range(1, 17))
    assert steps[-1]["held_out_loss"] < steps[7]["held_out_loss"] < steps[0]["loss"] - 0.5
    for part in ("EP=2", f"held-out loss {steps[-1]['held_out_loss']:.3f}", "Sample", str(folder / "report.png")):
        assert part in out
    (folder / "report.png").unlink()
    assert out.endswith(output_of("report", folder))
    assert (folder / "report.png").read_bytes().startswith(b"\x89PNG")


def test_its_checkpoint_reshards_and_converts_with_no_further_flags(first_run, tmp_path):
    saved = first_run[0] / "checkpoints"
    assert checkpoint.convert(saved, tmp_path / "ranks", "torch", tp=2, pp=2, ep=1).target.optimizer.steps_taken == 16
    assert checkpoint.verify(saved, tmp_path / "ranks")

    checkpoint.convert(tmp_path / "ranks", tmp_path / "hf", "hf", drop_optimizer=True)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "hf", experts_implementation="eager")
    text = torch.tensor([list(b"Return the value of the string.")])
    assert model(text, labels=text).loss < metrics(first_run[0])[0]["loss"] - 0.5


@pytest.mark.slow
@pytest.mark.any_version
def test_stock_gives_the_same_curve(first_run, tmp_path):
    assert "stock layer" in output_of("train", *TWO_RANKS, *STEPS, "--layer=stock", "--out", tmp_path)
    assert_same_curve(first_run[0], tmp_path)


@pytest.mark.slow
def test_tensor_and_pipeline_parallelism_give_stocks_curve(tmp_path):
    flags = [
        *SMALL,
        "--steps=4",
        "--tp=2",
        "--pp=2",
        "--ep=2",
        "--micro-batch-size=4",
        "--set=expert_tensor_parallel_size=1",
    ]
    flags.append(f"--device={'cuda' if torch.cuda.device_count() > 3 else 'cpu'}")
    for layer in ("moekit", "stock"):
        assert "EP=2, TP=2, PP=2" in output_of("train", *flags, "--layer", layer, "--out", tmp_path / layer)
    assert_same_curve(tmp_path / "moekit", tmp_path / "stock")
    assert {layer: sum(load) for layer, load in metrics(tmp_path / "moekit")[0]["tokens_per_expert"].items()} == {
        "0": 512,
        "1": 512,
    }


@pytest.mark.slow
@pytest.mark.any_version
def test_killed_in_the_middle_of_a_save_it_resumes_to_the_same_losses(tmp_path, text):
    flags = [*TWO_RANKS, "--data", text, "--steps=12", "--save-every=3", "--set=hidden_dropout=0.1"]
    flags += ["--set=moe_router_score_function=sigmoid", "--set=moe_router_enable_expert_bias=true"]
    unbroken = tmp_path / "unbroken"
    broken = tmp_path / "broken"
    output_of("train", *flags, "--out", unbroken)

    launcher = start_moekit("train", *flags, "--out", broken, "--resume")  # which may also start a run
    saved = broken / "checkpoints"
    while not ((saved / "iter_0000003").exists() and (saved / "unfinished").exists()):
        assert launcher.poll() is None, finish(launcher)
        time.sleep(0.001)
    everyone = psutil.Process(launcher.pid).children(recursive=True)
    for process in (*everyone, launcher):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    finish(launcher)
    assert_gone(everyone)
    assert len(metrics(broken)) < 12

    status, _, err = run_moekit("train", "--out", broken, "--resume", "--seed=5")
    assert (status, err) == (1, f"error: {broken} was started with --seed 1234, and cannot resume with 5.\n")
    assert ", from step " in output_of("train", "--out", broken, "--resume")
    assert [each | {"seconds": 0} for each in metrics(broken)] == [each | {"seconds": 0} for each in metrics(unbroken)]
    assert sorted(os.listdir(saved)) == ["iter_0000012", "latest_checkpointed_iteration.txt"]

    for shard in saved.glob("*/*.distcp"):
        shard.write_bytes(b"")
    for damaged, message in ((None, "which may be damaged"), (broken / "run.json", "run.json is missing or empty")):
        if damaged:
            damaged.write_text("")
        status, _, err = run_moekit("train", "--out", broken, "--resume")
        assert (status, err.count("\n"), message in err) == (1, 1, True), err


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def machines(tmp_path):
    """The working folders of two machines that share no file system."""
    folders = [tmp_path / "0", tmp_path / "1"]
    for folder in folders:
        folder.mkdir()
    return folders


ON_EACH_MACHINE = ["train", *SMALL, "--device=cpu", "--out=run"]


@pytest.mark.slow
@pytest.mark.any_version
def test_under_torchrun_across_machines(first_run, machines):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [
        start(*torchrun, f"--node-rank={node}", "-m", "moekit", *ON_EACH_MACHINE, *STEPS, "--save-every=0", cwd=folder)
        for node, folder in enumerate(machines)
    ]
    results = list(map(finish, nodes))
    assert [status for status, _, _ in results] == [0, 0], results
    assert (results[1][1], os.listdir(machines[1])) == ("", [])
    assert_same_curve(first_run[0], machines[0] / "run")


def errors_on(machines, data):
    as_torchrun = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    ranks = [
        start_moekit(*ON_EACH_MACHINE, "--data", data, cwd=folder, environment=as_torchrun | {"RANK": str(rank)})
        for rank, folder in enumerate(machines)
    ]
    statuses, _, errors = zip(*map(finish, ranks), strict=True)
    assert statuses == (1, 1), errors
    return errors


def test_bad_input_on_one_machine_stops_all(machines, text):
    text.rename(machines[0] / "a.txt")
    assert all("error: On rank 1: Cannot read a.txt" in err for err in errors_on(machines, "a.txt"))
    assert not (machines[0] / "run").exists()


def test_a_run_that_could_not_save_its_checkpoints_does_not_start(machines, text):
    assert all("Checkpoints need run on a file system that all ranks share" in err for err in errors_on(machines, text))
    assert os.listdir(machines[0] / "run") == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data=missing.txt"], "Cannot read missing.txt"),
        (["--data=empty.txt"], "empty.txt is empty"),
        (["--data=binary.dat"], "The file is binary"),
        (["--out=."], "is in use"),
        (["--out=a.txt"], "Cannot use a.txt as the output folder"),
        (["--data=a.txt", "--experts=7", "--ep=2", "--device=cpu"], "not divisible"),
        (["--data=a.txt", "--set", "moe_router_topkk=2"], "Did you mean moe_router_topk?"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_line_and_leaves_nothing(tmp_path, text, flags, message):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "binary.dat").write_bytes(bytes(range(256)))
    status, out, err = run_moekit("train", *flags, cwd=tmp_path)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err
    assert sorted(os.listdir(tmp_path)) == ["a.txt", "binary.dat", "empty.txt"]


@pytest.fixture
def endless_run(tmp_path, text):
    """Its launcher and its folder, once it has made a step."""
    folder = tmp_path / "run"
    launcher = start_moekit("train", *TWO_RANKS, "--data", text, "--steps=100000", "--save-every=0", "--out", folder)
    try:
        while not (folder / "metrics.jsonl").exists():
            assert launcher.poll() is None, finish(launcher)
            time.sleep(0.05)
        yield launcher, folder
    finally:
        launcher.kill()


@pytest.mark.parametrize(
    ("victim", "number", "status", "message"),
    [
        ("rank", signal.SIGKILL, 1, "error: Rank 1 failed: killed by SIGKILL, probably for want of memory."),
        ("rank", signal.SIGTERM, 1, "error: Rank 1 failed: killed by SIGTERM."),
        ("launcher", signal.SIGINT, 130, "Stopped by SIGINT. The steps so far are in"),
        ("launcher", signal.SIGTERM, 143, "Stopped by SIGTERM. The steps so far are in"),
        ("launcher", signal.SIGKILL, -signal.SIGKILL, ""),
    ],
    ids=["a rank is killed", "a rank is ended", "ctrl-c", "the launcher is ended", "the launcher is killed"],
)
@pytest.mark.slow
@pytest.mark.any_version
def test_a_signal_ends_the_whole_run(endless_run, victim, number, status, message):
    launcher, _ = endless_run
    ranks = sorted(psutil.Process(launcher.pid).children(), key=lambda rank: (rank.create_time(), rank.pid))
    everyone = psutil.Process(launcher.pid).children(recursive=True)
    (ranks[1] if victim == "rank" else launcher).send_signal(number)

    result = finish(launcher)
    assert_gone(everyone)
    assert (len(ranks), result[0]) == (2, status)
    assert message in result[2]
    assert "Traceback" not in result[2]


@pytest.mark.slow
def test_an_error_in_one_rank_is_shown_and_not_the_others_complaints(endless_run, tmp_path):
    launcher, folder = endless_run
    (tmp_path / "link").symlink_to(tmp_path)
    (tmp_path / "link").replace(folder / "metrics.jsonl")  # which only rank 0 writes to
    status, _, err = finish(launcher)
    assert (status, err.count("\n")) == (1, 1), err
    assert err.startswith("error: Rank 0 failed: IsADirectoryError")
    assert "append_metrics" in (folder / "error.log").read_text()


def test_a_run_that_diverges_ends_with_one_line_and_no_traceback(tmp_path, text):
    status, _, err = run_moekit("train", *TWO_RANKS, "--data", text, "--lr=1e30", "--out", tmp_path / "run")
    assert (status, err.count("\n")) == (1, 1), err
    assert err.startswith("error: Training diverged")
    assert not (tmp_path / "run" / "error.log").exists()
