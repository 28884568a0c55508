"""Across an expert-parallel group, routers must be copies of each other, and experts must never be treated as such."""

import sys
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from moekit.distributed.agreement import from_group, on_device
from moekit.kernels import eager
from moekit.router.recompute import is_recompute
from moekit.torch_internals import ddp_parameters, without_dispatch_modes

_ADVICE = "Leave the experts out of it, or give it only ranks that hold the same experts."
_SAMPLE = 2**12  # elements of each parameter that go into a fingerprint

spread_layers: WeakKeyDictionary[Any, ProcessGroup] = WeakKeyDictionary()  # every layer that has an `ep_group`


def spread_parameters() -> dict[Tensor, ProcessGroup]:
    """Those layers' experts. A mark on a parameter would not survive `to_empty`, a copy or FSDP2."""
    return {
        parameter: group
        for layer, group in spread_layers.items()
        for module in layer.experts.modules()
        for parameter in (*module.parameters(recurse=False), *vars(module).get("_shards", {}).values())
    }


@cache
def watch_for_data_parallelism() -> None:
    def check(owner: nn.Module, name: str, _: object) -> None:
        """DDP adopts its module just before it overwrites the parameters with the first rank's."""
        if isinstance(owner, DistributedDataParallel) and name == "module":
            groups = spread_parameters()
            for group in {groups[each] for each in ddp_parameters(owner) if each in groups}:
                _check_not_across("DistributedDataParallel", owner.process_group, group)

    register_module_module_registration_hook(check)
    register_optimizer_step_pre_hook(_check_zero)


def _check_zero(optimizer: Any, *_: object) -> None:
    """ZeRO's step ends by broadcasting each parameter from the one rank that has updated it."""
    zero = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    if zero is not None and isinstance(optimizer, zero.ZeroRedundancyOptimizer):
        groups = spread_parameters()
        parameters = (each for members in optimizer.param_groups for each in members["params"])
        for group in {groups[each] for each in parameters if each in groups}:
            _check_not_across("ZeroRedundancyOptimizer", optimizer.process_group, group)


@eager.uncompiled
def check_not_replicated(experts: nn.Module, ep_group: ProcessGroup, wrapper: DistributedDataParallel) -> None:
    """For a call of Megatron's layer, which is none of the `spread_layers`, inside torch's DDP."""
    if not set(experts.parameters()).isdisjoint(ddp_parameters(wrapper)):
        _check_not_across("DistributedDataParallel", wrapper.process_group, ep_group)


def _check_not_across(wrapper: str, group: ProcessGroup, ep_group: ProcessGroup) -> None:
    shared = set(dist.get_process_group_ranks(group)) & set(dist.get_process_group_ranks(ep_group))
    if len(shared) > 1:
        raise RuntimeError(
            f"{wrapper} spans ranks {sorted(shared)} of ep_group, whose experts differ. "
            f"It would overwrite them with one rank's. {_ADVICE}"
        )


def check_not_spread(parameter: Tensor | None, num_local_experts: int, peers: frozenset[int]) -> None:
    """FSDP2 and tensor parallelism take a rank's experts for the whole tensor, and cut that up over a mesh."""
    mesh = getattr(parameter, "device_mesh", None)
    if parameter is None or mesh is None or len(parameter) != num_local_experts:
        return
    if len(shared := peers.intersection(mesh.mesh.flatten().tolist())) > 1:
        raise RuntimeError(
            f"A device mesh, such as fully_shard's, spans ranks {sorted(shared)} of ep_group, whose experts differ. "
            f"It would mix them up as parts of one tensor. {_ADVICE}"
        )


class Audit:
    """Compares the ranks' parameters at the first call, which catches any wrapper by what it does.

    Experts may start alike, as upcycled ones do. Then it looks again at calls 2, 4, 8 and so on, until they differ.
    """

    def __init__(self, group: ProcessGroup) -> None:
        self.group = group
        self.is_over = False
        self._calls = 0
        self._common_values: set[tuple] = set()  # that all ranks' experts have had

    @eager.uncompiled
    def __call__(self, copied: dict[str, nn.Module | None], experts: nn.Module) -> None:
        """`copied` are the parts that every rank holds whole, by name."""
        device = next(experts.parameters()).device
        if is_recompute() or eager.is_transformed() or eager.is_capturing(device):
            return
        self._calls += 1
        if self._calls & (self._calls - 1):
            return
        with without_dispatch_modes(), on_device(device):  # this is no part of the model's work
            own = [_fingerprint(part) for part in (*copied.values(), experts)]
            *by_part, of_experts = zip(*from_group(own, self.group), strict=True)
        for name, prints in zip(copied, by_part, strict=True):
            dtypes = {tuple(dtype for dtype, _ in each) for each in prints}  # if those differ, the dispatcher says so
            if self._calls == 1 and len(dtypes) == 1 and len(set(prints)) > 1:
                self._calls = 0  # so that a call after the mending is checked as well
                raise ValueError(
                    f"The ranks of ep_group start with different weights in layer.{name}, of which each needs a copy. "
                    "Build the layer with one torch.manual_seed on all of them, or broadcast those weights."
                )
        self.is_over = len(set(of_experts)) > 1 or not of_experts[0]
        self._common_values.add(of_experts[0])
        if not self.is_over and len(self._common_values) > 2:  # a cast or a load explains one change
            raise RuntimeError(
                "The ranks of ep_group keep getting the same updates for different experts, so a wrapper or an "
                f"all-reduce is treating those as copies. {_ADVICE}"
            )


@torch.no_grad()
def _fingerprint(module: nn.Module | None) -> tuple:
    """It is the same on any device. A parameter that is sharded just now has no part in it."""
    sums = []
    for parameter in module.parameters() if module else ():
        if type(parameter) in (nn.Parameter, Tensor) and not parameter.is_meta:
            values = parameter.flatten()[:: parameter.numel() // _SAMPLE + 1].to("cpu", torch.float64)
            sums.append((str(parameter.dtype), hash(tuple(values.nan_to_num().tolist()))))
    return tuple(sums)
