"""`--set NAME=VALUE`: the keywords of `swap_moe`, checked before the script starts."""

import inspect
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from moekit.cpu_host.gpu_packages import hide_without_gpu
from moekit.io.messages import RunError, quietly


def read_keywords(assignments: list[str]) -> dict[str, Any]:
    """The checks import torch and Megatron, which must be left to the script. So another process makes them."""
    if not assignments:
        return {}
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as helper:
        return helper.submit(_read, assignments).result()


def _read(assignments: list[str]) -> dict[str, Any]:
    with quietly():
        hide_without_gpu()
        from moekit.cli.train.overrides import parse_assignment
        from moekit.megatron import swap_moe
        from moekit.megatron.specs import swap_options

        parameters = inspect.signature(swap_moe, eval_str=True).parameters.values()
        hints = {each.name: each.annotation for each in parameters if each.kind is each.KEYWORD_ONLY}
        unknown = f"swap_moe takes only {', '.join(hints)}."
        options = dict(parse_assignment(each, hints, unknown) for each in assignments)
        try:
            swap_options(**options)
        except (TypeError, ValueError) as error:
            raise RunError(f"--set: {error}") from None
    return options
