"""Each of Megatron's options, in each layout and with each of its own parts, against stock's whole layer."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer.moe.router_replay import RouterReplay, RouterReplayAction

import moekit
from tests.crossings import crossed
from tests.environment import since
from tests.megatron_setup import count_calls
from tests.ranks import device, run_on
from tests.tensors import assert_near, randn
from tests.unit_tests.kernels.test_fp8 import by_definition
from tests.unit_tests.megatron.test_layer import both_layers, run

BASE = {"add_bias_linear": False, "moe_router_topk": 3, "moe_aux_loss_coeff": 2.0, "moe_z_loss_coeff": 0.3}
TOP_1 = {"moe_router_topk": 1, "moe_router_pre_softmax": True}
SIGMOID = {"moe_router_score_function": "sigmoid"}
SINKHORN = {"moe_router_load_balancing_type": "sinkhorn", "moe_aux_loss_coeff": 0}
SHARED = {"moe_shared_expert_intermediate_size": 6, "gated_linear_unit": True}
ALL_LOSSES = {
    "moe_router_load_balancing_type": ["aux_loss", "seq_aux_loss", "global_aux_loss"],
    "moe_aux_loss_coeff": [1.0, 2.0, 3.0],
}
DEEPSEEK = {
    **SIGMOID,
    "moe_router_enable_expert_bias": True,
    "moe_router_num_groups": 2,
    "moe_router_group_topk": 1,
    "moe_router_topk_scaling_factor": 2.5,
    **ALL_LOSSES,
}
CAPACITY = {"moe_expert_capacity_factor": 0.7}
# After the router, these differ from one another only in the values of the ids and weights.
ROUTER_OPTIONS = {
    "sigmoid": SIGMOID,
    "sigmoid, top-1": SIGMOID | {"moe_router_topk": 1},
    "bias and groups": DEEPSEEK,
    "all losses": ALL_LOSSES,
    "all losses per token": ALL_LOSSES | {"calculate_per_token_loss": True},
    "no balancing": {"moe_router_load_balancing_type": "none"},
    "sinkhorn": SINKHORN,
    "sinkhorn, top-1": SINKHORN | {"moe_router_topk": 1},
    "jitter": {"moe_input_jitter_eps": 0.3},
    "forced balance": {"moe_router_force_load_balancing": True},
}
LAYER_OPTIONS = {
    "all losses, recomputed": DEEPSEEK | {"recompute_granularity": "selective", "recompute_modules": ["moe"]},
    "capacity": CAPACITY | DEEPSEEK,
    "padded capacity": CAPACITY | {"moe_pad_expert_input_to_capacity": True},
    "shared": SHARED,
    "shared, gated, overlapped": SHARED | {"moe_shared_expert_gate": True, "moe_shared_expert_overlap": True},
    "shared, recomputed": SHARED | {"recompute_granularity": "selective", "recompute_modules": ["shared_experts"]},
    "probs on input": TOP_1 | {"moe_apply_probs_on_input": True},
    "clamped": {"gated_linear_unit": True, "activation_func": "silu", "activation_func_clamp_value": 0.8},
    "clamped and offset": SHARED
    | {"activation_func": "quick_gelu", "activation_func_clamp_value": 0.8, "glu_linear_offset": 1.0},
    "all-gather": {"moe_token_dispatcher_type": "allgather"},
}
if since("0.18"):
    ROUTER_OPTIONS["sqrtsoftplus"] = DEEPSEEK | {"moe_router_score_function": "sqrtsoftplus"}
    ROUTER_OPTIONS["forced bias"] = {"moe_router_force_biased": 0.5}
OPTIONS = ROUTER_OPTIONS | LAYER_OPTIONS
SETTINGS = {
    "one rank": (1, 1, {}, "cpu", {}),
    "ep": (4, 2, {}, "grouped_mm", {}),
    "loop": (4, 2, {}, "loop", {}),
    "stock's experts": (4, 2, {"tp": 2}, "cpu", {"experts": "stock"}),
    "stock's dispatcher": (4, 2, {"tp": 2}, "cpu", {"dispatcher": "stock"}),
    "expert tp": (4, 2, {"tp": 2}, "cpu", {}),
    "chunks": (4, 2, {"tp": 2}, "cpu", {"max_rows_per_pass": 7}),
    "tp and cp": (4, 4, {"tp": 2, "etp": 1, "cp": 2}, "cpu", {}),
}
# What a router can tell apart: who shares its sequences, and whether it is asked for ids or for maps.
ROUTER_SETTINGS = ("one rank", "stock's dispatcher", "tp and cp")
CASES = [(each, name) for each in ROUTER_SETTINGS for name in OPTIONS]
CASES += crossed([each for each in SETTINGS if each not in ROUTER_SETTINGS], LAYER_OPTIONS)


def _compare_two_micro_batches(ep, layout, kind, swap, fields):
    layers = both_layers(ep, BASE | fields, kind, 0, layout, **swap)
    for seed in range(2):
        x, dy, results = randn(6, 3, 16), randn(6, 3, 16), []
        for layer in layers:
            with torch.random.fork_rng():
                model_parallel_cuda_manual_seed(seed)
                results.append(run(layer, x, dy))
        assert_near(*results)
    if fields.get("moe_router_enable_expert_bias"):
        assert_near(*(layer.router.local_tokens_per_expert for layer in layers))
    with torch.no_grad():
        if not {"moe_input_jitter_eps", "moe_router_force_load_balancing", "moe_router_force_biased"} & set(fields):
            assert_near(*(layer.eval()(x)[0] for layer in layers))


@pytest.mark.parametrize(("setting", "name"), CASES)
def test_outputs_gradients_and_logs_match_stock(setting, name):
    ranks, *arguments = SETTINGS[setting]
    run_on(ranks, _compare_two_micro_batches, *arguments, OPTIONS[name])


@pytest.mark.parametrize(
    "name", ["capacity", "clamped and offset", "sigmoid, top-1", *(["sqrtsoftplus"] * since("0.18"))]
)
@pytest.mark.slow
def test_the_triton_back_end_matches_stock(name):
    run_on(1, _compare_two_micro_batches, 1, {}, "triton", {}, OPTIONS[name])


def _calls_in_one_step(fields):
    counts = []
    for layer in both_layers(1, BASE | SHARED | fields):
        calls = count_calls(layer)
        run(layer, randn(6, 3, 16), randn(6, 3, 16))
        counts.append(dict(calls))
    return counts


@pytest.mark.parametrize(("part", "router_calls"), [("moe", 2), ("shared_experts", 1)])
def test_what_is_to_be_recomputed_runs_twice_as_in_stock(part, router_calls):
    fields = {"recompute_granularity": "selective", "recompute_modules": [part]}
    ((ours, stock),) = run_on(1, _calls_in_one_step, fields)
    assert ours == stock == {"router": router_calls, "shared_experts": 2}


def _dense_results(fields):
    ours, stock = both_layers(1, BASE | fields)
    x = randn(6, 3, 16)
    (probs, routing_map), (their_probs, their_map) = ours.router(x), stock.router(x)
    assert_near(probs, their_probs)
    assert torch.equal(routing_map.sum(0), their_map.sum(0))


def test_a_padded_routing_map_fills_every_expert():
    run_on(1, _dense_results, {"moe_expert_capacity_factor": 1.3, "moe_pad_expert_input_to_capacity": True})


def _nan_padding(swap):
    fields = BASE | SHARED | DEEPSEEK | {"moe_router_load_balancing_type": ["aux_loss", "none", "global_aux_loss"]}
    ours, stock = both_layers(2, fields, **swap)
    padding = torch.arange(5, device=device()) >= torch.tensor([[5], [2], [4]], device=device())  # [b, s]
    x, dy, real = randn(5, 3, 16), randn(5, 3, 16), ~padding.T
    actual = run(ours, x.masked_fill(~real[..., None], torch.nan), dy, padding_mask=padding)
    assert not actual["y"][~real].any()
    actual |= {name: actual[name][real][:, None] for name in ("y", "dx")}
    assert_near(actual, run(stock, x[real][:, None], dy[real][:, None]))
    assert_near(ours.router.local_tokens_per_expert, stock.router.local_tokens_per_expert)


@pytest.mark.parametrize("swap", [{}, {"experts": "stock"}, {"dispatcher": "stock"}], ids=str)
def test_padding_that_is_nan_counts_nowhere(swap):
    run_on(2, _nan_padding, swap)


def _replay(fields):
    ours, stock = both_layers(2, BASE | fields | {"moe_enable_routing_replay": True})
    earlier, x, dy = (randn(6, 3, 16) for _ in range(3))
    RouterReplay.set_global_router_replay_action(RouterReplayAction.RECORD)
    ours(earlier), stock(earlier), run(ours, earlier, dy)
    recorded = [each.clone() for each in RouterReplay.get_recorded_data()]
    assert torch.equal(*recorded)

    ours.zero_grad(), moekit.collect_stats(ours)
    RouterReplay.set_replay_data(recorded)
    for action in (RouterReplayAction.REPLAY_FORWARD, RouterReplayAction.REPLAY_BACKWARD):
        RouterReplay.set_global_router_replay_action(action)
        assert_near(run(ours, x, dy), run(stock, x, dy))
    assert moekit.collect_stats(ours)[0].tokens_per_expert.tolist() == (2 * recorded[0].flatten().bincount()).tolist()


@pytest.mark.parametrize("fields", [{}, {"moe_router_pre_softmax": True}, SIGMOID], ids=str)
def test_replay_through_megatrons_switch(fields):
    run_on(2, _replay, fields)


def _documents(layout, opted_in):
    """The sum of the ranks' parts, and the mean of stock's loss for each document alone."""
    fields = BASE | {"moe_router_load_balancing_type": "seq_aux_loss"}
    _, stock = both_layers(1, fields)
    torch.manual_seed(0)
    documents = randn(24, 1, 16).split([4, 12, 8])
    parts = documents if opted_in else [torch.cat(documents)]
    expected = sum(run(stock, each, each)["seq_load_balancing_loss"] for each in parts) / len(parts)

    ours, _ = both_layers(1, fields, layout=layout, per_document_loss=opted_in and since("0.20"))
    cp_rank, tp_rank = divmod(dist.get_rank(), 2)
    zigzag = torch.cat([each.chunk(4)[chunk] for each in documents for chunk in (cp_rank, 3 - cp_rank)])
    x, boundaries = zigzag.chunk(2)[tp_rank], torch.tensor([0, 4, 16, 24], dtype=torch.int32, device=device())
    given = (
        {"packed_seq_params": PackedSeqParams("thd", boundaries)}
        if since("0.20") or not opted_in
        else {"cu_seqlens": boundaries}
    )
    actual = run(ours, x, x, **given)["seq_load_balancing_loss"]
    dist.all_reduce(actual)
    assert_near(actual, expected)
    for name, value in (("attention_cp_layout", "contiguous"), ("mlp_chunks_for_training", 2)):
        with patch.object(ours.config, name, value, create=True), pytest.raises(ValueError, match=name):
            ours(x, cu_seqlens=boundaries)


@pytest.mark.parametrize("opted_in", [True, False])
def test_a_loss_per_document_over_split_sequences(opted_in):
    run_on(4, _documents, {"tp": 2, "cp": 2}, opted_in)


def _fp8_beside_stock(swap):
    """On rows that FP8 holds exactly."""
    ours, stock = both_layers(2, BASE | {"add_bias_linear": False}, layout={"etp": 2}, dispatch_dtype="fp8", **swap)
    torch.manual_seed(dist.get_rank())
    x, dy = by_definition(randn(36, 16)).view(2, 9, 2, 16)
    assert_near(run(ours, x, dy), run(stock, x, dy))


@pytest.mark.parametrize("swap", [{}, {"ranks_per_node": 2, "max_rank_load": 1.0, "max_rows_per_pass": 9}], ids=str)
def test_fp8_dispatch_with_expert_tensor_parallelism(swap):
    run_on(4, _fp8_beside_stock, swap)
