"""The `moekit` command in a fork of the tests' process: a real process, without ten seconds of imports."""

import multiprocessing
import os
import signal
import sys
import tempfile
from contextlib import suppress

import torch

import moekit.cli
from tests.environment import gpu_only_installed
from tests.integration.commands import ENVIRONMENT, MOEKIT, finish, start

with suppress(ModuleNotFoundError):  # each fork of `moekit train` would import these again
    import moekit.cli.report.training
    import moekit.cli.train.rank


def start_moekit(*arguments, cwd=None, environment=None):
    """A process for `finish`. It is a new one where a fork would inherit CUDA, Transformer Engine or Apex."""
    if torch.cuda.is_available() or gpu_only_installed():
        return start(*MOEKIT, *arguments, cwd=cwd, environment=environment)
    return _Fork(list(map(str, arguments)), cwd, ENVIRONMENT | (environment or {}))


def run_moekit(*arguments, **options):
    """(exit status, stdout, stderr)"""
    return finish(start_moekit(*arguments, **options))


def output_of(*arguments):
    status, out, err = run_moekit(*arguments)
    assert status == 0, out + err
    return out


class _Fork:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, arguments, cwd, environment):
        self._folder = tempfile.TemporaryDirectory()
        self._logs = [os.path.join(self._folder.name, name) for name in ("stdout", "stderr")]
        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=_main, args=(arguments, cwd, environment, self._logs))
        self._process.start()
        self.pid = self._process.pid
        self.kill = self._process.kill

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def communicate(self, timeout):
        self._process.join(timeout)
        assert self.returncode is not None, "the command hung"
        with self._folder, open(self._logs[0]) as out, open(self._logs[1]) as err:
            return out.read(), err.read()


def _main(arguments, cwd, environment, logs):
    os.environ.update(environment, OMP_NUM_THREADS="1")
    torch.set_num_threads(1)  # the threads of the tests' process are not in its fork
    signal.signal(signal.SIGINT, signal.default_int_handler)  # which a background job ignores
    os.chdir(cwd or ".")
    sys.argv = ["moekit", *arguments]
    for descriptor, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.stdout = sys.__stdout__  # in place of pytest's
    sys.stderr = sys.__stderr__
    moekit.cli.main()
