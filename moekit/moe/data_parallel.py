"""Catching torch's `DistributedDataParallel` as it treats different ranks' experts as copies of one."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def check_not_replicated(experts: nn.Module, ep_group: dist.ProcessGroup | None) -> None:
    if ep_group is None or torch.compiler.is_compiling():
        return
    wrapper = DistributedDataParallel._get_active_ddp_module()
    if wrapper is None or set(experts.parameters()).isdisjoint(wrapper._module_parameters):
        return
    replicas, peers = (set(dist.get_process_group_ranks(each)) for each in (wrapper.process_group, ep_group))
    if len(replicas & peers) > 1:
        raise RuntimeError(
            f"DistributedDataParallel spans ranks {sorted(replicas & peers)} of ep_group, whose experts differ. It "
            "overwrites them with the first rank's and averages their gradients. Leave the experts out of it."
        )
