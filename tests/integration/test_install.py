"""moekit, installed as users install it, trains outside the checkout."""

import shutil
import site
import sys
import venv
from pathlib import Path

import pytest

from tests.environment import needs
from tests.integration.commands import ENVIRONMENT, SMALL, metrics, succeed

ROOT = Path(__file__).parents[2]
OFFLINE = ["--no-index", "--no-build-isolation"]

pytestmark = [pytest.mark.slow, pytest.mark.any_version, needs("pip", "setuptools>=77", "typer", "rich")]


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A copy, because a build leaves files behind."""
    monkeypatch.delitem(ENVIRONMENT, "PYTHONPATH", raising=False)  # which may name the checkout
    leave_out = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs")
    for name in ("moekit", "tests"):
        shutil.copytree(ROOT / name, tmp_path / "source" / name, ignore=leave_out)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path / "source")
    return tmp_path / "source"


def install(requirement, tmp_path):
    """In a new environment that borrows this one's libraries, to spare downloading torch again."""
    venv.create(tmp_path / "env", symlinks=True)
    python, (packages,) = tmp_path / "env/bin/python", (tmp_path / "env/lib").glob("python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    succeed(python, "-m", "pip", "install", *OFFLINE, "--no-deps", "--ignore-installed", requirement, cwd=tmp_path)
    shutil.rmtree(tmp_path / "source")
    assert succeed(python, "-c", "import moekit; print(moekit.__file__)", cwd=tmp_path).startswith(str(packages))
    assert not (packages / "tests").exists()
    assert (packages / "moekit.pth").is_file()
    assert _modules(packages) == _modules(ROOT)


def _modules(folder):
    return {path.relative_to(folder) for path in (folder / "moekit").rglob("*.py")}


@needs("megatron-core", "psutil", "matplotlib")
def test_from_a_wheel(source, tmp_path):
    succeed(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--no-deps", "--wheel-dir", tmp_path, source)
    (wheel,) = tmp_path.glob("moekit-*-py3-none-any.whl")
    install(wheel, tmp_path)
    succeed(tmp_path / "env/bin/moekit", "train", *SMALL, "--steps=10", cwd=tmp_path)
    (folder,) = (tmp_path / "runs").iterdir()
    assert (folder / "report.png").exists()
    assert metrics(folder)[-1]["loss"] < metrics(folder)[0]["loss"] - 0.2


def test_a_git_url_gives_the_same_modules(source, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        succeed("git", *identity, *command, cwd=source)
    install(f"git+{source.as_uri()}", tmp_path)
    assert succeed(tmp_path / "env/bin/moekit", "--version", cwd=tmp_path).startswith("moekit ")
