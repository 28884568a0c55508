"""Two nodes of four ranks on one machine: two network namespaces, joined by a link with a limited rate.

It needs root, `ip` and `tc`. The bytes are the link's own counters, with every header and acknowledgement.
It exits with an error if a layer is wrong, or if a figure misses its target.
"""

import argparse
import dataclasses
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from moekit.cli.bench.contenders.base import Layer, router_and_expert_fields
from moekit.cli.bench.contenders.ours import MoekitLayer
from moekit.cli.bench.contenders.stock import Sequential
from moekit.cli.bench.problem import Problem
from moekit.cli.bench.reference import Reference
from moekit.cli.bench.workloads import Workload
from moekit.cli.launcher import join_group
from moekit.cli.machine import this_machine

NODES = 2
RANKS_PER_NODE = 4
LINK = "link0"
LIMITER = "tbf rate {:.0f}mbit burst 128kb limit 64mb"
STEPS = 3
# The options, the most bytes as a share of stock's, and the least speed-up.
CONTENDERS = {
    "moekit": ({}, 0.28, 2.5),
    "moekit, one level": ({"ranks_per_node": None}, 1, 0),
    "moekit, FP8": ({"dispatch_dtype": "fp8"}, 0.22, 2.5),
}
WITH_EXPERT_TP = {"moekit": ({}, 0.3, 2.5)}
SLICES = 2


class Sliced(Layer):
    """Megatron's layer under expert tensor parallelism: stock's, or with `options` moekit's. Its output is checked."""

    def __init__(self, problem, options=None):
        from megatron.core import parallel_state
        from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
        from megatron.core.transformer import TransformerConfig

        from moekit.megatron import cpu_host, swap_moe

        super().__init__(problem)
        self._host = cpu_host
        sizes = {"expert_model_parallel_size": problem.workload.ep // SLICES, "expert_tensor_parallel_size": SLICES}
        fields = {"num_layers": 1, "num_attention_heads": 1, "bf16": True, "moe_token_dispatcher_type": "alltoall"}
        spec = get_moe_module_spec(False, problem.workload.experts, False)
        with cpu_host():
            parallel_state.destroy_model_parallel()
            parallel_state.initialize_model_parallel(**sizes, create_gloo_process_groups=False)
            config = TransformerConfig(**router_and_expert_fields(problem), **fields, **sizes)
            self.module = (spec if options is None else swap_moe(spec, **options))(config=config, layer_number=1)
        self.module.router.weight.data = problem.router
        own = problem.rank.index % SLICES
        for index, expert in zip(self.module.local_expert_indices, self.module.experts.local_experts, strict=True):
            weight1, weight2 = problem.draw_expert(index)
            expert.linear_fc1.weight.data = torch.cat(weight1.chunk(2 * SLICES)[own::SLICES])
            expert.linear_fc2.weight.data = weight2.chunk(SLICES, dim=1)[own].contiguous()

    def forward(self, x):
        return self.module(x.unsqueeze(1))[0].squeeze(1)

    def active(self, training):
        return self._host()

    def gradients(self):
        raise NotImplementedError

    def check(self, step, training, reference):
        return reference.fault_in_inference(step())


@contextmanager
def two_nodes(megabits):
    """Yields the namespaces' names. Nothing joins them to the machine's own network."""

    def run(command):
        subprocess.run(command.split(), check=True)

    names = [f"moekit-{os.getpid()}-{node}" for node in range(NODES)]
    with ExitStack() as stack:
        for name in names:
            run(f"ip netns add {name}")
            stack.callback(run, f"ip netns delete {name}")
        run(f"ip link add {LINK} netns {names[0]} type veth peer name {LINK} netns {names[1]}")
        for node, name in enumerate(names):
            run(f"ip -n {name} address add 10.0.0.{node + 1}/24 dev {LINK}")
            run(f"ip -n {name} link set {LINK} up")
            run(f"ip -n {name} link set lo up")
            run(f"tc -n {name} qdisc add dev {LINK} root {LIMITER.format(megabits)}")
        yield names


def link_bytes():
    """In both directions. Ranks of one node talk over its loopback, which this leaves out."""
    return sum(int(Path(f"/sys/class/net/{LINK}/statistics/{way}_bytes").read_text()) for way in ("rx", "tx"))


def measure(layer, rank, reference):
    """The median bytes and seconds of a training step."""
    samples = []
    with layer.active(training=True):
        if fault := rank.first_reason(layer.check(partial(layer.fresh_step, True), True, reference)):
            sys.exit(f"error: {fault}.")
        for _ in range(STEPS):
            dist.barrier()
            before, start = link_bytes(), time.perf_counter()
            layer.fresh_step(training=True)
            dist.barrier()
            samples.append((link_bytes() - before, time.perf_counter() - start))
    return [statistics.median(each) for each in zip(*samples, strict=True)]


def work(arguments):
    torch.set_num_threads(1)
    rank = join_group(arguments.rank, NODES * RANKS_PER_NODE, "cpu", arguments.store)
    workload = Workload("nodes", arguments.tokens, 1024, 16, 64, 8, "bf16", ep=NODES * RANKS_PER_NODE)
    problem = Problem(dataclasses.replace(workload, dispatch={"dispatch_dtype": "fp8"}), rank)  # rows that FP8 holds
    problem.workload = workload
    reference = Reference(problem)
    lines = []
    missed = []
    for layout, stock, ours, contenders in (
        ("", Sequential, lambda problem, options: MoekitLayer(problem, "auto", **options), CONTENDERS),
        (", expert TP", Sliced, Sliced, WITH_EXPERT_TP),
    ):
        stock_bytes, stock_seconds = measure(stock(problem), rank, reference)
        lines.append(f"| Stock Megatron{layout} | {stock_bytes / 2**20:.1f} | 1 | {stock_seconds:.2f} | 1 |")
        for name, (options, most_bytes, least_speed_up) in contenders.items():
            sent, seconds = measure(ours(problem, options), rank, reference)
            share, speed_up = sent / stock_bytes, stock_seconds / seconds
            lines.append(f"| {name}{layout} | {sent / 2**20:.1f} | {share:.3f} | {seconds:.2f} | {speed_up:.2f} |")
            missed += [name + layout] * (share > most_bytes or speed_up < least_speed_up)
    dist.destroy_process_group()
    if arguments.rank == 0:
        print(this_machine("cpu").describe(), f"{workload.describe()}, {arguments.megabits} Mbit/s", "", sep="\n")
        print("| Layer | MiB on the link | Of stock's | Seconds | Speed-up |", "|---" * 5 + "|", *lines, sep="\n")
        if missed:
            sys.exit(f"error: missed the target: {'; '.join(missed)}.")


def launch(module, ranks_per_node, megabits):
    """Run `module` with this command's arguments on each rank."""
    if os.geteuid() or not (shutil.which("ip") and shutil.which("tc")):
        sys.exit("error: network namespaces need root, and iproute2's ip and tc.")
    with two_nodes(megabits) as names, tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        processes = []
        for rank in range(NODES * ranks_per_node):
            node = rank // ranks_per_node
            command = [sys.executable, "-m", module, *sys.argv[1:], f"--rank={rank}", f"--store={folder}/store"]
            settings = {"GLOO_SOCKET_IFNAME": LINK, "GROUP_RANK": str(node), "CUDA_VISIBLE_DEVICES": ""}
            environment = os.environ | settings | {"PYTHONWARNINGS": "ignore"}
            processes.append(subprocess.Popen(["ip", "netns", "exec", names[node], *command], env=environment))
            stack.callback(processes[-1].kill)
        while None in (codes := [each.poll() for each in processes]) and not any(codes):
            time.sleep(0.5)
    sys.exit(any(codes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=256, help="on each rank")
    parser.add_argument("--megabits", type=int, default=25, help="a second, in each direction")
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--store", type=Path, help=argparse.SUPPRESS)
    parsed = parser.parse_args()
    if parsed.rank is None:
        launch(__spec__.name, RANKS_PER_NODE, parsed.megabits)
    work(parsed)
