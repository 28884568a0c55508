"""Replicas get other routes, and Megatron reduces their buckets in the order in which the gradients arrive."""

from itertools import groupby
from unittest.mock import patch

import pytest
import torch

from moekit.kernels.experts import cpu
from moekit.megatron import add_lora
from moekit.torch_internals import current_graph_task_id
from tests.ranks import run_on
from tests.tensors import randn
from tests.unit_tests.megatron.test_layer import both_layers
from tests.unit_tests.megatron.test_options import BASE, SHARED
from tests.unit_tests.megatron.test_stages import stages

WAYS = {
    "forward": {},
    "stages": {},
    "lora": {},
    "delayed": {"delay_wgrad_compute": True},
    "overlap": {"overlap_dispatch_backward_with_experts_wgrad": True},
}


def _orders(way, swap):
    """With every expert as busy, and with all tokens on the first rank's."""
    fields = {"num_moe_experts": 4, "moe_router_topk": 1, "moe_router_pre_softmax": True}
    fields |= {"add_bias_linear": True} if way == "delayed" else SHARED | {"moe_shared_expert_overlap": True}
    layer, _ = both_layers(2, BASE | fields, **swap)
    vars(layer.config).update(WAYS[way])
    if way == "lora":
        add_lora(layer, 2)
    layer.router.weight.data.copy_(torch.eye(4, 16) * 10)
    orders = []
    for name, parameter in layer.named_parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(lambda _, name=name: orders[-1].append(name))
    for experts in ([0, 1, 2, 3] * 2, [0, 1] * 4):
        orders.append([])
        x = randn(8, 1, 16) / 100
        x[range(8), 0, experts] = 1
        x.requires_grad_()
        y = [*stages(layer, x)][-1] if way in ("stages", "delayed") else layer(x)[0]
        y.sum().backward()
        layer.experts.backward_dw()
    assert sorted(orders[0]) == sorted(name for name, each in layer.named_parameters() if each.requires_grad)
    assert orders[0] == orders[1]


@pytest.mark.parametrize("way", WAYS)
def test_replicas_keep_the_order(way):
    run_on(2, _orders, way, {"max_rank_load": 1.1})


@pytest.mark.parametrize("way", [way for way in WAYS if way != "delayed"])
def test_chunks_keep_the_order(way):
    run_on(2, _orders, way, {"max_rows_per_pass": 8})


def _events_of_backward_dw():
    layer, _ = both_layers(1, BASE)
    layer.config.delay_wgrad_compute = True
    [*stages(layer, randn(5, 2, 16))][-1].sum().backward()
    events = []
    for parameter in layer.experts.parameters():
        parameter.register_post_accumulate_grad_hook(lambda _: events.append(current_graph_task_id()))
    multiply = cpu.WeightGradient.add
    with patch.object(cpu.WeightGradient, "add", lambda *args: (events.append("GEMM"), multiply(*args))[1]):
        layer.backward_dw()
    return [event for event, _ in groupby(events)]


def test_backward_dw_runs_all_its_gemms_before_one_backward():
    """A backward ends by making its caller's stream wait for the parameters', where the all-to-all is waited for."""
    ((first, _one_backward),) = run_on(1, _events_of_backward_dw)
    assert first == "GEMM"
