"""Where `moekit run` meets the saving and loading of Megatron's training loop. 0.16.1's wheel has no such loop."""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from megatron.core.utils import unwrap_model
from megatron.training import checkpointing, global_vars

from moekit.cli.run.same_model import SameModel
from moekit.cpu_host.checkpoints import (
    Claims,
    rename_to_local_keys,
    replace_gpu_generators,
    take_over_output,
    would_scramble_optimizer,
)
from moekit.distributed.agreement import on_first_rank
from moekit.megatron.checkpoints import checkpoint_around, guard_checkpoints
from moekit.megatron.compat import GLOBAL_ARGS, GLOBAL_RUN_CONFIG, LOAD_BASE_CHECKPOINT
from moekit.megatron.patching import Patches, applied, arguments_of, override_attrs, wrapped

_NON_PERSISTENT = "non_persistent_global_ckpt_dir"
_OUTPUTS = ("save", _NON_PERSISTENT, "dataloader_save", "tensorboard_dir")


@contextmanager
def guarded_job(claims: Claims | None, may_differ: Collection[str], say: Callable[[str], None]) -> Iterator[None]:
    """`claims` are a rehearsal's, and None in a GPU job."""
    guard_checkpoints()
    loads = _Loads(SameModel(may_differ), claims is not None, say)
    with applied(_outputs(claims), wrapped(checkpointing, "load_checkpoint", loads.load)):
        yield


def _settings() -> dict[str, Any]:
    """The run's config, where Megatron has one, outranks its arguments."""
    settings = vars(global_vars.get_args())
    if config := getattr(global_vars, GLOBAL_RUN_CONFIG, None):
        return settings | vars(config.checkpoint) | {"tensorboard_dir": config.logger.tensorboard_dir}
    return settings


def _outputs(claims: Claims | None) -> Patches:
    def check(settings: dict[str, Any]) -> None:
        for name in filter(settings.get, _OUTPUTS):
            if claims:
                claims.claim_output(settings[name], is_recursive=name == _NON_PERSISTENT)
            else:
                take_over_output(settings[name])

    def start(real: Callable[..., Any], args: Any, *more: Any, **options: Any) -> Any:
        check(_settings() if getattr(global_vars, GLOBAL_ARGS) else vars(args))
        return real(args, *more, **options)

    def save(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Again before each save, which deletes older ones: a GPU job may have started meanwhile."""
        settings = _settings()
        on_first_rank(partial(check, settings | {"save": kwargs.get("save") or settings["save"]}))
        return real(*args, **kwargs)

    def make_folder(real: Callable[..., Any], path: str, *args: Any, **kwargs: Any) -> Any:
        """The loop calls it before it writes a checkpoint of any format."""
        if claims and (checkpoint := checkpoint_around(path)):
            claims.mark_checkpoint(checkpoint)
        return real(path, *args, **kwargs)

    has_services = hasattr(global_vars, "initialize_runtime_services")  # either comes before the logs are opened
    yield from wrapped(global_vars, "initialize_runtime_services" if has_services else "set_global_variables", start)
    if claims:
        yield from wrapped(checkpointing, "save_checkpoint", save)
        yield from wrapped(checkpointing, "ensure_directory_exists", make_folder)


class _Loads:
    def __init__(self, same_model: SameModel, is_rehearsal: bool, say: Callable[[str], None]) -> None:
        self._same_model = same_model
        self._is_rehearsal = is_rehearsal
        self._say = say

    def load(self, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = arguments_of(real, *args, **kwargs)
        with ExitStack() as undo:
            if self._is_rehearsal and call["optimizer"] is not None and self._would_scramble_optimizer():
                self._say("the optimizer starts afresh: its saved state follows the order of another kind of modules.")
                if "load_optim" in inspect.signature(real).parameters:
                    kwargs["load_optim"] = False
                else:
                    undo.enter_context(override_attrs(global_vars.get_args(), no_load_optim=True))
            read = partial(self._read, call, undo)
            undo.enter_context(applied(wrapped(checkpointing, LOAD_BASE_CHECKPOINT, read)))
            return real(*args, **kwargs)

    def _would_scramble_optimizer(self) -> bool:
        settings = _settings()
        if settings["finetune"] or not checkpointing.checkpoint_exists(settings["load"]):
            return False
        args = global_vars.get_args()
        state, *_ = getattr(checkpointing, LOAD_BASE_CHECKPOINT)(settings["load"], args, rank0=True)
        return bool(state.get("args")) and would_scramble_optimizer(state["args"], args)

    def _read(self, call: dict[str, Any], undo: ExitStack, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """`call` has the arguments of `load_checkpoint`, which reads twice: first only what all ranks share."""
        result = real(*args, **kwargs)
        state, path, _, kind = result
        if state is None or kwargs.get("rank0"):
            return result
        parts = unwrap_model(call["ddp_model"])
        if "load_dir" not in call and "load_arg" not in call:  # with which it is another model, such as a teacher
            self._same_model.check_settings(state, global_vars.get_args(), parts[0], path)
        is_strict = call.get("strict", True) and not call.get("adapter_key_filter")
        if kind.name == "GLOBAL" and is_strict and _settings()["dist_ckpt_strictness"] == "assume_ok_unexpected":
            self._same_model.check_distributed(kwargs["sharded_state_dict"], path, call.get("checkpoint_group"))
        for index, part in enumerate(parts if kind.name == "LEGACY" else ()):
            if self._is_rehearsal:
                rename_to_local_keys(state.get("model" if len(parts) == 1 else f"model{index}", {}), part)
            if is_strict:
                undo.enter_context(part.register_load_state_dict_post_hook(partial(self._same_model.on_load, path)))
        if self._is_rehearsal:
            replace_gpu_generators(state)
        return result
