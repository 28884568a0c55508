"""Megatron's optimizer state, from the order in which ranks keep it to the names of the weights, and back.

Saved state has no names, only the order in which Megatron sorts a rank's parameters into optimizers, groups and flat
buffers. So reading works that order out, and refuses state that does not fit it.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moekit.checkpoint.files.pickles import equal_trees
from moekit.checkpoint.model.names import EMBEDDING, OUTPUT, of_experts
from moekit.checkpoint.model.placement import Gathered, Held, held_weights
from moekit.checkpoint.model.splits import Split, Unknown
from moekit.checkpoint.model.tiled import Tile, Tiled
from moekit.checkpoint.model.view import MASTER, Checkpoint, Hints, Optimizer, Rank, Role
from moekit.io.messages import RunError

MASTER_WEIGHTS = "fp32_from_fp16_params"
COALESCED = "buckets_coalesced"  # marks all flat buffers but those of 2023
_BUFFER = re.compile(r"\.(expert_bias|local_tokens_per_expert|inv_freq|qb_beta|qb_bin_bounds)$")
_IS_EXPERT = "is_expert_parallel"
_GROUPED_FC1 = re.compile(r"\.(experts|shared_experts)\.linear_fc1\.(weight|bias)\d*$")
_ALIGNMENT = 64  # of a parameter within its bucket
_BUCKET_SIZE = 40_000_000  # Megatron's default, up to 40 data-parallel ranks

Groups = dict[Role, dict[str, Any]]


class LocalOptimizer(NamedTuple):
    """One of a rank's optimizers. Experts have their own if they have their own data-parallel group."""

    is_expert: bool
    chunks: list[list[Held]]  # each virtual stage's parameters, in the model's order
    groups: dict[Role, list[Held]]


def with_optimizer(checkpoint: Checkpoint, read: Callable[[], Optimizer]) -> Checkpoint:
    """State that cannot be mapped is no obstacle to reading the weights."""
    try:
        return replace(checkpoint, optimizer=reorder_glu_rows(checkpoint, read(), interleave=False))
    except RunError as error:
        return replace(checkpoint, optimizer_problem=str(error))
    except (AttributeError, LookupError, TypeError) as error:
        return replace(checkpoint, optimizer_problem=f"It is not laid out as Adam's or SGD's is ({error!r}).")


def parameters(checkpoint: Checkpoint) -> list[str]:
    weights = checkpoint.weights
    return [name for name in weights if weights[name].dtype.is_floating_point and not _BUFFER.search(name)]


def torch_state(entry: dict) -> dict:
    """What torch's optimizer saved, within what Megatron's did."""
    return entry if "param_groups" in entry else entry["optimizer"]


def read_settings(entries: list[dict], checkpoint: Checkpoint) -> Optimizer:
    """All but the tensors and the step count, from what each rank saved of each of its optimizers."""
    sample = entries[0]
    groups = _read_groups((torch_state(entry)["param_groups"] for entry in entries), checkpoint.args)
    if torch_state(sample) is sample:
        return Optimizer("plain", {}, groups)
    extras = {key: value for key, value in sample.items() if key not in ("optimizer", MASTER_WEIGHTS)}
    is_distributed = "state" not in torch_state(sample) and MASTER_WEIGHTS not in sample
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
                other = settings[role]
                key = next(key for key in own | other if not equal_trees(own.get(key), other.get(key)))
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


class ParamGrouping:
    """Which optimizer and which group Megatron puts each parameter in."""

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
        self.optimizers = sorted(set(self.is_expert.values()))  # whether each is the experts'
        # Today every rank has the whole model's groups. Earlier ones had only their own, in the order met,
        # and the earliest in a fixed order.
        self.has_empty_groups = "default_config" in sample
        self.is_as_met = self.knows_experts and not self.has_empty_groups

    def all_roles(self, is_expert: bool) -> list[Role]:
        return [role for role in self.groups if (is_expert, role) in self.kinds]

    def optimizers_of(self, rank: Rank) -> list[LocalOptimizer]:
        held = held_weights(self.checkpoint, rank)
        found = []
        for is_expert in self.optimizers:
            chunks = [[each for each in chunk if self.is_expert.get(each.name) is is_expert] for chunk in held]
            groups: dict[Role, list[Held]] = {} if self.is_as_met else {role: [] for role in self.all_roles(is_expert)}
            for each in (each for chunk in chunks for each in chunk):
                groups.setdefault(self.roles[each.name], []).append(each)
            groups = {role: members for role, members in groups.items() if members or self.has_empty_groups}
            found += [LocalOptimizer(is_expert, chunks, groups)] if groups else []
        return found

    def settings(self, role: Role, is_expert: bool) -> dict[str, Any]:
        return self.groups[role] | ({_IS_EXPERT: True} if is_expert else {})

    def _role(self, name: str) -> Role:
        split = self.checkpoint.traits[name].split
        args = self.checkpoint.args
        axes = len(self.checkpoint.weights[name].shape) - (isinstance(split, Unknown) and split.shards > 1)
        is_exempt = bool(args.get("apply_wd_to_qk_layernorm") and re.search(r"\.[qk]_layernorm\.", name))
        has_own_lr = name in (EMBEDDING, OUTPUT) and any(role.own_lr for role in self.groups)
        return Role(has_own_lr, (axes == 1 or name.endswith(".bias")) and not is_exempt)


class _Buffer(NamedTuple):
    dtype: torch.dtype  # of the parameters
    places: list[tuple[Held, int, Tiled]]  # each parameter, its start and its weight
    numel: int


def _buffers(checkpoint: Checkpoint, rank: Rank, part: LocalOptimizer, is_unaligned: bool) -> Iterator[_Buffer]:
    """One for each virtual stage and dtype. Parameters lie in reverse order, and no padding follows a bucket."""
    shares_embedding = checkpoint.layout.pp > 1 and (checkpoint.is_tied or checkpoint.has_mtp)
    for index, chunk in enumerate(part.chunks):
        bucket_size = _bucket_size(checkpoint) if (rank.pp, index) == (0, 0) else math.inf
        weights = {held: held.cut_from(checkpoint.weights, checkpoint) for held in chunk}
        for dtype in dict.fromkeys(weight.dtype for weight in weights.values()):
            places = []
            bucket = 0
            end = 0
            for held in (held for held in reversed(chunk) if weights[held].dtype == dtype):
                start = end if is_unaligned else end + -(end - bucket) % _ALIGNMENT
                is_alone = shares_embedding and held.name == EMBEDDING  # it has a bucket to itself
                end = start + weights[held].numel
                places.append((held, start, weights[held]))
                bucket = end if is_alone or end - bucket >= bucket_size else bucket
            yield _Buffer(dtype, places, end)


class StateReader:
    """Collects the ranks' shards of the state, and checks each against its weight."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.states: dict[str, Gathered] = defaultdict(Gathered)
        self.step: Any = None
        self.buffer_keys: dict[torch.dtype, Any] = {}
        self.is_unaligned = False

    def weight(self, held: Held) -> Tiled:
        return held.cut_from(self.checkpoint.weights, self.checkpoint)

    def add(self, state: str, held: Held, tensor: Any) -> None:
        shape = self.weight(held).shape
        if not isinstance(tensor, Tiled) or tensor.shape != shape:
            found = list(tensor.shape) if isinstance(tensor, Tiled) else tensor
            raise RunError(f"Where the {state} of {held.name} should be, of {list(shape)}, it has {found}.")
        for name, own in zip(held.names, tensor.unbind() if held.experts else [tensor], strict=True):
            self.states[state].add(name, held.shard, own)

    def add_step(self, step: Any) -> None:
        if self.step is not None and not equal_trees(self.step, step):
            raise RunError("Its parameters have taken different numbers of steps.")
        if self.step is None:
            self.step = Tiled.of(step.load().clone()) if isinstance(step, Tiled) else step

    def add_buffers(self, rank: Rank, part: LocalOptimizer, saved: dict) -> None:
        """From one optimizer's entry in distrib_optim.pt."""
        self.is_unaligned = COALESCED not in saved
        buffers = list(_buffers(self.checkpoint, rank, part, self.is_unaligned))
        if (found := saved.keys() - {COALESCED}) != set(range(len(buffers))):
            raise RunError(f"A rank has the buffers {list(found)}, where {len(buffers)} were expected.")
        for index, buffer in enumerate(buffers):
            self.buffer_keys[buffer.dtype], flats = next(iter(saved[index].items()))
            if "param" not in flats:
                raise RunError("A buffer has no master weights, by which to check its order.")
            for state, flat in flats.items():
                if state != "numel_unpadded":
                    self._add_flat(MASTER if state == "param" else state, flat, buffer)

    def _add_flat(self, state: str, flat: Tiled, buffer: _Buffer) -> None:
        size = flat.shape[0]
        if size < buffer.numel or (size > buffer.numel and not self.is_unaligned):
            raise RunError(f"A buffer has {size:,} values, where the model's parameters need {buffer.numel:,}.")
        for held, start, weight in buffer.places:
            values = flat.narrow(0, start, weight.numel)
            if state == MASTER:
                _check_master(held, values, weight)
            self.add(state, held, values.reshape(*weight.shape))

    def join(self, hints: Hints) -> dict[str, dict[str, Tiled]]:
        traits = self.checkpoint.traits
        layout = self.checkpoint.layout
        return {state: each.join(traits, layout, not hints.ignore_copies) for state, each in self.states.items()}


def write_buffers(checkpoint: Checkpoint, optimizer: Optimizer, rank: Rank, part: LocalOptimizer) -> dict:
    """The opposite of `StateReader.add_buffers`."""
    saved: dict = {} if optimizer.is_unaligned else {COALESCED: True}
    for index, buffer in enumerate(_buffers(checkpoint, rank, part, optimizer.is_unaligned)):
        # The buffers of 2023 are padded for their number of data-parallel ranks, and load with any more padding.
        multiple = math.lcm(checkpoint.args.get("data_parallel_size") or 1, 1024) if optimizer.is_unaligned else 1
        flats: dict[str, Any] = {}
        for state, tensors in optimizer.tensors.items():
            rows = [held.cut_from(tensors, checkpoint).reshape(weight.numel) for held, _, weight in buffer.places]
            tiles = [Tile((place[1],), row.shape, row.load) for place, row in zip(buffer.places, rows, strict=True)]
            size = buffer.numel + -buffer.numel % multiple
            flats["param" if state == MASTER else state] = Tiled((size,), rows[0].dtype, tuple(tiles))
        if not optimizer.is_unaligned:
            flats["numel_unpadded"] = buffer.numel
        saved[index] = {optimizer.buffer_keys.get(buffer.dtype) or _buffer_key(checkpoint, buffer.dtype): flats}
    return saved


def _bucket_size(checkpoint: Checkpoint) -> float:
    args = checkpoint.args
    if not args.get("overlap_grad_reduce") or args.get("overlap_param_gather_with_optimizer_step"):
        return math.inf
    if args.get("ddp_num_buckets") and any(weight.numel % _ALIGNMENT for weight in checkpoint.weights.values()):
        raise RunError("With ddp_num_buckets, the padding in its buffers cannot be worked out.")
    return args.get("ddp_bucket_size") or _BUCKET_SIZE


def _buffer_key(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    if (checkpoint.common.get("checkpoint_version") or 0) >= 3.1:
        return f"param_{dtype}".replace(".", ":")
    return dtype, torch.float32 if checkpoint.args.get("accumulate_allreduce_grads_in_fp32", True) else dtype


def _check_master(held: Held, flat: Tiled, weight: Tiled) -> None:
    """The proof that the order is right: a master weight rounds to its weight. The first and last rows will do."""
    rows = weight.shape[0] if len(weight.shape) > 1 else 1
    for row in {0, rows - 1}:
        expected = (weight.narrow(0, row, 1) if rows > 1 else weight).load().flatten().float()
        found = flat.narrow(0, row * len(expected), len(expected)).load().float()
        if not torch.allclose(found, expected, rtol=torch.finfo(weight.dtype).eps, atol=1e-7, equal_nan=True):
            raise RunError(f"Where the master copy of {held.name} should be, it has other values.")


def reorder_glu_rows(checkpoint: Checkpoint, optimizer: Optimizer, interleave: bool) -> Optimizer:
    """Megatron saves interleaved GLU weights with all gate rows first, but their optimizer state as it runs: each shard
    has b gate rows, then b up rows, and so on. Only in the weights' order can the state be cut as they are."""
    args = checkpoint.args
    blocks = {"experts": args.get("moe_mlp_glu_interleave_size"), "shared_experts": None}
    if args.get("use_grouped_gemm_for_shared_expert"):
        blocks["shared_experts"] = args.get("moe_shared_expert_glu_interleave_size")
    if not any(blocks.values()):
        return optimizer

    def reordered(name: str, state: Tiled) -> Tiled:
        traits = checkpoint.traits[name]
        match = _GROUPED_FC1.search(traits.spelling)
        if not match or not (block := blocks[match[1]]) or traits.split != Split(0, 2):
            return state
        return _permuted(name, state, checkpoint.layout.shard(name, Rank())[1], block, interleave)

    tensors = optimizer.tensors.items()
    return replace(optimizer, tensors={key: {name: reordered(name, own[name]) for name in own} for key, own in tensors})


def _permuted(name: str, state: Tiled, shards: int, block: int, interleave: bool) -> Tiled:
    """In either order, the whole tensor has the first halves of all shards, and then their second halves."""
    if state.shape[0] % (2 * shards * block):
        raise RunError(f"{name} is {list(state.shape)}, so {shards} shards cannot interleave it in blocks of {block}.")
    within_shard = (2, -1, block) if interleave else (-1, 2, block)

    def load() -> Tensor:
        by_shard = state.load().unflatten(0, (2, shards, -1)).transpose(0, 1).flatten(1, 2)
        by_shard = by_shard.unflatten(1, within_shard).transpose(1, 2).flatten(1, 3)
        return by_shard.unflatten(1, (2, -1)).transpose(0, 1).flatten(0, 2)

    return Tiled.lazy(state.shape, state.dtype, load)
