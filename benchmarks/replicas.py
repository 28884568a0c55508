"""The busiest rank's compute and peak memory, with and without `max_rank_load`.

First every token goes to one of 4 ranks. Then the routes are those of a real model, which it downloads (2.7 GB).
A rank's compute is its time inside the experts' op, forward and backward. On a CPU that is its thread's own time, so
ranks that share a core do not count each other's.
It exits with an error if replicas change a result, or leave a rank with more than 1.3 times the mean compute.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F

import moekit
from moekit.cli.bench import meters
from moekit.cli.launcher import join_group
from moekit.cli.machine import choose_device, this_machine
from moekit.kernels.comparison import ROUNDING, compare
from moekit.kernels.experts import op

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
HIDDEN, WIDTH, EXPERTS, K = 1024, 512, 32, 8  # that model's
MAX_RANK_LOAD = 1.1
MOST = 1.3
STEPS = 3


def record_routes(tokens):
    """[layers, tokens, k], on the text of Python's own help topics."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = "\n".join(topics[name] for name in sorted(topics))[: 16 * tokens]
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[0, :tokens].view(8, -1)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).model
    with torch.no_grad(), moekit.record_routing(model) as recorded:
        model(ids)
    return torch.stack([each.reshape(tokens, K).long() for each in recorded.values()])


def unevenness(routes, ep):
    """The busiest rank's routes as a multiple of the mean."""
    loads = (routes.flatten() // (EXPERTS // ep)).bincount(minlength=ep)
    return float(loads.max() / loads.float().mean())


class Stopwatch:
    def __init__(self, rank):
        self.rank = rank
        self.seconds = 0.0
        self._clock = time.perf_counter if rank.device.type == "cuda" else time.thread_time

    def around(self, function):
        def timed(*args):
            self.rank.finish_work()
            start = self._clock()
            result = function(*args)
            self.rank.finish_work()
            self.seconds += self._clock() - start
            return result

        return timed


def measure(rank, ids, max_rank_load):
    """The highest compute over the mean, the highest peak in MiB, the MiB sent by all, and this rank's results."""
    torch.manual_seed(0)
    shape = {"hidden_size": HIDDEN, "moe_ffn_hidden_size": WIDTH, "num_moe_experts": EXPERTS, "moe_router_topk": K}
    swiglu = {"gated_linear_unit": True, "activation_func": F.silu, "add_bias_linear": False}
    layer = moekit.MoELayer(moekit.MoEConfig(**shape, **swiglu, max_rank_load=max_rank_load), rank.group).to(
        rank.device
    )
    torch.manual_seed(rank.index)
    x, dy = torch.randn(2, len(ids), HIDDEN, device=rank.device)

    def step():
        return torch.autograd.grad(layer(x.requires_grad_(), expert_ids=ids), [x, *layer.parameters()], dy)

    results = step()
    sent = sum(rank.gather(moekit.collect_stats(layer)[0].bytes_sent))
    times = []
    for _ in range(STEPS):
        watch = Stopwatch(rank)
        with patch.multiple(op, forward=watch.around(op.forward), backward=watch.around(op.backward)):
            step()
        times.append(watch.seconds)
    compute = rank.gather(statistics.median(times))
    peak = meters.peak_bytes(step, rank.device) - sum(each.nbytes for each in results)
    return max(compute) / statistics.mean(compute), max(rank.gather(peak)) / 2**20, sent / 2**20, results


def work(index, ep, device, store, cases):
    torch.set_num_threads(1)
    rank = join_group(index, ep, device, store)
    worst = 0
    for name, routes in cases.items():
        ids = routes.chunk(ep)[index].to(rank.device)
        (*plain, expected), (*replicated, actual) = (measure(rank, ids, load) for load in (None, MAX_RANK_LOAD))
        compare("the gradients", actual, expected, ROUNDING[torch.float32])
        worst = max(worst, replicated[0])
        cells = [f"{a:.{digits}f} → {b:.{digits}f}" for a, b, digits in zip(plain, replicated, (2, 0, 0), strict=True)]
        if index == 0:
            print(f"| {name} | {ep} | {len(ids)} | {unevenness(routes, ep):.2f} | {' | '.join(cells)} |", flush=True)
    dist.destroy_process_group()
    if index == 0 and worst > MOST:
        sys.exit(f"error: with replicas, a rank has more than {MOST} times the mean compute.")


def run(ep, cases):
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.spawn(work, (ep, choose_device("auto", ep), Path(folder) / "store", cases), nprocs=ep)
        except torch.multiprocessing.ProcessExitedException:
            return False
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048, help="on each of 4 ranks. The model routes twice as many")
    tokens = parser.parse_args().tokens
    by_layer = record_routes(2 * tokens)
    order = sorted(range(len(by_layer)), key=lambda layer: unevenness(by_layer[layer], 8))
    median, worst = order[len(order) // 2], order[-1]

    # On a CPU the peak is the resident set, so a freed tensor has to go back to the system at once.
    os.environ.update(MALLOC_MMAP_THRESHOLD_="65536", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ["PYTHONWARNINGS"] = "ignore"
    print(this_machine(choose_device("auto", 8)).describe(), end="\n\n")
    print("| Routes | Ranks | T | Busiest rank's routes | Its compute | Peak MiB | MiB sent |")
    print("|---" * 7 + "|", flush=True)
    skewed = run(4, {"All to one rank": torch.arange(K).repeat(4 * tokens, 1)})
    real = run(8, {"Granite, median layer": by_layer[median], "Granite, worst layer": by_layer[worst]})
    sys.exit(not (skewed and real))
