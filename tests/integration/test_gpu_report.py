"""`make gpu-report`: its tiny form with the real parts, and its full form with shell scripts in their place."""

import getpass
import json
import re
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch

from benchmarks.gpu_report import megatron_loop
from benchmarks.gpu_report.parts import Parts
from benchmarks.gpu_report.privacy import Censor
from benchmarks.gpu_report.warm_up import keep_a_share
from tests.environment import ROOT, needs
from tests.integration.commands import assert_gone, finish, start

pytestmark = pytest.mark.any_version

# The report, with the shell scripts of its first argument in place of the parts' commands. Other parts do nothing.
WITH_SCRIPTS = """
import json, shlex, sys
from benchmarks.gpu_report import __main__ as report, processes

scripts = json.loads(sys.argv.pop(1))
report.CHECKING_SECONDS = float(sys.argv.pop(1))
real_start = processes._start

def start(part, folder, variables):
    part.command = ["sh", "-c", f"cd {shlex.quote(str(folder))}; {scripts.get(part.name, ':')}", "sh", *part.command]
    return real_start(part, folder, variables)

processes._start = start
report.main()
"""
LEAVE_A_DAEMON = "setsid sleep 1000 & echo $! >> pids; echo $$ >> pids; "
HANG = LEAVE_A_DAEMON + "trap '' TERM INT; echo about to hang; sleep 1000"


def start_report(folder, scripts, checking_seconds=100, **options):
    command = [sys.executable, "-c", WITH_SCRIPTS, json.dumps(scripts), checking_seconds, "--out", folder]
    return start(*command, cwd=ROOT, **options)


def results(folder):
    """The status of each part, as the page has it."""
    table = (folder / "report.md").read_text().partition("## Targets")[0]
    return dict(re.findall(r"^\| (\S+) \| ([a-z ]+) \|", table, re.MULTILINE))


def started(folder):
    pids = map(int, (folder / "pids").read_text().split())
    return [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]


def wait_until(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_it_survives_a_crash_and_a_hang_and_ends_only_its_own_processes(tmp_path):
    scripts = {
        "doctor": LEAVE_A_DAEMON + "echo last words; kill -SEGV $$",
        "tests-kernels": HANG,
        "compile-liger-1": HANG,
        "tests-layer": "exit 3",
        "tune-sonicmoe": LEAVE_A_DAEMON + "kill -KILL 0",  # its whole process group
        "bench": 'for pid in $(cat pids); do kill -0 $pid 2>/dev/null && echo not alone; done; echo "$@"',
    }
    with subprocess.Popen(["sleep", "1000"]) as bystander:
        try:
            status, out, err = finish(start_report(tmp_path, scripts, checking_seconds=3))
            assert bystander.poll() is None
        finally:
            bystander.kill()
    assert len((tmp_path / "pids").read_text().split()) == 8
    assert_gone(started(tmp_path))

    assert status == 1
    assert "did not pass: doctor, tests-kernels, tests-layer, compile-liger-1, tune-sonicmoe." in err
    assert str(tmp_path / "report.md") in out.splitlines()[-1]
    expected = {"doctor": "crashed", "tests-kernels": "ran out of time", "tests-layer": "failed"}
    expected |= {"tests-two-ranks": "ok", "tune-sonicmoe": "crashed", "tune-mixtral": "not run", "bench": "ok"}
    assert expected.items() <= results(tmp_path).items()
    page = (tmp_path / "report.md").read_text()
    for words in ("Segmentation fault", "last words", "about to hang", "0 met, 0 missed, 38 not measured"):
        assert words in page
    assert "not alone" not in page
    assert "sonicmoe:mixtral" in page
    assert "liger:" not in page  # which has not compiled


def test_results_are_written_as_they_come_and_a_signal_ends_every_part(tmp_path):
    report = start_report(tmp_path, {"doctor": "echo all is well", "tests-kernels": HANG})
    log = tmp_path / "tests-kernels.log"
    wait_until(lambda: log.exists() and log.read_text() and results(tmp_path).get("doctor") == "ok")
    assert results(tmp_path)["tests-kernels"] == "running"
    assert "all is well" in (tmp_path / "report.md").read_text()
    processes = started(tmp_path)
    report.send_signal(signal.SIGTERM)
    assert finish(report)[0] == 128 + signal.SIGTERM
    assert len(processes) == 2
    assert_gone(processes)
    assert results(tmp_path)["tests-kernels"] == "interrupted"


def test_the_page_names_no_one_and_the_parts_share_tiles_of_their_own(tmp_path):
    variables = {
        "HF_TOKEN": "hf_0123456789",
        "SUDO_USER": "casey",
        "SLURM_NODELIST": "rack7a,rack7b",
        "PIP_INDEX_URL": "https://robot:opensesame@packages.example.org/simple",
        "MASTER_ADDR": "127.0.0.9",
        "MOEKIT_TILES": str(tmp_path / "own.json"),
        "CUDA_VISIBLE_DEVICES": "3,5",
    }
    tiles = 'echo "$MOEKIT_TILES on $CUDA_VISIBLE_DEVICES, $HF_TOKEN$MASTER_ADDR."'
    scripts = dict.fromkeys(("tune-qwen3-30b-a3b", "doctor-after-tuning", "bench"), tiles)
    scripts["doctor"] = "echo $SUDO_USER on rack7b: $PIP_INDEX_URL, opensesame, 10.1.2.3, xhf_0123456789x; echo '```'"
    scripts["tests-layer"] = "echo /tmp/pytest-of-$(id -un)/0 $(uname -n):12 $HOME/file"
    folder = tmp_path / "out"
    status, _, err = finish(start_report(folder, scripts, environment=variables))
    assert (status, err) == (0, "")

    page = (folder / "report.md").read_text()
    assert page.count("<report>/tiles.json on 3, .\n") == 3
    assert "````text\n$SUDO_USER on $SLURM_NODELIST: " in page
    private = ["casey", "rack7", "robot", "opensesame", "example.org", "10.1.2.3", "0123456789", str(tmp_path)]
    private += [f"-{getpass.getuser()}/", f"{socket.gethostname()}:"]
    assert [each for each in private if each in page] == []
    assert "~/file" in page


def test_versions_and_figures_are_not_taken_for_private():
    variables = {"PYTORCH_VERSION": "2.11.0a0+eb65b36", "NODE_RANK": "0", "USE_HOST_NETWORK": "true"}
    text = "torch 2.11.0a0+eb65b36, sonic-moe 0.1.2.post1, driver 570.86.15, rank 0, 1,024 MiB, true, 127.0.0.1"
    assert Censor(variables, {})(text) == text


@pytest.mark.parametrize(
    ("arguments", "message"), [(["--minutes=nan"], "--minutes is nan"), ([], "is not empty")], ids=str
)
def test_bad_input_gets_one_line_and_loses_nothing(arguments, message, tmp_path):
    (tmp_path / "report.md").write_text("the last one")
    command = [sys.executable, "-m", "benchmarks.gpu_report", "--out", tmp_path, *arguments]
    status, _, err = finish(start(*command, cwd=ROOT))
    assert (status, len(err.splitlines())) == (1, 1)
    assert message in err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["the last one"]


def test_the_tests_that_the_report_names_exist(tmp_path):
    words = [word for part in Parts(tmp_path, "cuda").tests() for word in part.command]
    paths = [word for word in words if word.startswith("tests/")]
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_shares_of_a_tuner_s_candidates_cover_them_all():
    from triton.runtime.autotuner import Autotuner

    shares = []
    for share in range(3):
        kind = type("Shared", (Autotuner,), {"__init__": lambda self: None})
        keep_a_share(kind, share, 3)
        tuner = kind()
        vars(tuner).update(configs=list(range(7)), early_config_prune=None, perf_model=None)
        shares.append(tuner.prune_configs({}))
    assert shares == [[0, 3, 6], [1, 4], [2, 5]]


FALLING = [5 - step / 10 for step in range(megatron_loop.STEPS)]


@pytest.mark.parametrize(
    ("losses", "ending", "fault"),
    [
        (FALLING, "experts: moekit's, fused\nGraph replays: 8", None),
        (FALLING, "experts: moekit's, fused\nGraph replays: 0", "it replayed no graph"),
        (FALLING, "experts: stock's\nGraph replays: 8", "it did not use moekit's fused experts"),
        (FALLING[:4], "", "it logged 4 losses in 10 steps"),
        ([5.0] * 10, "", "its loss did not fall"),
        ([5.0, "nan", *FALLING[2:]], "", "its losses are more than 1% from the first run's"),
    ],
)
def test_a_run_of_megatron_s_loop_is_judged(losses, ending, fault):
    lines = [f" iteration {step}/ 10 | lm loss: {loss} | grad norm: 1" for step, loss in enumerate(losses)]
    assert megatron_loop.fault("step-graph", "\n".join([*lines, ending]), FALLING) == fault


FIVE_TESTS = """
import os, time
from tests.ranks import run_on

def test_without_ranks(): pass
def test_on_three_ranks(): run_on(3, int)
def test_fails(): assert 1 + 1 == 3
def test_crashes(): os._exit(1)
def test_hangs(): time.sleep(1000)
"""


@pytest.mark.slow
@needs("pytest-xdist")
def test_the_summary_of_tests_is_whole_while_one_hangs(tmp_path):
    (tmp_path / "test_five.py").write_text(FIVE_TESTS)
    summary = tmp_path / "summary.txt"
    options = ["-p", "tests.conftest", "-p", "benchmarks.gpu_report.pytest_summary", f"--summary={summary}"]
    options += ["--ranks=2", "--numprocesses=1", "--rootdir", tmp_path]
    run = start(sys.executable, "-m", "pytest", *options, tmp_path, cwd=tmp_path)
    try:
        wait_until(lambda: summary.exists() and "test_hangs" in summary.read_text())
    finally:
        for process in [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]:
            process.kill()
        finish(run)
    lines = summary.read_text().splitlines()
    assert lines[:3] == [
        "FAILED test_five.py::test_fails",
        "    assert (1 + 1) == 3",
        "FAILED test_five.py::test_crashes",
    ]
    assert lines[-2:] == ["Still running: test_five.py::test_hangs", "Of 5 tests: 2 failed, 2 skipped."]


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_says_so_and_stops(tmp_path):
    status, _, err = finish(start(sys.executable, "-m", "benchmarks.gpu_report", "--out", tmp_path, cwd=ROOT))
    assert (status, results(tmp_path)) == (1, {"machine": "failed"})
    assert "sees no GPU" in err


@pytest.mark.slow
@needs("megatron-core>=0.21", "transformers", "typer", "rich")
def test_the_tiny_form_runs_every_kind_of_part(tmp_path):
    arguments = [f"PYTHON={sys.executable}", f"ARGS=--tiny --minutes 60 --out {tmp_path}"]
    status, out, err = finish(start("make", "gpu-report", *arguments, cwd=ROOT))
    page = (tmp_path / "report.md").read_text()
    assert status == 0, out + err + page
    names = ["machine", "tests-two-ranks", "megatron-loop", "compile-sonicmoe-1", "compile-liger-1", "tune-tiny"]
    assert results(tmp_path) == dict.fromkeys([*names, "doctor-after-tuning", "bench"], "ok")

    assert "say nothing about a GPU" in page
    assert re.search(r"^Of (\d+) tests: \1 passed\.$", page, re.MULTILINE)
    assert re.search(r"^moekit +(\d\.\d+ ){10}ok$", page, re.MULTILINE)
    assert "Stored in <report>/tiles.json" in page
    assert "Nothing failed." in page
    assert "`sonicmoe missing: needs a GPU` | ≥ 1.15 | not measured |" in page

    plain, as_megatron = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert [row["status"] for row in as_megatron["rows"]] == ["ok", "ok", "missing", "missing", "ok"]
    ours, transformers = (row["with_backward"]["steady"]["seconds"] for row in plain["rows"][:2])
    assert f"| Speed-up over transformers | {transformers / ours:.3f} | ≥ 1.50 |" in page
