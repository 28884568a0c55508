"""What `moekit run` does to Megatron, and when.

It waits for the script's own import of Megatron. Until then the script may set environment variables and
`sys.path`, which torch and Megatron read as they are imported.
"""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from moekit.cpu_host.gpu_packages import ReplaceOnImport, has_gpu, replace_without_gpu
from moekit.io.before_import import BeforeImport, before_megatron
from moekit.io.messages import RunError


@contextmanager
def prepared(options: dict[str, Any] | None, may_differ: list[str]) -> Iterator[None]:
    """`options` are for `install`. With None, it is not called."""

    def prepare() -> None:
        replaced = replace_without_gpu()
        if replaced and has_gpu():
            raise RunError(
                "there was no GPU when the script first looked for Transformer Engine or Apex, as importing PEFT does, "
                "so they were replaced. Now there is one. Set CUDA_VISIBLE_DEVICES before the script's imports."
            )
        from moekit.cli.run.launch import one_rank_without_launcher, prebuilt_dataset_helpers
        from moekit.cpu_host.rehearsal import rehearsal
        from moekit.megatron import install, torch_fallbacks
        from moekit.megatron.checkpoints import guard_checkpoints
        from moekit.megatron.patching import applied

        until_exit.enter_context(applied(one_rank_without_launcher(), prebuilt_dataset_helpers()))
        until_exit.enter_context(torch_fallbacks())
        claims = None if has_gpu() else until_exit.enter_context(rehearsal(_say, replaced))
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
    BeforeImport(("apex",), replace_without_gpu)
    sys.meta_path.insert(0, ReplaceOnImport())
    megatron = before_megatron(prepare)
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
