"""Every way to dispatch, on just two ranks, against one process. With `--ranks=2` one GPU runs them over NCCL."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import moekit
from tests.ranks import device, run_on
from tests.recorded_graphs import graphs
from tests.tensors import assert_near, gradients

CONFIG = moekit.MoEConfig(
    hidden_size=64,
    num_moe_experts=8,
    moe_ffn_hidden_size=32,
    moe_router_topk=2,
    gated_linear_unit=True,
    activation_func=F.silu,
    add_bias_linear=False,
    init_method_std=0.1,
)
WAYS = {
    "all-to-all": {},
    "all-gather": {"moe_token_dispatcher_type": "allgather"},
    "two levels": {"ranks_per_node": 1},
    "fp8": {"dispatch_dtype": "fp8"},
    "replicas": {"max_rank_load": 1.0},
    "chunks": {"max_rows_per_pass": 16},
    "static": {"static_dispatch": True},
}


def build(group, dtype, **options):
    torch.manual_seed(0)
    return moekit.MoELayer(replace(CONFIG, **options), group).to(device(), dtype)


def draw(tokens, experts, dtype, seed):
    """x, dY and the ids of the first few `experts`. Rows of −1, 0 and 1 lose nothing in FP8."""
    torch.manual_seed(seed)
    x, dy = torch.randint(-1, 2, (2, tokens, CONFIG.hidden_size)).to(device(), dtype)
    return x.clone().requires_grad_(), dy, torch.rand(tokens, experts).argsort(1)[:, :2].to(device())


def step(layer, x, dy, ids):
    x.grad = None
    layer.router.zero_grad()
    y = layer(x, expert_ids=ids)
    y.backward(dy)
    return {"y": y.detach(), "dx": x.grad, **gradients(layer)}


def in_one_process(batches, dtype):
    """This rank's share of the results. The experts' gradients are those of both ranks' batches."""
    whole = build(None, dtype, moe_grouped_gemm=False)
    rank = dist.get_rank()
    step(whole, *batches[1 - rank])
    results = step(whole, *batches[rank])
    return {name: each.chunk(2)[rank] if name.startswith("experts") else each for name, each in results.items()}


def _eagerly(options, dtype):
    layer = build(dist.group.WORLD, dtype, **options)
    # Even routing, then all on the first rank's experts, and then a rank that has nothing to send or to receive.
    cases = [((24, 24), 8), ((24, 24), 2)] + ([] if options.get("static_dispatch") else [((24, 0), 4)])
    for counts, experts in cases:
        batches = [draw(count, experts, dtype, seed) for seed, count in enumerate(counts)]
        expected = in_one_process(batches, dtype)
        layer.zero_grad()
        assert_near(step(layer, *batches[dist.get_rank()]), expected, dtype, f"{counts} tokens on {experts} experts:")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("way", WAYS)
def test_each_way_gives_one_process_s_results(way, dtype):
    run_on(2, _eagerly, WAYS[way], dtype)


def _from_a_graph():
    dtype = torch.bfloat16
    layer = build(dist.group.WORLD, dtype, static_dispatch=True)
    buffers = draw(24, 8, dtype, seed=9)
    step(layer, *buffers)
    layer.zero_grad()
    with graphs():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL's watchdog has a thread of its own
            results = step(layer, *buffers)
    for experts in (8, 2):
        batches = [draw(24, experts, dtype, seed) for seed in range(2)]
        for buffer, values in zip(buffers, batches[dist.get_rank()], strict=True):
            buffer.data.copy_(values)
        graph.replay()
        assert_near(results, in_one_process(batches, dtype), dtype)


def test_a_graph_replays_the_collectives_with_new_routing():
    run_on(2, _from_a_graph)
