"""What `moekit run` does to Megatron, and when.

It waits for the script's own import of Megatron. Until then the script may set environment variables and
`sys.path`, which torch and Megatron read as they are imported.
"""

import atexit
import importlib
import os
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from moekit.cpu_host.gpu_packages import PACKAGES, has_gpu, hide_without_gpu


class BeforeImport(MetaPathFinder, Loader):
    """Calls `action` once, when the first of `names` is imported. The action may import them itself, or hide them."""

    def __init__(self, names: Collection[str], action: Callable[[], object]) -> None:
        self.names = names
        self.action = action
        self.has_acted = False
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """It is too early to act: the caller may only be asking whether the module is installed."""
        if self.has_acted or name not in self.names:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec:
            spec.loader = self
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        """`sys.modules` has no entry for it yet, so from here it can be imported in the usual way."""
        self.has_acted = True
        self.action()
        module = importlib.import_module(spec.name)
        spec.loader_state = module.__spec__
        return module

    def exec_module(self, module: ModuleType) -> None:
        """The module has run already. Python has since given it our spec in place of its own."""
        assert module.__spec__ is not None
        module.__spec__ = module.__spec__.loader_state


@contextmanager
def prepared(options: dict[str, Any] | None, may_differ: list[str]) -> Iterator[None]:
    """`options` are for `install`. With None, the MoE layer stays stock's."""

    def prepare() -> None:
        hidden = hide_without_gpu()
        from moekit.cli.run.launch import easy_launch
        from moekit.cpu_host.rehearsal import rehearsal
        from moekit.megatron import install, torch_fallbacks
        from moekit.megatron.checkpoints.loading import guard_checkpoints

        until_exit.enter_context(easy_launch())
        until_exit.enter_context(torch_fallbacks())
        claims = None if has_gpu() else until_exit.enter_context(rehearsal(_say, hidden))
        guard_checkpoints()

        def guard_loop() -> None:
            from moekit.cli.run.checkpoints import guarded_job

            until_exit.enter_context(guarded_job(claims, may_differ, _say))

        if "megatron.training" in sys.modules:
            guard_loop()
        else:  # the script may have no use for it, or patch megatron.core first
            BeforeImport(("megatron.training",), guard_loop)
        if options is not None:
            while_script_runs.enter_context(install(**options))

    until_exit = ExitStack()
    atexit.register(until_exit.close)  # so it runs after the script's own handlers, which may still use Megatron
    BeforeImport(PACKAGES, hide_without_gpu)
    # `moekit.megatron` imports Megatron, and could not then be used while it is half imported.
    megatron = BeforeImport(("megatron", "moekit.megatron"), prepare)
    with ExitStack() as while_script_runs:
        try:
            yield
        except SystemExit as end:
            if not end.code:
                _warn_if_unused(megatron, options)
            raise
        _warn_if_unused(megatron, options)


def _warn_if_unused(megatron: BeforeImport, options: dict[str, Any] | None) -> None:
    if options is not None and not megatron.has_acted:
        _say("warning: the script did not import Megatron in this process, so no MoE layer was moekit's.")


def _say(line: str) -> None:
    """On rank 0, as the launcher numbers them. There may be no process group yet."""
    if os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0":
        print(f"moekit: {line}", file=sys.stderr, flush=True)
