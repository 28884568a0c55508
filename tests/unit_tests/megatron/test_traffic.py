"""The bytes between two nodes with no option set, beside those of stock's real layer."""

import pytest
import torch
import torch.distributed as dist

import moekit
from benchmarks.scale import Job, sent_by_moekit, sent_by_stock
from moekit.cli.run.command import parse_keywords
from moekit.distributed.nodes import Nodes
from moekit.megatron.announcement import describe
from tests.ranks import run_on
from tests.tensors import assert_near, randn
from tests.traffic import BytesAcross, on_nodes
from tests.unit_tests.megatron.test_layer import both_layers, run

SHAPE = {"hidden_size": 512, "moe_ffn_hidden_size": 4, "num_moe_experts": 32}
BF16 = {"bf16": True, "params_dtype": torch.bfloat16, "add_bias_linear": False, "moe_router_pre_softmax": True}


def _steps(labels, slices, fields):
    ours, stock = both_layers(len(labels) // slices, fields, layout={"etp": slices})
    x, dy = randn(2, 32, 1, fields["hidden_size"], dtype=torch.bfloat16)
    with on_nodes(labels):
        ours(x)
    # Ties are common in bf16, and the two routers break them differently.
    ids = [ours.route(x)[1], stock.route(x)[1].nonzero()[:, 1].view(len(x), -1)]
    sent = []
    for layer in (ours, stock):
        with BytesAcross(labels) as across:
            run(layer, x, dy)
        sent.append(across.sent)
    return *sent, *(each.cpu() for each in ids), describe(ours)


def steps(labels, slices, **fields):
    """moekit's bytes and stock's, which benchmarks/scale.py must calculate exactly, and moekit's line."""
    ours, stock, our_ids, stock_ids, lines = zip(
        *run_on(len(labels), _steps, labels, slices, fields | BF16), strict=True
    )
    job = Job(moekit.MoEConfig(**fields, moe_router_pre_softmax=True), Nodes(labels), slices)
    assert sum(ours) == sent_by_moekit(job, our_ids, job.takes_two_levels()).total
    assert sum(stock) == sent_by_stock(job, stock_ids).total
    return sum(ours) / sum(stock), lines[0]


@pytest.mark.parametrize(
    ("slices", "k", "chosen"),
    [(1, 8, "in two levels over 2 nodes"), (2, 1, "in two levels over 2 nodes"), (1, 2, "in one level over 2 nodes")],
)
def test_the_calculated_bytes_are_the_real_ones(slices, k, chosen):
    _, line = steps([0, 0, 1, 1], slices, **SHAPE, moe_router_topk=k)
    assert f"dispatcher: moekit's, all-to-all {chosen} |" in line


@pytest.mark.slow
@pytest.mark.parametrize("slices", [1, 2])
def test_two_nodes_of_four_ranks_send_at_most_three_tenths_of_stocks_bytes(slices):
    share, _ = steps([0] * 4 + [1] * 4, slices, **SHAPE | {"num_moe_experts": 64}, moe_router_topk=8)
    assert share <= 0.3


def _with_the_option(text):
    options = parse_keywords([f"ranks_per_node={text}"])
    ours, _ = both_layers(4, {"moe_router_topk": 6}, **options)
    with on_nodes([0, 0, 1, 1]):
        ours(randn(3, 1, 16))
    try:
        both_layers(4, {}, dispatcher="stock", **options)
    except ValueError as error:
        return describe(ours), str(error)
    return describe(ours), ""


@pytest.mark.parametrize(
    ("text", "chosen"),
    [("auto", " in two levels over 2 nodes"), ("none", ""), ("1", " in one level over 4 nodes, ranks_per_node=1")],
)
def test_only_a_number_needs_moekits_dispatcher(text, chosen):
    line, refusal = run_on(4, _with_the_option, text)[0]
    assert f"dispatcher: moekit's, all-to-all{chosen} |" in line
    assert refusal.startswith("ranks_per_node needs moekit's dispatcher") == text.isdecimal()


def _with_megatrons_default_dispatcher():
    ours, stock = both_layers(4, {"moe_token_dispatcher_type": "allgather", "moe_aux_loss_coeff": 1.0})
    x, dy = randn(2, 9, 2, 16)
    with on_nodes([0, 1, 0, 1]):
        assert_near(run(ours, x, dy), run(stock, x, dy))
    return describe(ours) if dist.get_rank() == 0 else ""


def test_the_all_gather_gives_way_to_two_levels():
    assert "moekit's, all-to-all in two levels over 2 nodes |" in run_on(4, _with_megatrons_default_dispatcher)[0]
