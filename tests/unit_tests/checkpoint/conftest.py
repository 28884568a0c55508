import os
import sys

import pytest


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    """Only a power cut would show the difference, and flushing and then deleting take half of some tests' time."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `moekit checkpoint` in this process, and returns (exit status, stdout, stderr)."""
    from moekit.cli import main  # a conftest has to load without typer

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["moekit", "checkpoint", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def refusal(command, tmp_path):
    """The one line with which a command fails, having left nothing behind."""

    def run(*arguments):
        before = sorted(tmp_path.rglob("*"))
        status, out, err = command(*arguments)
        assert (status, out, err.count("\n")) == (1, "", 1), out + err
        assert sorted(tmp_path.rglob("*")) == before
        return err

    return run
