"""`moe_ep_invariant_combine` under Megatron."""

import pytest
import torch
import torch.distributed as dist

from moekit.megatron import swap_moe
from tests.megatron_setup import build_layer, make_config, start, stock_spec
from tests.ranks import run_on
from tests.replicas import watching_replicas
from tests.tensors import assert_near, randn

FIELDS = {"num_moe_experts": 12, "moe_router_topk": 5}
ON = {"batch_invariant_mode": True, "moe_ep_invariant_combine": True}


def step(ep, dtype, fields, **options):
    """The output and the input's gradient. `fields` are set after Megatron's checks, which ask for FlashAttention."""
    config = make_config(ep, params_dtype=dtype, bf16=dtype == torch.bfloat16, **FIELDS)
    vars(config).update(fields)
    layer = build_layer(swap_moe(stock_spec(config), **options), config).to(dtype)
    experts = zip(layer.local_expert_indices, layer.experts.local_experts, strict=True)
    for seed, part in [(100, layer.router), *experts]:
        torch.manual_seed(seed)
        for parameter in part.parameters():
            parameter.data.copy_(randn(*parameter.shape) * 0.3)
    torch.manual_seed(dist.get_rank())
    x = randn(1 + 20 * dist.get_rank(), 2, config.hidden_size, dtype=dtype, grad=True)
    y, _ = layer(x)
    y.backward(x.detach())
    return y.detach(), x.grad


def _compare(ep):
    start(1)
    alone = {dtype: step(1, dtype, ON) for dtype in (torch.float32, torch.bfloat16)}
    start(ep)
    for dtype, (expected, expected_dx) in alone.items():
        with watching_replicas() as replicas:
            by_keyword = step(ep, dtype, {}, moe_ep_invariant_combine=True, max_rank_load=1.0, ranks_per_node=2)
        assert replicas.called
        for y, dx in (by_keyword, step(ep, dtype, ON), step(ep, dtype, ON, overlap_chunks=2)):
            assert torch.equal(y, expected)
            assert_near(dx, expected_dx, dtype)
        assert not torch.equal(step(ep, dtype, {"batch_invariant_mode": True})[0], expected)


def test_the_bits_are_those_of_one_rank():
    run_on(4, _compare, 4)


def _sliced_experts():
    start(tp=2)
    config = make_config(add_bias_linear=False)
    with pytest.raises(ValueError, match=r"moe_ep_invariant_combine .* expert_tensor_parallel_size=2"):
        build_layer(swap_moe(stock_spec(config), moe_ep_invariant_combine=True), config)


def test_expert_tensor_parallelism_is_refused():
    run_on(2, _sliced_experts)
