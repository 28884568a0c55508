"""Where the monitor meets a training loop: at the call in which the loop reports its MoE losses, once a step."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from moekit.megatron.compat import loss_reporter
from moekit.megatron.patching import arguments_of, wrap_for_good

_DEFAULT_LOG_INTERVAL = 100  # Megatron's own


class Step(NamedTuple):
    """What the loop passes to that call."""

    iteration: int
    writer: Any  # TensorBoard's, on the one rank that has it
    wandb_writer: Any
    pg_collection: Any  # None stands for the groups of `parallel_state`


Listener = Callable[[Step], str]  # returns what is to be added to the loop's line on the console

_listeners: list[Listener] = []


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    wrap_for_good(*loss_reporter(), _report_and_tell)
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def _report_and_tell(report: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    text = report(*args, **kwargs)
    if not _listeners:
        return text
    given = arguments_of(report, *args, **kwargs)
    step = Step._make(given.get(field) for field in Step._fields)
    additions = [listener(step) for listener in _listeners]
    return "".join([text, *additions]) if isinstance(text, str) else text


class Settings(NamedTuple):
    log_interval: int = _DEFAULT_LOG_INTERVAL
    tensorboard_dir: str | None = None
    save: str | None = None


def job_settings() -> Settings:
    """Those of the loop that is reporting. It is not imported here: 0.16.1's wheel does not have one."""
    megatron_lm = sys.modules.get("megatron.training.global_vars")
    if config := _bridges_config() or getattr(megatron_lm, "_GLOBAL_RUN_CONFIG", None):
        return Settings(config.logger.log_interval, config.logger.tensorboard_dir, config.checkpoint.save)
    if args := getattr(megatron_lm, "_GLOBAL_ARGS", None):
        return Settings(**{field: getattr(args, field) for field in Settings._fields if hasattr(args, field)})
    return Settings()


def _bridges_config() -> Any:
    """Megatron-Bridge keeps its config in no global. Its `training_log`, which is calling, has it as an argument."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "training_log" and frame.f_globals["__name__"].startswith("megatron.bridge."):
            return frame.f_locals.get("config")
    return None
