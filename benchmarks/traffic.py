"""The bytes that eight expert-parallel ranks send each other in a layer's forward and backward.

Exits with an error if, with top-8 limited to 3 devices, moekit sends more than 0.40 of what stock does.
"""

import tempfile
from typing import Any

import torch
import torch.distributed as dist
from contenders import STOCK, build_layers, check_agreement, describe_machine, megatron_rank
from rich.console import Console
from rich.table import Table
from torch.utils._python_dispatch import TorchDispatchMode

EP, T, H, F, E, K = 8, 512, 1024, 16, 64, 8  # T is per rank. The experts' width does not affect the traffic
LIMITS, MOST_SHARE = (3, None), 0.40


class Wire(TorchDispatchMode):
    """Adds up what this rank's collectives send to other ranks, and refuses any that it cannot count."""

    sent = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        if op.namespace == "c10d":
            group = next(dist.ProcessGroup.unbox(each) for each in args if isinstance(each, torch.ScriptObject))
            if name == "alltoall_base_":
                rows, sizes = args[1], args[4]
                kept = sizes[group.rank()] if sizes else len(rows) // group.size()
                self.sent += rows[kept:].nbytes
            elif name == "_allgather_base_":
                self.sent += args[1].nbytes * (group.size() - 1)
            elif group.size() > 1:
                raise NotImplementedError(f"cannot count {op}")
        return op(*args, **(kwargs or {}))


def run_rank(rank: int, folder: str) -> None:
    torch.set_num_threads(1)
    table, shares = Table("devices per token", "stock MiB", "moekit MiB", "share"), {}
    with megatron_rank(rank, EP, folder) as device:
        for limit in LIMITS:
            shape = {"hidden_size": H, "moe_ffn_hidden_size": F, "num_moe_experts": E, "moe_router_topk": K}
            layers = build_layers(["auto"], torch.bfloat16, **shape, moe_router_topk_limited_devices=limit)
            torch.manual_seed(rank)
            x, dy = (torch.randn(T, 1, H).to(device, torch.bfloat16) for _ in range(2))
            x.requires_grad_()
            sent, results = [], {}
            for name, layer in layers.items():
                with Wire() as wire:
                    y = layer(x)[0]
                    results[name] = torch.cat([y.detach(), *torch.autograd.grad(y, x, dy)])
                check_agreement(name, results[name], results[STOCK])
                sent.append(wire.sent)
            totals = torch.tensor(sent, device=device)
            dist.all_reduce(totals)
            stock, ours = (total / 2**20 for total in totals.tolist())
            shares[limit] = ours / stock
            table.add_row(f"at most {limit}" if limit else "any", f"{stock:.1f}", f"{ours:.1f}", f"{ours / stock:.3f}")
    if rank == 0:
        print(f"EP={EP} T={T} per rank, H={H} E={E} k={K} in bf16 on {describe_machine(device)}")
        Console().print(table)
        if shares[3] > MOST_SHARE:
            raise SystemExit(f"moekit sends over {MOST_SHARE} of stock's bytes")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        method = "spawn" if torch.cuda.is_available() else "fork"  # a fork spares each rank Megatron's import
        torch.multiprocessing.start_processes(run_rank, (scratch,), nprocs=EP, start_method=method)
