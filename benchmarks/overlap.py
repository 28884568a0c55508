"""How much `overlap_chunks` hides of a link that takes about as long as the experts, and what it costs on a fast one.

The two nodes are those of nodes.py. It exits with an error if a layer is wrong, or if a figure misses its target.
"""

import argparse
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.nodes import LIMITER, LINK, NODES, launch, link_bytes
from moekit.cli.bench.contenders.ours import MoekitLayer
from moekit.cli.bench.problem import Problem
from moekit.cli.bench.reference import Reference
from moekit.cli.bench.workloads import Workload
from moekit.cli.launcher import join_group
from moekit.cli.machine import this_machine

CHUNKS = (1, 2, 4)
JUDGED = 4
LEAST_HIDDEN = 0.6
MOST_COST = 1.1


def in_turns(steps, rounds):
    """The median seconds of each step, until the slowest rank is done."""
    samples = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            step()  # in training a step follows its like, whose memory it reuses
            dist.barrier()
            start = time.perf_counter()
            step()
            dist.barrier()
            samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in samples.items()}


def experts_alone(layer):
    """A training step of the layer's experts, on the rows that they get from it."""
    experts = layer.module.experts
    calls = []
    with experts.register_forward_pre_hook(lambda _, arguments: calls.append(arguments)):
        layer.fresh_step(training=True)
    rows, ids, weights, num_routes = calls[0]
    rows, weights = (each.detach().requires_grad_() for each in (rows, weights))
    inputs = (rows, weights, *experts.parameters())
    return lambda: torch.autograd.grad(experts(rows, ids, weights, num_routes), inputs, rows.detach())


def work(arguments):
    torch.set_num_threads(1)
    size = NODES * arguments.ranks_per_node
    rank = join_group(arguments.rank, size, "cpu", arguments.store)

    def on_each_node(command):
        if arguments.rank % arguments.ranks_per_node == 0:
            subprocess.run(command.split(), check=True)

    on_each_node(f"tc qdisc delete dev {LINK} root")
    workload = Workload("overlap", arguments.tokens, 1024, 256, 64, 8, arguments.dtype, ep=size)
    problem = Problem(workload, rank)
    reference = Reference(problem)
    layers = {chunks: MoekitLayer(problem, "auto", overlap_chunks=chunks) for chunks in CHUNKS}
    steps = {chunks: partial(layer.fresh_step, True) for chunks, layer in layers.items()}
    for chunks, layer in layers.items():
        if fault := rank.first_reason(layer.check(steps[chunks], True, reference)):
            sys.exit(f"error: with {chunks} chunks, {fault}.")
    fast = in_turns(steps | {"experts": experts_alone(layers[1])}, arguments.rounds)

    before = link_bytes()
    dist.barrier()
    steps[1]()
    dist.barrier()
    megabits = rank.gather((link_bytes() - before) / 2 * 8e-6 / fast["experts"])[0]
    on_each_node(f"tc qdisc add dev {LINK} root {LIMITER.format(megabits)}")
    # gloo does not keep both directions full, so the rate is corrected by what it turns out to add.
    added = in_turns({1: steps[1]}, rounds=3)[1] - fast[1]
    megabits *= rank.gather(added / fast["experts"])[0]
    on_each_node(f"tc qdisc change dev {LINK} root {LIMITER.format(megabits)}")
    slow = in_turns(steps, arguments.rounds)
    dist.destroy_process_group()
    if arguments.rank == 0:
        report(workload, megabits, fast, slow)


def report(workload, megabits, fast, slow):
    link = slow[1] - fast[1]
    cost = {chunks: fast[chunks] / fast[1] for chunks in CHUNKS}
    hidden = {chunks: (slow[1] - slow[chunks]) / min(link, fast["experts"]) for chunks in CHUNKS}
    print(this_machine("cpu").describe(), workload.describe(), sep="\n")
    print(f"The experts take {fast['experts']:.3f} s. A limit of {megabits:.0f} Mbit/s adds {link:.3f} s.\n")
    print("| Chunks | Seconds, no limit | Over one chunk | Seconds, slow link | Hidden |", "|---" * 5 + "|", sep="\n")
    for chunks in CHUNKS:
        print(f"| {chunks} | {fast[chunks]:.3f} | {cost[chunks]:.2f} | {slow[chunks]:.3f} | {hidden[chunks]:.2f} |")
    if hidden[JUDGED] < LEAST_HIDDEN or cost[JUDGED] > MOST_COST:
        sys.exit(f"error: {JUDGED} chunks should hide {LEAST_HIDDEN}, and take at most {MOST_COST} times as long.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048, help="on each rank")
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--ranks-per-node", type=int, default=1, help="each rank should have a core of its own")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--store", type=Path, help=argparse.SUPPRESS)
    parsed = parser.parse_args()
    if parsed.rank is None:
        launch(__spec__.name, parsed.ranks_per_node, megabits=1)
    work(parsed)
