"""A whole `GPTModel`, under Megatron's DDP, optimizer and schedules."""

import re

import pytest
import torch
import torch.nn.functional as F
from megatron.core import parallel_state

import moekit
from tests.megatron_setup import SEQUENCE, Training, build_gpt, make_config, start
from tests.ranks import run_on
from tests.tensors import assert_near

FIELDS = {"gated_linear_unit": True, "activation_func": F.silu, "moe_aux_loss_coeff": 0.1, "moe_z_loss_coeff": 0.01}


def _three_steps(ep, pp, fields, options, fusion=False):
    start(ep, pp)
    layout = {"pipeline_model_parallel_size": pp, "pipeline_dtype": torch.float32}
    stock, ours = (build_gpt(make_config(ep, **FIELDS | layout | fields), ours) for ours in (False, True))
    ours.load_state_dict(stock.state_dict())
    trainings = [Training(gpt, **options) for gpt in (ours, stock)]
    ours.config.gradient_accumulation_fusion = fusion  # only now, since stock's linears would need Apex
    for step in range(3):
        assert_near(trainings[0].step(step), trainings[1].step(step), what=f"step {step}")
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
