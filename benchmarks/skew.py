"""Peak activation memory at EP=8 when every token goes to one rank, with and without `max_rows_per_pass`.

It exits with an error if the bounded peak is more than twice the balanced one, or if a gradient differs from stock's.
"""

import argparse
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import moekit
from moekit.cli.bench import meters
from moekit.cli.bench.contenders.ours import MoekitLayer
from moekit.cli.bench.contenders.stock import Sequential
from moekit.cli.bench.problem import Problem
from moekit.cli.bench.workloads import Workload
from moekit.cli.launcher import join_group
from moekit.cli.machine import choose_device, this_machine
from moekit.kernels.comparison import ROUNDING, compare

EP = 8
MOST = 2


def measure(layer):
    """Rank 0's peak in MiB, without one set of its parameters' gradients; and this rank's results."""
    with layer.active(training=True):
        layer.step(training=True)
        layer.clear_gradients()
        peak = meters.peak_bytes(partial(layer.step, training=True), layer.problem.device)
    router, weight1, weight2 = layer.gradients()
    results = [layer.x.grad, router, torch.stack(list(weight1)), torch.stack(list(weight2))]
    return (peak - sum(each.nbytes for each in results[1:])) / 2**20, results


def compare_loads(rank, tokens, k):
    """A row of the table, and whether it meets the target."""
    problem = Problem(Workload("skew", tokens, 1024, 256, 64, k, ep=EP), rank)
    balanced = MoekitLayer(problem, "auto")
    rows = []
    with balanced.module.experts.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0]))):
        balanced.module(problem.x)
    most_rows = max(rank.gather(rows[0]))
    peaks = [measure(layer)[0] for layer in (Sequential(problem), balanced)]

    problem.router[: problem.workload.local_experts, 0] = 12  # every token's first feature is 1
    bounded = MoekitLayer(problem, "auto", max_rows_per_pass=most_rows)
    (stock, expected), (unbounded, _), (peak, actual) = map(measure, (Sequential(problem), balanced, bounded))
    compare("the gradients", actual, expected, ROUNDING[torch.float32])
    (stats,) = moekit.collect_stats(bounded.module)
    if stats.dropped or stats.tokens_per_expert[problem.workload.local_experts :].any():
        raise RuntimeError("Not every route went to rank 0.")
    cells = [k, most_rows, *(f"{each:,.0f}" for each in (peaks[0], stock, peaks[1], unbounded, peak))]
    return f"| {' | '.join(map(str, cells))} | {peak / peaks[1]:.2f} |", peak <= MOST * peaks[1]


def work(index, device, store, tokens):
    torch.set_num_threads(1)
    rank = join_group(index, EP, device, store)
    lines, verdicts = zip(*(compare_loads(rank, tokens, k) for k in (2, 8)), strict=True)
    dist.destroy_process_group()
    if index == 0:
        print(this_machine(device).describe(), end="\n\n")
        print("| k | N | Stock, balanced | Stock, skewed | moekit, balanced | Skewed | Skewed, in chunks | Ratio |")
        print("|---" * 8 + "|", *lines, sep="\n", flush=True)
        if not all(verdicts):
            sys.exit(f"error: in chunks, the peak is more than {MOST} times the balanced one.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048, help="on each rank")
    # On a CPU the peak is the resident set, so a freed tensor has to go back to the system at once.
    os.environ.update(MALLOC_MMAP_THRESHOLD_="65536", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ["PYTHONWARNINGS"] = "ignore"
    with tempfile.TemporaryDirectory() as folder:
        arguments = choose_device("auto", EP), Path(folder) / "store", parser.parse_args().tokens
        try:
            torch.multiprocessing.spawn(work, arguments, nprocs=EP)
        except torch.multiprocessing.ProcessExitedException:
            sys.exit(1)
