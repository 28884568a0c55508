"""A whole `GPTModel`, under Megatron's DDP, optimizer and schedules."""

import re

import pytest
import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.tensor_parallel import RowParallelLinear

import moekit
from tests.environment import since
from tests.megatron_setup import SEQUENCE, Training, build_gpt, count_calls, make_config, slow_paths, start
from tests.ranks import run_on
from tests.replicas import watching_replicas
from tests.tensors import assert_near

FIELDS = {"gated_linear_unit": True, "activation_func": F.silu, "moe_aux_loss_coeff": 0.1, "moe_z_loss_coeff": 0.01}


def _three_steps(ep, pp, fields, options, fusion=False, layout=None, **swap):
    start(ep, pp, **layout or {})
    stock, ours = (build_gpt(make_config(ep, **FIELDS | fields), ours, **swap) for ours in (False, True))
    ours.load_state_dict(stock.state_dict())
    trainings, dtype = [Training(gpt, **options) for gpt in (ours, stock)], fields.get("params_dtype", torch.float32)
    if fusion:
        ours.config.gradient_accumulation_fusion = True  # only now, since stock's linears would need Apex
    calls = count_calls(ours) if "recompute_granularity" in fields else None
    for step in range(3):
        assert_near(trainings[0].step(step), trainings[1].step(step), dtype, f"step {step}")
    assert slow_paths() == []
    if calls is not None:
        assert calls["router"] == 2 * 3 * 2 * len(ours.decoder.layers)  # twice in each of 3 steps of 2 micro-batches
    biases = [{name: each for name, each in gpt.named_buffers() if "expert_bias" in name} for gpt in (ours, stock)]
    assert_near(*biases)
    assert all(bias.any() for bias in biases[0].values())
    return [int(each.tokens_per_expert.sum()) for each in moekit.collect_stats(ours)]


@pytest.mark.parametrize(
    ("ranks", "ep", "pp", "fields", "options"),
    [
        (1, 1, 1, {}, {}),
        (2, 2, 1, {"calculate_per_token_loss": True}, {}),
        (2, 2, 1, {"recompute_granularity": "selective", "recompute_modules": ["moe"]}, {}),
        (2, 2, 1, {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}, {}),
        (4, 2, 1, {}, {"distributed_optimizer": True, "overlap": True}),
        (4, 2, 2, {"moe_layer_freq": [0, 1]}, {}),
    ],
    ids=["one rank", "per-token loss", "moe recompute", "full recompute", "overlap in small buckets", "dense stage"],
)
def test_loss_norm_and_logs_match_stock(ranks, ep, pp, fields, options):
    counts = run_on(ranks, _three_steps, ep, pp, fields, options)
    assert {count for layers in counts for count in layers} == {3 * 2 * 2 * SEQUENCE * 2}  # each route once


NO_BIAS = {"add_bias_linear": False}
DEEPSEEK = NO_BIAS | {
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_bias_update_rate": 0.05,
    "moe_router_load_balancing_type": ["seq_aux_loss", "global_aux_loss"],
    "moe_aux_loss_coeff": [0.1, 0.2],
    "moe_shared_expert_intermediate_size": 8,
}
BF16 = {"bf16": True, "params_dtype": torch.bfloat16, "moe_router_dtype": "fp32"}
FULL_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
SMALL_BUCKETS = {"distributed_optimizer": True, "overlap": True}
LAYOUTS = {
    "tp": (2, 1, 1, {"tp": 2}, NO_BIAS | {"calculate_per_token_loss": True}, {}),
    "tp above expert tp": (4, 2, 1, {"tp": 2, "etp": 1}, {}, SMALL_BUCKETS),
    "expert tp above tp": (4, 2, 1, {"etp": 2}, DEEPSEEK, SMALL_BUCKETS),
    "virtual stages": (4, 2, 2, {"vp": 2}, {"num_layers": 4, "moe_layer_freq": [0, 1, 1, 1]}, {}),
    "all together": (8, 2, 2, {"tp": 2, "etp": 1}, DEEPSEEK | FULL_RECOMPUTE, SMALL_BUCKETS),
    "all with expert tp": (8, 2, 2, {"tp": 2}, DEEPSEEK | {"moe_shared_expert_overlap": True}, {}),
    "bf16": (2, 2, 1, {}, BF16, {"distributed_optimizer": True}),
    "fp16": (2, 2, 1, {}, {"fp16": True, "params_dtype": torch.float16, "moe_router_dtype": "fp32"}, {}),
    "mtp": (2, 2, 1, {}, {"mtp_num_layers": 1}, {}),
}


@pytest.mark.parametrize(("ranks", "ep", "pp", "layout", "fields", "options"), LAYOUTS.values(), ids=LAYOUTS)
def test_layouts_match_stock(ranks, ep, pp, layout, fields, options):
    run_on(ranks, _three_steps, ep, pp, fields, options, layout=layout)


@pytest.mark.parametrize("swap", [{"max_rows_per_pass": 5}, {"experts": "stock"}, {"dispatcher": "stock"}], ids=str)
def test_chunks_and_stocks_parts_in_small_buckets(swap):
    run_on(4, _three_steps, 2, 1, DEEPSEEK, SMALL_BUCKETS, fusion="experts" not in swap, **swap)


SCALE = {"ranks_per_node": 2, "max_rank_load": 1.0}


@pytest.mark.parametrize(
    ("ranks", "ep", "layout", "fields", "fusion", "swap"),
    [
        (4, 4, {}, DEEPSEEK | FULL_RECOMPUTE, True, SCALE),
        (4, 2, {}, {"add_bias_linear": True}, False, {"max_rank_load": 1.0}),
        (4, 2, {}, DEEPSEEK, True, {"max_rank_load": 1.0, "max_rows_per_pass": 9}),
        (4, 2, {"etp": 2}, DEEPSEEK, True, SCALE),
        pytest.param(8, 4, {}, DEEPSEEK, True, SCALE, marks=pytest.mark.exhaustive),
    ],
    ids=["recompute", "linear biases", "chunks", "expert tp", "two replicas"],
)
def test_two_levels_and_replicas_in_small_buckets(ranks, ep, layout, fields, fusion, swap):
    assert all(run_on(ranks, _copies_made_in, _three_steps, ep, 1, fields, SMALL_BUCKETS, fusion, layout, **swap))


@pytest.mark.parametrize("swap", [{"max_rank_load": 1.1}, {"max_rows_per_pass": 27}], ids=str)
@pytest.mark.parametrize(("fields", "fusion"), [(NO_BIAS, False), (DEEPSEEK, True)], ids=["plain", "main_grad"])
def test_one_group_may_use_replicas_or_chunks_while_another_does_not(fields, fusion, swap):
    """The limits are near the usual load. Both replicas must still reduce their buckets in one order."""
    run_on(4, _three_steps, 2, 1, fields, SMALL_BUCKETS, fusion, **swap)


@pytest.mark.parametrize(
    ("ep", "layout", "fields", "fusion", "swap"),
    [
        (2, {}, DEEPSEEK, True, {}),
        (2, {"tp": 2}, DEEPSEEK | FULL_RECOMPUTE, True, SCALE),
        (2, {}, {"add_bias_linear": True}, False, {"experts": "stock"}),
    ],
    ids=["main_grad", "expert tp, two levels, replicas and recompute", "stock's experts"],
)
def test_overlapped_chunks_in_small_buckets(ep, layout, fields, fusion, swap):
    run_on(4, _three_steps, ep, 1, fields, SMALL_BUCKETS, fusion, layout, overlap_chunks=3, **swap)


def _copies_made_in(function, *args, **kwargs):
    with watching_replicas() as replicated:
        function(*args, **kwargs)
    return replicated.call_count


def _overlapped(delay, swap, ep=2, **fields):
    """The gradients of the plain schedule, and of the one that overlaps two micro-batches' stages.

    Returns how often the parts of a layer ran under the second, for each micro-batch.
    """
    results = []
    for overlaps in (False, True):
        start(ep)
        gpt = build_gpt(
            make_config(ep, **FIELDS | DEEPSEEK | BF16 | fields, overlap_moe_expert_parallel_comm=overlaps),
            True,
            **swap,
        )
        gpt.config.delay_wgrad_compute = overlaps and delay  # only now, since the check wants Transformer Engine
        calls = count_calls(gpt)
        for module in gpt.modules():
            if isinstance(module, RowParallelLinear) and not (since("0.17") or module.is_expert):
                module.backward_dw = lambda: None  # which 0.16.1 lacks
        Training(gpt).backward(0, micro_batches=3)
        assert slow_paths() == []
        results.append({name: each.main_grad.cpu() for name, each in gpt.named_parameters()})
        assert {int(each.tokens_per_expert.sum()) for each in moekit.collect_stats(gpt)} == {3 * 2 * SEQUENCE * 2}
    assert_near(*results, torch.bfloat16)
    return {name: count / (3 * len(gpt.decoder.layers)) for name, count in calls.items()}


@pytest.mark.parametrize("swap", [{}, {"dispatcher": "stock"}, {"overlap_chunks": 2}], ids=str)
@pytest.mark.parametrize("delay", [False, True])
def test_megatrons_overlap_schedule(delay, swap):
    assert run_on(2, _overlapped, delay, swap) == [{"router": 1, "shared_experts": 1}] * 2


@pytest.mark.parametrize(("delay", "dtype", "layers"), [(False, None, 2), (True, None, 2), (True, "fp8", 1)])
def test_the_overlap_schedule_with_all_that_scales(delay, dtype, layers):
    """Below a layer, the schedules' gradients differ in their last bit, which FP8's rounding would magnify."""
    assert all(run_on(4, _copies_made_in, _overlapped, delay, SCALE | {"dispatch_dtype": dtype}, 4, num_layers=layers))


def test_the_overlap_schedules_own_recompute_counts_once():
    if since("0.21"):
        assert run_on(2, _overlapped, False, {}, **FULL_RECOMPUTE) == [{"router": 2, "shared_experts": 2}] * 2
    else:
        with pytest.raises(AssertionError, match="disable full recomputation"):
            make_config(2, **NO_BIAS | BF16 | FULL_RECOMPUTE, overlap_moe_expert_parallel_comm=True)


def test_the_shared_expert_is_recomputed_under_the_overlap_schedule():
    fields = {"recompute_granularity": "selective", "recompute_modules": ["shared_experts"]}
    assert run_on(2, _overlapped, False, {}, **fields) == [{"router": 1, "shared_experts": 2}] * 2


def test_fused_accumulation_with_overlapped_reduction():
    run_on(4, _three_steps, 2, 1, {}, {"distributed_optimizer": True, "overlap": True}, fusion=True)


def _reduced_gradients(ep, micro_batches, fusion=False):
    """By name, with experts under their global ids."""
    start(ep)
    training = Training(build_gpt(make_config(ep, **FIELDS), ours=True))
    training.gpt.config.gradient_accumulation_fusion = fusion  # only now, since stock's linears would need Apex
    training.backward(0, micro_batches)
    assert all(
        each.grad_added_to_main_grad == fusion
        for name, each in training.gpt.named_parameters()
        if "local_experts" in name and "weight" in name
    )
    first = parallel_state.get_expert_model_parallel_rank() * 8 // ep
    return {
        re.sub(r"(?<=local_experts\.)\d+", lambda local: str(first + int(local[0])), name): each.main_grad.cpu()
        for name, each in training.gpt.named_parameters()
    }


def test_fused_accumulation_gives_the_same_gradients():
    for actual, expected in zip(
        run_on(4, _reduced_gradients, 2, 2, True), run_on(4, _reduced_gradients, 2, 2), strict=True
    ):
        assert_near(actual, expected)


@pytest.mark.parametrize("ep", [1, 2, 4])
def test_raw_gradients_equal_one_process(ep):
    (expected,) = run_on(1, _reduced_gradients, 1, 4)
    by_rank = run_on(4, _reduced_gradients, ep, 1)
    assert {name for each in by_rank for name in each} == set(expected)
    for actual in by_rank:
        assert_near(actual, {name: expected[name] for name in actual})
