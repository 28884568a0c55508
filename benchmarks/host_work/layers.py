"""Steps of Megatron's layer on the stand-in: `python -m benchmarks.host_work.layers count|time|calls FILE`.

`count` prints each layout's events as JSON, and writes the FILE that the other two need.
`time` reads a layout's name at a time, and answers each with a line of timings.
`calls` prints the Python calls of each layout's step as JSON.
"""

import json
import pickle
import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.host_work import kernels, stand_in
from benchmarks.host_work.calls import count_calls
from benchmarks.host_work.stand_in import clock, events

TOKENS = 16
WIDTH = 16
STEPS_PER_TURN = 10


class Layout(NamedTuple):
    ep: int
    experts: str = "TEGroupedMLP"
    router_dtype: str | None = None


LAYOUTS = {
    "EP=1": Layout(1),
    "EP=1, a module per expert": Layout(1, experts="GroupedMLP"),
    "EP=1, fp32 router": Layout(1, router_dtype="fp32"),
    "EP=8": Layout(8),
    "EP=8, fp32 router": Layout(8, router_dtype="fp32"),
}


def build(layout: Layout) -> torch.nn.Module:
    """Top-8 of 128 experts in bf16, with the balance loss, and with gradients that are added to `main_grad`."""
    from megatron.core import parallel_state
    from megatron.core.transformer import TransformerConfig

    from benchmarks.host_work.grouped_linear import grouped_experts
    from moekit.megatron import MoELayer
    from moekit.megatron.submodules import MoESubmodules

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(expert_model_parallel_size=layout.ep, create_gloo_process_groups=False)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=WIDTH,
        num_attention_heads=1,
        num_moe_experts=128,
        moe_router_topk=8,
        moe_ffn_hidden_size=WIDTH,
        moe_aux_loss_coeff=0.01,
        moe_router_dtype=layout.router_dtype,
        moe_token_dispatcher_type="alltoall",
        expert_model_parallel_size=layout.ep,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        gradient_accumulation_fusion=True,
        params_dtype=torch.bfloat16,
        use_cpu_initialization=True,
    )
    torch.manual_seed(0)
    experts = getattr(import_module("moekit.megatron.experts"), layout.experts)
    replaced = grouped_experts() if layout.experts == "TEGroupedMLP" else None
    layer = MoELayer(config, MoESubmodules(experts=experts, replaced=replaced), layer_number=1)
    for parameter in layer.experts.parameters():
        parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)
        parameter.grad_added_to_main_grad = False
    return layer


def stepper(layer: torch.nn.Module) -> Callable[[], dict[str, float]]:
    x = torch.randn(TOKENS, 1, WIDTH, dtype=torch.bfloat16, requires_grad=True)
    dy = torch.randn_like(x)
    leaves = [x, *layer.parameters()]

    def step() -> dict[str, float]:
        """Returns seconds."""
        for leaf in leaves:
            leaf.grad = None  # as Megatron's DDP does
        events.clear()
        clock.marks.clear()
        start = clock.now()
        layer(x)[0].backward(dy)
        marks = clock.marks
        after_sync = {"after_sync": marks["gemm"] - marks["sync"]} if {"gemm", "sync"} <= marks.keys() else {}
        return {"step": clock.now() - start, **after_sync}

    return step


def prepare() -> dict[str, Callable[[], dict[str, float]]]:
    from moekit.kernels import backends
    from moekit.kernels.experts.triton import tiles, weight_gradient
    from moekit.megatron import cpu_host

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    with cpu_host():
        steps = {name: stepper(build(layout)) for name, layout in LAYOUTS.items()}
    backends.on_gpu = lambda device: True
    backends.why_no_triton = lambda device: None
    backends.find_problem = lambda case, device: None  # which runs once, and not in a step
    tiles.architecture = lambda device: 90
    weight_gradient._LEAST_PART = 1  # so that these few rows are split, as real ones may be
    backends.forget_choices()
    stand_in.pretend_tensors_are_on_a_gpu()
    stand_in.pretend_ranks_are_alike()
    return steps


def count(file: Path) -> None:
    recording: kernels.Recording = {}
    kernels.interpret(recording)
    found = {}
    recordings = {}
    for name, step in prepare().items():
        for context in (nullcontext(), kernels.counting_ops()):  # the first step fills the caches
            recording.clear()
            with context:
                step()
        found[name] = list(events)
        recordings[name] = dict(recording)
    torch.save(recordings, file, pickle_module=pickle)
    print(json.dumps(found))


def time_on_request(file: Path) -> None:
    recordings = torch.load(file)
    driver = kernels.IdleDriver()
    steps = prepare()
    for line in sys.stdin:
        name = line.strip()
        timings = []
        for _ in range(STEPS_PER_TURN):
            driver.play(recordings[name])
            timings.append(steps[name]())
        print(json.dumps(timings[2:]), flush=True)  # the first ones find the processor's caches cold


def python_calls(file: Path) -> None:
    recordings = torch.load(file)
    driver = kernels.IdleDriver()
    found = {}
    for name, step in prepare().items():
        for _ in range(3):  # the first steps compile the kernels, and fill the caches
            driver.play(recordings[name])
            found[name] = count_calls(step, builtins=True)
    print(json.dumps(found))


if __name__ == "__main__":
    {"count": count, "time": time_on_request, "calls": python_calls}[sys.argv[1]](Path(sys.argv[2]))
