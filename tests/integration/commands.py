"""Running the `moekit` command as a user does."""

import json
import os
import subprocess
import sys
import time

import pytest
import torch

from tests.environment import hiding_gpu_only

MOEKIT = [sys.executable, "-m", "moekit"]
SMALL = ["--layers=2", "--hidden-size=32", "--expert-size=32", "--seq-length=32", "--batch-size=8", "--sample-tokens=8"]
ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "TRITON_INTERPRET": "0"}


def start(*command, environment=None, **options):
    """Most commands have two ranks. If those will be on the CPU, they must not find Transformer Engine or Apex."""
    command = list(map(str, command))
    environment = ENVIRONMENT | (environment or {})
    if torch.cuda.device_count() < 2 or {"cpu", "--device=cpu"} & set(command):
        environment = hiding_gpu_only(environment)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, env=environment, **pipes, **options)


def finish(process):
    """(exit status, stdout, stderr)"""
    try:
        out, err = process.communicate(timeout=400)
    finally:
        process.kill()
    return process.returncode, out, err


def succeed(*command, **options):
    status, out, err = finish(start(*command, **options))
    assert status == 0, out + err
    return out


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def assert_gone(processes):
    import psutil

    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        try:
            processes = [each for each in processes if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
        except psutil.NoSuchProcess:
            continue
        if not processes:
            return
        time.sleep(0.1)
    for each in processes:
        each.kill()
    pytest.fail(f"left running: {processes}")
