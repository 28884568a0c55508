"""Named ranges around the layer's stages, for torch.profiler and Nsight."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal

import torch

from moekit.kernels.eager import Arguments, Result, wrapping
from moekit.torch_internals import is_profiling, profiler_emits_nvtx

Stage = Literal["route", "dispatch", "experts", "combine", "shared_expert"]

_wants_nvtx: Callable[[], bool] = bool


def follow_nvtx_switch(is_on: Callable[[], bool]) -> None:
    """For a framework that turns NVTX ranges on without telling torch's profiler."""
    global _wants_nvtx
    _wants_nvtx = is_on


def stage_range(stage: Stage) -> AbstractContextManager:
    """Compiled code has none, so that starting a profiler changes no graph."""
    if torch.compiler.is_compiling() or not (is_profiling() or _wants_nvtx()):
        return nullcontext()
    return _recorded(f"moekit.{stage}")


def in_stage_range(stage: Stage) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """`stage_range` around a whole function."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            with stage_range(stage):
                return function(*args, **kwargs)

        return wrapping(function, run)

    return decorate


@contextmanager
def _recorded(name: str) -> Iterator[None]:
    nvtx = torch.cuda.nvtx.range(name) if _wants_nvtx() and not profiler_emits_nvtx() else nullcontext()
    with nvtx, torch.profiler.record_function(name):
        yield
