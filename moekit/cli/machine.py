"""The machine: which device a command uses, and how to describe it."""

import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import torch

import moekit
from moekit.io.messages import RunError

_PACKAGES = (
    "triton",
    "megatron-core",
    "transformer-engine",
    "nv-grouped-gemm",
    "transformers",
    "liger-kernel",
    "sonic-moe",
)


@dataclass(frozen=True)
class Machine:
    hardware: str
    system: str
    versions: dict[str, str]  # of the installed packages that matter

    def describe(self) -> str:
        return f"{self.hardware}; " + ", ".join(f"{name} {version}" for name, version in self.versions.items())


def this_machine(device: str) -> Machine:
    versions = {"moekit": moekit.__version__, "torch": str(torch.__version__)}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    if device == "cuda":
        major, minor = torch.cuda.get_device_capability(0)
        driver = _find("/proc/driver/nvidia/version", r" (\d{3}\.[\d.]+) ") or "unknown"
        hardware = f"{torch.cuda.get_device_name(0)}, sm{major}{minor}, CUDA {torch.version.cuda}, driver {driver}"
    else:
        model = _find("/proc/cpuinfo", r"model name\s*: (.+)") or platform.machine()
        hardware = f"{model}, {torch.backends.cpu.get_cpu_capability()}"
    return Machine(hardware, f"{platform.platform()}, Python {platform.python_version()}", versions)


def choose_device(device: str, ranks: int) -> str:
    """Resolve "auto", which means "cuda" if there is a GPU for each rank."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device == "cuda" and gpus < ranks:
        raise RunError(f"--device cuda needs a GPU for each of {ranks} rank(s), and torch sees {gpus}.")
    return "cuda" if device != "cpu" and gpus >= ranks else "cpu"


def _find(path: str, pattern: str) -> str | None:
    with suppress(OSError):
        if found := re.search(pattern, Path(path).read_text()):
            return found[1]
    return None
