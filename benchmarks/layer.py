"""What one layer holds for backward, and how long it takes, beside stock Megatron's.

Exits with an error if moekit misses a target: at most 23 MiB in bf16, and less time than stock.
"""

import argparse
import gc
import statistics
import tempfile
import time
from typing import Any

import torch
from contenders import STOCK, build_layers, check_agreement, describe_machine, megatron_rank
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

T, H, F, E, K = 2048, 1024, 256, 64, 8
MOST_MIB, LEAST_ROUNDS = 23, 3
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


class StorageWatch(TorchDispatchMode):
    """Notes the storage of every op's result, so it also sees what a layer keeps outside autograd."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[StorageWeakRef, int] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor):
                self.sizes[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        return result


def held_and_results(layer: nn.Module, x: Tensor, dy: Tensor) -> tuple[float, list[Tensor]]:
    """The MiB that are alive after forward, counting the input but not the parameters or the output."""
    with StorageWatch() as watch:
        y = layer(x.clone())[0]
    gc.collect()
    others = {StorageWeakRef(tensor.untyped_storage()) for tensor in (y, *layer.parameters())}
    held = sum(size for storage, size in watch.sizes.items() if not storage.expired() and storage not in others)
    dx, *grads = torch.autograd.grad(y, [x, *layer.parameters()], dy)
    return held / 2**20, [y.detach(), dx, grads[0], torch.cat([grad.flatten() for grad in grads[1:]])]


def seconds(layer: nn.Module, x: Tensor, dy: Tensor) -> tuple[float, float]:
    """For forward, and for forward with backward."""

    def now() -> float:
        torch.cuda.synchronize()
        return time.perf_counter()

    layer.zero_grad()
    start = now()
    y = layer(x)[0]
    middle = now()
    y.backward(dy)
    return middle - start, now() - start


def measure(dtype: str, duration: float, device: torch.device, table: Table) -> list[str]:
    """Add a row per contender, and return the targets that moekit's default back end misses."""
    backends = ["grouped_mm"] if device.type == "cuda" else ["cpu", "grouped_mm"]
    layers = build_layers(
        backends, DTYPES[dtype], hidden_size=H, moe_ffn_hidden_size=F, num_moe_experts=E, moe_router_topk=K
    )
    x, dy = (torch.randn(T, 1, H).to(device, DTYPES[dtype]) for _ in range(2))
    x.requires_grad_()

    held, expected = {}, None
    for name, layer in layers.items():  # this is the warm-up too
        held[name], results = held_and_results(layer, x, dy)
        expected = expected or results
        for actual, stock in zip(results, expected, strict=True):
            check_agreement(name, actual, stock)
    rounds, start = [], time.monotonic()
    while len(rounds) < LEAST_ROUNDS or time.monotonic() < start + duration:
        rounds.append({name: seconds(layer, x, dy) for name, layer in layers.items()})
    forward, both = ({name: statistics.median(each[name][i] for each in rounds) for name in layers} for i in (0, 1))
    for name in layers:
        times = f"{1000 * forward[name]:,.1f}", f"{1000 * both[name]:,.1f}", f"{both[STOCK] / both[name]:.2f}×"
        table.add_row(dtype, name, f"{held[name]:.1f}", *times)

    default = f"moekit {backends[0]}"
    misses = [f"{default} is not ahead of stock in {dtype}"] if both[default] >= both[STOCK] else []
    return misses + ([f"{default} holds over {MOST_MIB} MiB"] if dtype == "bf16" and held[default] > MOST_MIB else [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=DTYPES, action="append", help="default: both")
    parser.add_argument("--seconds", type=float, default=60, help="the least time to spend on timing each dtype")
    options = parser.parse_args()

    table = Table("dtype", "layer", "held MiB", "forward ms", "with backward ms", "speed-up")
    with tempfile.TemporaryDirectory() as folder, megatron_rank(0, 1, folder) as device:
        print(f"T={T} H={H} F={F} E={E} k={K} on {describe_machine(device)}", flush=True)
        misses = [miss for dtype in options.dtype or DTYPES for miss in measure(dtype, options.seconds, device, table)]
    Console(width=100).print(table)
    raise SystemExit("; ".join(misses) or None)


if __name__ == "__main__":
    main()
