"""`python -m benchmarks.gpu_report.warm_up DEVICE PEER SHARE SHARES PRESET...` fills a peer's cache of kernels.

Left to itself, a peer's tuner takes minutes to compile its candidates. Here each of several processes shows it only a
share of them. Which is fastest is not kept: the benchmark has the peer choose again, with the GPU to itself.
"""

import sys
from dataclasses import replace

import torch

from benchmarks.gpu_report.parts import workloads
from moekit.cli.bench.contenders import choose_contenders
from moekit.cli.bench.contenders.base import Unavailable
from moekit.cli.bench.problem import Problem
from moekit.cli.bench.workloads import Workload
from moekit.cli.launcher import Rank

_TUNERS = ("triton.runtime.autotuner", "quack.autotuner")  # modules. The second is that of SonicMoE's GEMMs


def keep_a_share(tuner_class: type, share: int, shares: int) -> None:
    prune = tuner_class.prune_configs

    def prune_configs(tuner: object, arguments: dict) -> list:
        configs = prune(tuner, arguments)
        return configs[share::shares] or configs[:1]

    tuner_class.prune_configs = prune_configs


def shrunk(workload: Workload, peer: str) -> Workload:
    """A small workload that needs the same kernels. Liger's are compiled for each F, and SonicMoE's are not."""
    width = workload.expert_size if peer == "liger" else 256
    return replace(workload, name=peer, tokens=256, expert_size=width, experts=8, groups=1, kept_groups=1, duty="plain")


def main(device: str, peer: str, share: int, shares: int, presets: list[str]) -> None:
    (contender,) = choose_contenders([peer])
    shapes = dict.fromkeys(shrunk(each, peer) for each in workloads(device) if each.name in presets)
    for number, shape in enumerate(shapes):
        try:
            layer = contender.build(Problem(shape, Rank(torch.device(device))))
        except Unavailable:
            return  # the benchmark will say why
        if number == 0:  # the peer has now imported its tuners
            for module in filter(None, map(sys.modules.get, _TUNERS)):
                keep_a_share(module.Autotuner, share, shares)
        for training in (True, False):
            with torch.set_grad_enabled(training), layer.active(training):
                layer.fresh_step(training)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]), sys.argv[5:])
