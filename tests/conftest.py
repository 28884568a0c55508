"""torch and the like are imported inside the hooks, after `pytest_cmdline_main` has looked for them."""

import atexit
import gc
import os
from contextlib import suppress

import pytest

from tests import environment

_RANK_CALLS = pytest.StashKey()  # `ranks.calls` before the test


def pytest_addoption(parser, pluginmanager):
    parser.addoption("--require-gpu", action="store_true", help="fail at once if torch sees no GPU")
    parser.addoption("--ranks", type=int, help="skip tests of other numbers of ranks, and let these share a GPU")
    if not pluginmanager.has_plugin("timeout"):
        parser.addini("timeout", "has no effect without pytest-timeout")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main():
    if environment.is_spare_torchrun_worker():
        return pytest.ExitCode.OK
    environment.leave_torchrun()
    environment.check_required()
    return None


def pytest_configure(config):
    environment.hide_unsupported()
    import torch

    from tests import ranks

    if config.getoption("--require-gpu", False) and not torch.cuda.is_available():
        raise pytest.UsageError("--require-gpu was given, but torch sees no GPU")
    ranks.only_size = config.getoption("--ranks", None)
    if not config.pluginmanager.has_plugin("timeout"):
        config.addinivalue_line("markers", "timeout: has no effect without pytest-timeout")
    # So that the tests' subprocesses run this checkout from any folder, whether moekit is installed or not.
    path = [str(environment.ROOT), str(environment.ROOT / "tests/startup"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    os.environ["MOEKIT_TILES"] = str(environment.ROOT / "tests/no-such-tiles.json")  # and not the user's own
    gc.set_threshold(ranks.OBJECTS_BETWEEN_COLLECTIONS)
    _configure_hypothesis()
    with suppress(ModuleNotFoundError):  # it only saves time, and needs the command's libraries
        from moekit.cli.launcher import use_batch_scheduling

        use_batch_scheduling()  # which all ranks inherit
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
        from tests.startup import interpreter_hooks

        interpreter_hooks.install()  # likewise
        from tests import strict_interpreter

        strict_interpreter.install()
    environment.import_old_megatron()


def _configure_hypothesis():
    from hypothesis import HealthCheck, Phase, settings

    settings.register_profile(
        "moekit",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=40,
        phases=[Phase.explicit, Phase.generate],  # shrinking would restart the ranks at every step
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
    )
    settings.load_profile("moekit")


@pytest.hookimpl(hookwrapper=True)
def pytest_make_collect_report(collector):
    report = (yield).get_result()
    if report.failed and hasattr(report, "call"):
        _skip_if_a_package_is_missing(report, report.call.excinfo, collector.path, line=1)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item, call):
    from tests import ranks

    report = (yield).get_result()
    line = item.location[1] + 1
    if report.failed:
        _skip_if_a_package_is_missing(report, call.excinfo, item.path, line)
    elif call.when == "setup":
        item.stash[_RANK_CALLS] = ranks.calls
    elif call.when == "call" and (ranks.only_size or 1) > 1 and ranks.calls == item.stash[_RANK_CALLS]:
        _skip(report, item.path, line, "has no ranks")  # so that each test which passes has passed on ranks


def _skip_if_a_package_is_missing(report, excinfo, path, line):
    if excinfo and (reason := environment.reason_to_skip(excinfo.value)):
        _skip(report, path, line, reason)


def _skip(report, path, line, reason):
    report.outcome = "skipped"
    report.longrepr = (str(path), line, f"Skipped: {reason}")


def pytest_collection_modifyitems(items):
    """The longest file goes first, or one worker would be left with it at the end."""
    items.sort(key=lambda item: item.path.name != "test_machine_code.py")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of torch, Megatron and transformers
    atexit.register(gc.unfreeze)  # or Triton would report its frozen objects as leaks


def pytest_runtest_teardown(item, nextitem):
    """Ranks serve one folder of tests. Megatron's tests destroy the process groups that those of sharding keep."""
    from tests import ranks

    if nextitem is None or nextitem.path.parent != item.path.parent:
        ranks.close_all()


@pytest.fixture(autouse=True)
def _seed():
    import torch

    torch.manual_seed(0)
