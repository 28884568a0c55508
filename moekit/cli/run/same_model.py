"""Whether the model that Megatron's training loop has built is the one in the checkpoint that it loads.

The loop ignores a stored tensor that the model lacks. In the `torch` format it also leaves a tensor at its initial
value if the checkpoint lacks it. Of the settings it compares only a few sizes.
"""

import argparse
import sys
from collections.abc import Collection, Mapping
from typing import Any

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory
from torch import nn
from torch.distributed import ProcessGroup

from moekit.checkpoint.model.names import some
from moekit.checkpoint.settings.arguments import stated_args
from moekit.checkpoint.settings.meaning import SETTINGS, differences, meaning
from moekit.distributed.agreement import from_group
from moekit.io.messages import RunError
from moekit.megatron.checkpoints import sharded_tensors

# A recipe switches these on and off from one start to the next.
_MAY_CHANGE = ("spec", "moe_expert_capacity_factor", "moe_router_force_biased", "moe_router_force_load_balancing")


class SameModel:
    """A setting or a tensor may differ if its name contains one of `may_differ`."""

    def __init__(self, may_differ: Collection[str]) -> None:
        self._may_differ = may_differ

    def check_settings(self, state: Mapping[str, Any], args: argparse.Namespace, model: Any, path: str) -> None:
        """A setting that the job has typed, or changed from Megatron's default, is meant, as for a longer context."""
        try:
            saved = _with_both_names(stated_args(state, None))
            if not saved.get("num_layers"):
                return
            flags = _with_both_names(vars(args))
            # A script may also set them in code.
            built = {name: value for name, value in (vars(model.config) | vars(model)).items() if name in SETTINGS}
            theirs, by_flags, as_built = map(meaning, (saved, flags, flags | built))
        except RunError:  # a fork's own spelling, which cannot be compared
            return
        changed = set(differences(theirs, by_flags)) & set(differences(theirs, as_built)) & saved.keys()
        if not (names := self._must_match(changed.difference(_MAY_CHANGE, _typed_arguments()))):
            return
        defaults = _default_arguments()
        if defaulted := [name for name in names if flags.get(name) == defaults.get(name)]:
            found = "; ".join(f"{name}={theirs[name]!r}, where the job has {by_flags[name]!r}" for name in defaulted)
            raise _another_model(path, f"it has {found}")

    def check_distributed(self, request: Mapping[str, Any], path: str, group: ProcessGroup | None) -> None:
        """Megatron itself fails on a tensor that such a checkpoint lacks. All ranks must call this."""
        entries = [each for each in sharded_tensors(request) if "optimizer." not in each.key]
        own = {(each.key, isinstance(each, ShardedTensorFactory)) for each in entries}
        wanted = set().union(*from_group(own, group))
        stems = tuple(key for key, is_factory in wanted if is_factory)  # of tensors that are stored in pieces
        stored = (key for key in dist_checkpointing.load_tensors_metadata(path) if "optimizer." not in key)
        unexpected = [key for key in stored if (key, False) not in wanted and not key.startswith(stems)]
        self._check_keys([], unexpected, path)

    def _check_keys(self, missing: Collection[str], unexpected: Collection[str], path: str) -> None:
        problems = []
        if missing := self._must_match([key for key in missing if "_extra_state" not in key]):
            problems.append(f"it lacks {some(missing)}")
        if unexpected := self._must_match([key for key in unexpected if "_extra_state" not in key]):
            problems.append(f"it has {some(unexpected)}, for which the model has no place")
        if problems:
            raise _another_model(path, ", and ".join(problems))

    def on_load(self, path: str, module: nn.Module, keys: Any) -> None:
        """A hook for after `load_state_dict`. Unlike `strict`, it also stops the loop's second try."""
        self._check_keys(keys.missing_keys, keys.unexpected_keys, path)

    def _must_match(self, names: Collection[str]) -> list[str]:
        return sorted(name for name in names if not any(part in name for part in self._may_differ))


def _with_both_names(args: Mapping[str, Any]) -> dict[str, Any]:
    return {**args, "layernorm_epsilon": args.get("norm_epsilon") or args.get("layernorm_epsilon")}


def _typed_arguments() -> set[str]:
    names = {word[2:].partition("=")[0].replace("-", "_") for word in sys.argv if word.startswith("--")}
    return names | {"layernorm_epsilon"} if "norm_epsilon" in names else names


def _default_arguments() -> dict[str, Any]:
    from megatron.training.arguments import add_megatron_arguments

    return _with_both_names(vars(add_megatron_arguments(argparse.ArgumentParser()).parse_args([])))


def _another_model(path: str, problem: str) -> ValueError:
    return ValueError(
        f"The model that this job builds is not the one in {path}: {problem}. Pass the model's own flags, of which "
        "--use-checkpoint-args restores only some. If the difference is meant, give `moekit run` --may-differ NAME."
    )
