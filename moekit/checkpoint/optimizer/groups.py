"""How Megatron sorts a rank's parameters into optimizers and their groups.

Saved state has no names, only this order. So reading works the order out, and refuses state that does not fit it.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from moekit.checkpoint.files.pickles import equal_trees
from moekit.checkpoint.model.layout import Rank
from moekit.checkpoint.model.names import EMBEDDING, OUTPUT, of_experts
from moekit.checkpoint.model.placement import Held, held_weights
from moekit.checkpoint.model.splits import Unknown
from moekit.checkpoint.model.view import Checkpoint, Optimizer, Role
from moekit.checkpoint.optimizer.tensors import in_weights_order
from moekit.io.messages import RunError

MASTERS = "fp32_from_fp16_params"
_BUFFER = re.compile(r"\.(expert_bias|local_tokens_per_expert|inv_freq|qb_beta|qb_bin_bounds)$")
_IS_EXPERT = "is_expert_parallel"

Groups = dict[Role, dict[str, Any]]


class Part(NamedTuple):
    """One of a rank's optimizers. Experts have their own if they have their own data-parallel group."""

    is_expert: bool
    chunks: list[list[Held]]  # each virtual stage's parameters, in the model's order
    groups: dict[Role, list[Held]]


def with_optimizer(checkpoint: Checkpoint, read: Callable[[], Optimizer]) -> Checkpoint:
    """State that cannot be mapped is no obstacle to reading the weights."""
    try:
        return replace(checkpoint, optimizer=in_weights_order(checkpoint, read()))
    except RunError as error:
        return replace(checkpoint, optimizer_problem=str(error))
    except (AttributeError, LookupError, TypeError) as error:
        return replace(checkpoint, optimizer_problem=f"It is not laid out as Adam's or SGD's is ({error!r}).")


def parameters(checkpoint: Checkpoint) -> list[str]:
    weights = checkpoint.weights
    return [name for name in weights if weights[name].dtype.is_floating_point and not _BUFFER.search(name)]


def inner(entry: dict) -> dict:
    """What torch's optimizer saved, within what Megatron's did."""
    return entry if "param_groups" in entry else entry["optimizer"]


def describe(entries: list[dict], checkpoint: Checkpoint) -> Optimizer:
    """All but the tensors and the step count, from what each rank saved of each of its optimizers."""
    sample = entries[0]
    groups = _read_groups((inner(entry)["param_groups"] for entry in entries), checkpoint.args)
    if inner(sample) is sample:
        return Optimizer("plain", {}, groups)
    extras = {key: value for key, value in sample.items() if key not in ("optimizer", MASTERS)}
    is_distributed = "state" not in inner(sample) and MASTERS not in sample
    return Optimizer("distributed" if is_distributed else "mixed-precision", {}, groups, extras=extras)


def _read_groups(optimizers: Iterable[list[dict]], args: dict[str, Any]) -> Groups:
    """Each role's settings, which all ranks' optimizers must share."""
    settings: Groups = {}
    in_use = set()
    for groups in optimizers:
        for role, group in zip(roles_of(groups, args), groups, strict=True):
            own = {key: False if key == _IS_EXPERT else value for key, value in group.items() if key != "params"}
            if group.get("params") == [] or (role in in_use and "step" in settings[role] and "step" not in own):
                settings.setdefault(role, own)  # a fused Adam counts no steps in an empty group
            elif role not in in_use or ("step" in own and "step" not in settings[role]):
                settings[role] = own
                in_use.add(role)
            elif not equal_trees(settings[role], own):
                key = next(
                    key for key in own | settings[role] if not equal_trees(own.get(key), settings[role].get(key))
                )
                raise RunError(f"Parameter groups that should be alike differ in {key}.")
    return settings


def roles_of(groups: list[dict], args: dict[str, Any]) -> list[Role]:
    roles = []
    for index, group in enumerate(groups):
        has_own_lr = args.get("decoupled_lr") is not None and group.get("default_config") is False
        decay = group.get("wd_mult", group.get("pre_wd_mult", group.get("weight_decay") if index else 1))
        roles.append(Role(bool(group.get("is_decoupled_lr") or has_own_lr), decay == 0))
    if len(set(roles)) < len(roles):
        raise RunError("It has parameter groups of its own, beside Megatron's for weight decay and --decoupled-lr.")
    return roles


class Arrangement:
    def __init__(self, checkpoint: Checkpoint, groups: Groups) -> None:
        self.checkpoint = checkpoint
        self.groups = groups
        layout = checkpoint.layout
        sample = next(iter(groups.values()))
        self.roles = {name: self._role(name) for name in parameters(checkpoint)}
        if groupless := [name for name, role in self.roles.items() if role not in groups]:
            raise RunError(f"It has no parameter group that {groupless[0]} would be in.")
        self.knows_experts = _IS_EXPERT in sample
        is_apart = self.knows_experts and (layout.ep > 1 or layout.etp != layout.tp)
        self.is_expert = {name: is_apart and of_experts(name) for name in self.roles}
        self.kinds = {(self.is_expert[name], role) for name, role in self.roles.items()}
        # Today every rank has the whole model's groups. Earlier ones had only their own, in the order met,
        # and the earliest in a fixed order.
        self.has_empty_groups = "default_config" in sample
        self.is_as_met = self.knows_experts and not self.has_empty_groups

    @property
    def optimizers(self) -> list[bool]:
        """Whether each is the experts'."""
        return sorted({is_expert for is_expert, _ in self.kinds})

    def all_roles(self, is_expert: bool) -> list[Role]:
        return [role for role in self.groups if (is_expert, role) in self.kinds]

    def parts(self, rank: Rank) -> list[Part]:
        held = held_weights(self.checkpoint, rank)
        parts = []
        for is_expert in self.optimizers:
            chunks = [[each for each in chunk if self.is_expert.get(each.name) is is_expert] for chunk in held]
            groups: dict[Role, list[Held]] = {} if self.is_as_met else {role: [] for role in self.all_roles(is_expert)}
            for each in (each for chunk in chunks for each in chunk):
                groups.setdefault(self.roles[each.name], []).append(each)
            groups = {role: members for role, members in groups.items() if members or self.has_empty_groups}
            parts += [Part(is_expert, chunks, groups)] if groups else []
        return parts

    def settings(self, role: Role, is_expert: bool) -> dict[str, Any]:
        return self.groups[role] | ({_IS_EXPERT: True} if is_expert else {})

    def _role(self, name: str) -> Role:
        split = self.checkpoint.traits[name].split
        args = self.checkpoint.args
        axes = len(self.checkpoint.weights[name].shape) - (isinstance(split, Unknown) and split.shards > 1)
        is_exempt = bool(args.get("apply_wd_to_qk_layernorm") and re.search(r"\.[qk]_layernorm\.", name))
        has_own_lr = name in (EMBEDDING, OUTPUT) and any(role.own_lr for role in self.groups)
        return Role(has_own_lr, (axes == 1 or name.endswith(".bias")) and not is_exempt)
