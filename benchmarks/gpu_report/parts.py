"""The commands that make up the report, at full size and in the tiny form for a CPU."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import gpu_targets
from benchmarks.gpu_report.processes import ROOT, Part
from moekit.cli.bench.workloads import DUTIES, Workload
from tests.environment import lacking

CORES = len(os.sched_getaffinity(0))
_PYTHON = [sys.executable, "-m"]
_UNITS = "tests/unit_tests"
_OFFSETS = f"{_UNITS}/kernels/triton/test_large_offsets.py"  # up to 30 GiB each, so they run one at a time
_GRAPHS = f"{_UNITS}/megatron/test_graphs.py"
_EVERY_DISPATCHER = f"{_UNITS}/test_two_ranks.py"
_TINY = Workload("tiny", tokens=8, hidden_size=16, expert_size=16, experts=4, top_k=2)


def workloads(device: str) -> list[Workload]:
    return gpu_targets.workloads() if device == "cuda" else [replace(_TINY, duty=duty) for duty in DUTIES]


@dataclass(frozen=True)
class Parts:
    folder: Path
    device: str  # "cpu" for the tiny form

    @property
    def is_tiny(self) -> bool:
        return self.device == "cpu"

    def variables(self) -> dict[str, str]:
        """For every part: one GPU, no network, and the report's own tiles."""
        first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        return {
            "CUDA_VISIBLE_DEVICES": "" if self.is_tiny else first_gpu,
            "MOEKIT_TILES": str(self.folder / "tiles.json"),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "TRITON_INTERPRET": "0",
            "TRITON_CACHE_AUTOTUNING": "0",  # what is timed beside other work must not be kept
            "HF_HUB_OFFLINE": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "PYTHONFAULTHANDLER": "1",
            "PYTHONUNBUFFERED": "1",
            "PYTHONUTF8": "1",
        }

    def machine(self) -> Part:
        return Part("machine", [*_PYTHON, "benchmarks.gpu_report.machine", self.device])

    def doctor(self, name: str, *flags: str) -> Part:
        return Part(name, [*_PYTHON, "moekit", "doctor", "--no-bench", "--device", self.device, *flags], shown=5000)

    def tests(self) -> list[Part]:
        """Those that use the GPU: the ones without ranks or with one, and the dispatchers' with two on that GPU."""
        if self.is_tiny:
            return [self._pytest("tests-two-ranks", [_EVERY_DISPATCHER], ranks=2)]
        layer = [f"{_UNITS}/{name}" for name in ("moe", "router", "token_dispatcher", "hf", "conversion", "cli/bench")]
        return [
            self._pytest("tests-kernels", [f"{_UNITS}/kernels", "--ignore", _OFFSETS], workers=CORES // 4),
            self._pytest("tests-large-offsets", [_OFFSETS]),
            self._pytest("tests-hopper-training", ["tests/integration/test_hopper_training.py"], slow=True),
            self._pytest("tests-layer", layer, workers=CORES // 8),
            self._pytest("tests-megatron", [f"{_UNITS}/megatron", "--ignore", _GRAPHS]),
            self._pytest("tests-cuda-graphs", [_GRAPHS]),
            self._pytest("tests-two-ranks", [_EVERY_DISPATCHER, f"{_UNITS}/token_dispatcher"], ranks=2),
        ]

    def _pytest(self, name: str, arguments: list[str], workers: int = 1, ranks: int = 1, slow: bool = False) -> Part:
        """Most slow tests are left out. They check machine code or start commands, and seldom use the GPU."""
        part = Part(name, [])
        options = [
            "-m",
            "slow" if slow else "not slow and not candidates",
            f"--ranks={ranks}",
            "--continue-on-collection-errors",
        ]
        options += ["-p", "no:cacheprovider", "-p", "benchmarks.gpu_report.pytest_summary"]
        options += [f"--summary={part.summary(self.folder)}"]
        options += [] if self.is_tiny else ["--require-gpu"]
        options += (
            [f"--numprocesses={workers}", "--dist=worksteal"] if workers > 1 and not lacking("pytest-xdist") else []
        )
        return replace(part, command=[*_PYTHON, "pytest", *arguments, *options])

    def megatron_loop(self) -> Part:
        runs = ["stock", "moekit"] if self.is_tiny else []
        command = [*_PYTHON, "benchmarks.gpu_report.megatron_loop", *runs]
        return Part("megatron-loop", command, shown=5000, note=lacking("megatron-core>=0.21") or "")

    def warm_ups(self, peer: str, presets: Sequence[str]) -> list[Part]:
        """Each compiles a share of the kernels among which the peer's own tuner will choose."""
        shares = 1 if self.is_tiny else max(CORES // 4, 1)
        return [
            Part(
                f"compile-{peer}-{share + 1}",
                [*_PYTHON, "benchmarks.gpu_report.warm_up", self.device, peer, share, shares, *presets],
                {"QUACK_COMPILE_WORKERS": "1"},  # SonicMoE's tuner would start eight more for each GEMM
                shown=600,
            )
            for share in range(shares)
        ]

    def tuner(self, workload: Workload, seconds: float) -> Part:
        """It is told to stop a little before its `seconds` are over, so that it stores the best so far."""
        sizes = (workload.tokens, workload.hidden_size, workload.expert_size, workload.experts, workload.top_k)
        shape = [word for pair in zip(("-T", "-H", "-F", "-E", "-k"), sizes, strict=True) for word in pair]
        command = [*_PYTHON, "moekit", "tune", *shape, "--dtype", workload.dtype, "--minutes", max(seconds - 4, 1) / 60]
        return Part(f"tune-{workload.name}", command, {"TRITON_INTERPRET": str(int(self.is_tiny))}, shown=2500)

    def race(self, seconds: float, presets_by_peer: dict[str, Sequence[str]]) -> Part:
        """`seconds` is the time to spend on timing each workload."""
        entries = [f"{peer}:{preset}" for peer, presets in presets_by_peer.items() for preset in presets]
        command = [*_PYTHON, "benchmarks.gpu_report.race", self.device, self.folder, seconds, *entries]
        # A peer's choice of tiles then outlasts a crash of the ranks, and serves the next report too.
        return Part("bench", command, {"TRITON_CACHE_AUTOTUNING": "1"}, shown=24000)
