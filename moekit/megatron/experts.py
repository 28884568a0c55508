"""moekit's experts with Megatron's parameters: a tensor per expert, with stock's names, order and attributes.

Stacked parameters would load Megatron's default optimizer checkpoints scrambled and without an error,
put weight decay on the biases, and break every tool that maps weights by name.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import experts as stock
from megatron.core.transformer.utils import (
    ensure_metadata_has_dp_cp_group,
    make_sharded_tensors_for_checkpoint,
)
from torch import Tensor, nn

from moekit.kernels.op import Backlog
from moekit.kernels.operands import ExpertWeights
from moekit.megatron.compat import split_gate_and_up
from moekit.moe import experts

_LINEARS = ("linear_fc1", "linear_fc2")
# The dimension of each parameter that expert tensor parallelism splits. The second bias stays whole.
_SPLIT_DIMS = {"linear_fc1": {"weight": 0, "bias": 0}, "linear_fc2": {"weight": 1}}


class Linears(nn.Module):
    """Owns `weight{suffix}` and `bias{suffix}` for each suffix, and computes nothing.

    Calling it returns the parameters. They must be read that way, because with `overlap_param_gather`
    Megatron waits for fresh values in a hook on their owner's call.
    """

    def __init__(
        self, suffixes: list[str], shape: tuple[int, int], bias: bool, new: Callable[..., nn.Parameter], split: int
    ) -> None:
        super().__init__()
        self.suffixes = suffixes
        self._names = [(f"weight{suffix}", f"bias{suffix}") for suffix in suffixes]
        # Megatron-FSDP reads these two from the module.
        self.tensor_model_parallel = True
        self.partition_dim = split
        for suffix in suffixes:
            self.register_parameter(f"weight{suffix}", new(*shape))
            self.register_parameter(f"bias{suffix}", new(shape[0]) if bias else None)

    def forward(self) -> list[tuple[Tensor, Tensor | None]]:
        own: dict[str, Any] = self._parameters  # much quicker than a module's `getattr`
        try:
            return [(own[weight], own[bias]) for weight, bias in self._names]
        except KeyError:  # a parametrization or a pruning has taken one's place
            return [(getattr(self, weight), getattr(self, bias)) for weight, bias in self._names]

    # Stock's linear layers have an `_extra_state` entry for FP8 scales, and fail to load without one.

    def get_extra_state(self) -> None:
        return None

    def set_extra_state(self, state: object) -> None:
        pass

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for suffix in self.suffixes[1:]:  # a distributed checkpoint has one per expert
            state_dict.pop(f"{prefix}_extra_state{suffix}", None)
        state_dict.setdefault(f"{prefix}_extra_state")
        super()._load_from_state_dict(state_dict, prefix, *args)


class Place(NamedTuple):
    """Where the parameters of one expert's first or second linear layer are."""

    expert: int  # within this rank
    linear: str  # one of _LINEARS
    path: str  # of their owner
    suffix: str


class MegatronExperts(experts.Experts):
    """Laid out as stock's `SequentialMLP`: `local_experts.{i}.linear_fc1.weight`."""

    config: TransformerConfig

    def __init__(self, config: TransformerConfig, groups: ProcessGroupCollection, **options: Any) -> None:
        ep = groups.ep
        tp = groups.expt_tp
        super().__init__(config, ep_rank=ep.rank(), ep_size=ep.size(), tp_rank=tp.rank(), tp_size=tp.size(), **options)
        self.groups = groups
        self._unfinished = Backlog()
        for place in self._places():
            for kind, parameter in self._parameters_at(place).items():
                vars(parameter).update(self._attributes(place.linear, kind))

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, num_routes: int | None = None) -> Any:
        """As the core's experts, or as stock's: rows sorted by expert, a count per expert and a weight per row."""
        compute = super().forward
        if ids.ndim == 2:
            return compute(x, ids, weights, num_routes)
        ends = ids.to(x.device, non_blocking=True).cumsum(0)
        experts_of_rows = torch.searchsorted(ends, torch.arange(len(x), device=x.device), right=True)
        experts_of_rows.masked_fill_(experts_of_rows == len(ends), -1)  # a fixed-size buffer's spare rows
        return compute(x, experts_of_rows[:, None], weights.reshape(-1, 1)), None

    @contextmanager
    def delaying(self) -> Iterator[None]:
        """Calls made in this context leave their weights' gradients to `backward_dw`."""
        self._backlog = self._unfinished
        try:
            yield
        finally:
            self._backlog = None

    def backward_dw(self) -> None:
        """Finish the oldest backward pass that left its weights' gradients."""
        if self._unfinished:
            self._unfinished.popleft()()

    def _create_parameters(
        self, shape1: tuple[int, int], shape2: tuple[int, int], new: Callable[..., nn.Parameter]
    ) -> None:
        self.local_experts = nn.ModuleList(
            nn.ModuleDict(self._linears([""], (shape1, shape2), new)) for _ in range(self.num_local_experts)
        )

    def _owners(self) -> Iterable[Any]:
        """Mappings from each name in `_LINEARS` to its module, in the experts' order."""
        return self.local_experts

    def _places(self) -> Iterator[Place]:
        for expert in range(self.num_local_experts):
            for linear in _LINEARS:
                yield Place(expert, linear, f"local_experts.{expert}.{linear}", "")

    def _linears(self, suffixes: list[str], shapes: tuple, new: Callable[..., nn.Parameter]) -> dict[str, Linears]:
        bias = self.config.add_bias_linear
        return {
            name: Linears(suffixes, shape, bias, new, _SPLIT_DIMS[name]["weight"])
            for name, shape in zip(_LINEARS, shapes, strict=True)
        }

    def _read_parameters(self) -> ExpertWeights:
        first: list[tuple] = []  # a weight and a bias for each expert
        second: list[tuple] = []
        for owners in self._owners():
            first += owners["linear_fc1"]()
            second += owners["linear_fc2"]()
        weight1, bias1 = zip(*first, strict=True)
        weight2, bias2 = zip(*second, strict=True)
        return ExpertWeights(weight1, weight2) if bias1[0] is None else ExpertWeights(weight1, weight2, bias1, bias2)

    def _parameters_at(self, place: Place) -> dict[str, Tensor]:
        owner = self.get_submodule(place.path)
        found = {kind: getattr(owner, kind + place.suffix) for kind in ("weight", "bias")}
        return {kind: parameter for kind, parameter in found.items() if parameter is not None}

    def _attributes(self, linear: str, kind: str) -> dict[str, object]:
        """What Megatron's DDP, optimizer and checkpoints read from a parameter."""
        groups = self.groups
        # False puts the gradient in the buffer that is reduced only among ranks with the same experts.
        attributes: dict[str, object] = {
            "allreduce": groups.ep.size() == 1 and groups.expt_tp.size() == groups.tp.size()
        }
        if kind not in _SPLIT_DIMS[linear]:
            return attributes | {"sequence_parallel": self.config.sequence_parallel}
        return attributes | {
            "tensor_model_parallel": True,
            "partition_dim": _SPLIT_DIMS[linear][kind],
            "partition_stride": 2 if linear == "linear_fc1" and self.config.gated_linear_unit else 1,
        }

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple = (), metadata: dict | None = None
    ) -> dict[str, Any]:
        """Stock's distributed checkpoint, in which each expert is a slice of `experts.linear_fc1.weight`."""
        settings = ensure_metadata_has_dp_cp_group(metadata)
        singleton = settings.get("singleton_local_shards", False)
        tp_group = self.groups.expt_tp
        dp_group = settings["dp_cp_group"]
        state = {}
        for place in self._places():
            expert = self.placement.local_experts[place.expert]
            if singleton:
                stored = f"{prefix}experts.{expert}.{place.linear}."
                offsets = sharded_offsets
            else:
                stored = f"{prefix}experts.{place.linear}."
                offsets = (*sharded_offsets, (len(sharded_offsets), expert, self.config.num_moe_experts))
            entries = {**self._parameters_at(place), "_extra_state": None}
            shards = make_sharded_tensors_for_checkpoint(
                entries, stored, _SPLIT_DIMS[place.linear], offsets, tp_group=tp_group, dp_cp_group=dp_group
            )
            for kind in entries:
                shard = shards[stored + kind]
                suffix = place.suffix
                shard.replica_id = (*shard.replica_id[:2], self.groups.expt_dp.rank())
                if kind == "_extra_state":
                    suffix = suffix if place.expert else ""
                elif place.linear == "linear_fc1" and self.config.gated_linear_unit:
                    shard = split_gate_and_up(shard, offsets, singleton, tp_group, dp_group)
                state[f"{prefix}{place.path}.{kind}{suffix}"] = shard
        return state


# Each class also descends from the one whose parameters it has, and takes nothing from it but its type.
# Megatron-FSDP knows experts by that, and would otherwise average different experts as copies of one.


class SequentialMLP(MegatronExperts, experts.SequentialMLP, stock.SequentialMLP):
    """The reference loop, with the parameters of stock's `SequentialMLP`."""


class GroupedMLP(MegatronExperts, experts.GroupedMLP, stock.SequentialMLP):
    """The fused experts, with the parameters of stock's `SequentialMLP`."""


class TEGroupedMLP(MegatronExperts, experts.GroupedMLP, stock.TEGroupedMLP):
    """The fused experts, with the parameters of stock's `TEGroupedMLP`: `linear_fc1.weight{i}`."""

    def _create_parameters(
        self, shape1: tuple[int, int], shape2: tuple[int, int], new: Callable[..., nn.Parameter]
    ) -> None:
        suffixes = [str(expert) for expert in range(self.num_local_experts)]
        for name, linears in self._linears(suffixes, (shape1, shape2), new).items():
            self.add_module(name, linears)

    def _owners(self) -> Iterable[Any]:
        return [self._modules]

    def _places(self) -> Iterator[Place]:
        for linear in _LINEARS:
            for expert in range(self.num_local_experts):
                yield Place(expert, linear, linear, str(expert))

    def _attributes(self, linear: str, kind: str) -> dict[str, object]:
        attributes = super()._attributes(linear, kind)
        return attributes | {"partition_stride": 1} if "partition_stride" in attributes else attributes
