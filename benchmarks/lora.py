"""A LoRA step on all experts of a fine-grained layer: `add_lora` beside plain wrappers on stock Megatron's linears.

It exits with an error if `add_lora` is less than 1.3 times as fast, or if a gradient differs from the wrappers'.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F

from moekit.cli.bench.contenders.stock import Sequential, Swapped
from moekit.cli.bench.problem import Problem
from moekit.cli.bench.workloads import Workload
from moekit.cli.launcher import join_group
from moekit.cli.machine import choose_device, this_machine
from moekit.kernels.comparison import ROUNDING, compare
from moekit.megatron import add_lora

LEAST = 1.3


class Wrapper(torch.nn.Module):
    def __init__(self, base, a, b):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.a = torch.nn.Parameter(a.detach().clone())
        self.b = torch.nn.Parameter(b.detach().clone())

    def forward(self, x):
        y, bias = self.base(x)
        return y + F.linear(F.linear(x, self.a), self.b), bias


def wrap(layer, lora):
    for index, expert in enumerate(layer.module.experts.local_experts):
        expert.linear_fc1 = Wrapper(expert.linear_fc1, lora.fc1_a[index], lora.fc1_b[index].flatten(0, 1))
        expert.linear_fc2 = Wrapper(expert.linear_fc2, lora.fc2_a[index], lora.fc2_b[index])
    return layer


def seconds_of_a_step(layer):
    device = layer.problem.device
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    with layer.active(training=True):
        layer.clear_gradients()
        wait()
        start = time.perf_counter()
        layer.step(training=True)
        wait()
        return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank", type=int, default=16, help="of the adapters")
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--turns", type=int, default=15)
    options = parser.parse_args()
    device = choose_device("auto", 1)
    with tempfile.TemporaryDirectory() as folder:
        rank = join_group(0, 1, device, Path(folder, "store"))
        problem = Problem(Workload("lora", 2048, 512, 256, 64, 8, options.dtype), rank)
        ours = Swapped(problem)
        add_lora(ours.module, options.rank)
        lora = ours.module.experts.lora
        for parameter in (lora.fc1_b, lora.fc2_b):
            torch.nn.init.normal_(parameter, std=0.02)
        layers = {
            "Stock with wrappers": wrap(Sequential(problem), lora),
            "moekit with wrappers": wrap(Swapped(problem), lora),
            "moekit with add_lora": ours,
        }
        turns = [[seconds_of_a_step(layer) for layer in layers.values()] for _ in range(2 + options.turns)][2:]
        dist.destroy_process_group()

    wrapped = layers["Stock with wrappers"].module.experts.local_experts
    for name, parameter in lora.named_parameters():
        expected = torch.stack([getattr(getattr(each, f"linear_{name[:3]}"), name[-1]).grad for each in wrapped])
        compare(name, parameter.grad, expected.view_as(parameter), ROUNDING[problem.dtype])
    medians = list(map(statistics.median, zip(*turns, strict=True)))
    print(this_machine(device).describe(), end="\n\n")
    print("| Layer | Forward and backward, ms | Speed-up |\n|---|---|---|")
    for name, median in zip(layers, medians, strict=True):
        print(f"| {name} | {median * 1e3:.0f} | {medians[0] / median:.2f} |")
    if medians[0] / medians[-1] < LEAST:
        sys.exit(f"error: add_lora is less than {LEAST} times as fast as stock with wrappers.")


if __name__ == "__main__":
    main()
