"""The suite's own start on a machine that lacks things. Each run is of a tiny test file, under the real conftest."""

import importlib
import os
import socket
import sys
from importlib import util

import pytest

from tests import environment, ranks
from tests.integration.commands import finish, start, succeed

LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
THREE_TESTS = """
import os

def test_skips():
    import transformers

def test_passes():
    assert not {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} & set(os.environ)
    assert not [name for name in os.environ if name.startswith("TORCHELASTIC")]

def test_fails():
    import a_misspelt_module
"""


@pytest.fixture
def lenient(monkeypatch):
    monkeypatch.setattr(environment, "STRICT", False)


def run_suite(folder, *launcher):
    """(exit status, output). `folder` is first on the path, and no optional plugin of pytest is loaded."""
    variables = {
        "MOEKIT_REQUIRE_ALL": "0",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONPATH": os.pathsep.join([str(folder), os.environ["PYTHONPATH"]]),
    }
    options = ["-p", "tests.conftest", "-c", environment.ROOT / "pyproject.toml", "--rootdir", folder]
    options += ["-ra", "--strict-config"]
    status, out, err = finish(start(sys.executable, *launcher, "-m", "pytest", *options, folder, environment=variables))
    return status, out + err


def install_stand_in(folder, package, version):
    (folder / f"{package}.py").touch()
    (folder / f"{package}-{version}.dist-info").mkdir()
    (folder / f"{package}-{version}.dist-info/METADATA").write_text(f"Name: {package}\nVersion: {version}\n")


@pytest.mark.slow
@pytest.mark.any_version
def test_under_torchrun_the_suite_runs_once_and_skips_by_name(tmp_path):
    install_stand_in(tmp_path, "transformers", "4.57.0")
    (tmp_path / "test_module.py").write_text("import transformers.models")
    (tmp_path / "test_functions.py").write_text(THREE_TESTS)
    status, output = run_suite(tmp_path, "-m", "torch.distributed.run", *LOOPBACK, "--nproc-per-node=3")
    assert status == 1
    assert output.count("test session starts") == 1
    assert "1 failed, 1 passed, 2 skipped" in output
    assert "No module named 'a_misspelt_module'" in output
    assert output.count("needs transformers>=5.7, and 4.57.0 is installed") == 2


def test_one_error_names_all_that_is_required(tmp_path):
    install_stand_in(tmp_path, "torch", "2.4.0")
    install_stand_in(tmp_path, "numpy", "1.24.0")
    status, output = run_suite(tmp_path)
    assert status == pytest.ExitCode.USAGE_ERROR
    assert "needs torch>=2.11, and 2.4.0 is installed. It needs numpy>=1.26, and 1.24.0 is installed" in output


def test_a_missing_package_skips_unless_all_are_required(lenient, monkeypatch):
    monkeypatch.setitem(environment.OPTIONAL, "absent-package", "absent")
    with pytest.raises(ImportError) as caught:
        importlib.import_module("absent.part")
    assert environment.reason_to_skip(caught.value) == "needs absent-package, which is not installed"
    assert environment.needs("pytest", "absent-package").args == (True,)

    monkeypatch.setattr(environment, "STRICT", True)
    assert environment.reason_to_skip(caught.value) is None
    assert environment.needs("pytest", "absent-package").args == (False,)


def test_a_hub_that_refuses_skips_by_the_models_name(lenient, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(environment, "hub_problem", environment.hub_problem.__wrapped__)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", f"http://127.0.0.1:{deaf.getsockname()[1]}/")
        with pytest.raises(pytest.skip.Exception, match="needs some/model from the model hub"):
            environment.need_hub("some/model")


def _finds(*modules):
    return [bool(util.find_spec(module)) for module in modules]


def test_ranks_and_commands_on_the_cpu_find_no_transformer_engine(tmp_path, monkeypatch):
    for package in ("transformer_engine", "bystander"):
        install_stand_in(tmp_path, package, "2.0")
    monkeypatch.syspath_prepend(tmp_path)
    ranks.close_all()  # new ranks take this process's path
    assert ranks.run_on_cpu(1, _finds, "transformer_engine", "bystander") == [[False, True]]

    code = "from importlib.util import find_spec as f; print(bool(f('transformer_engine')), bool(f('bystander')))"
    assert succeed(sys.executable, "-c", code, "cpu", environment={"PYTHONPATH": str(tmp_path)}) == "False True\n"
