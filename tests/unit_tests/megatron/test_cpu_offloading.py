"""`cpu_offloading`, with a stand-in for the hooks that Transformer Engine puts on a whole layer's saved tensors."""

import pytest
import torch
from torch import nn

from moekit.megatron import swap_moe
from tests.environment import needs_megatron
from tests.megatron_setup import build_layer, slow_paths
from tests.ranks import run_on
from tests.tensors import assert_near, randn
from tests.unit_tests.megatron.te_parts import single_grouped_spec
from tests.unit_tests.megatron.test_layer import run
from tests.unit_tests.megatron.test_models import BASE, both_layers, config_of
from tests.unit_tests.token_dispatcher.test_with_models import CHUNKS, REPLICAS

# Which tensors each version takes. The newer also leaves small ones, which here they all are.
RULES = {
    "up to 2.9": lambda saved: hasattr(saved, "activation_offloading"),
    "from 2.10": lambda saved: not isinstance(saved, nn.Parameter) and not getattr(saved, "_TE_do_not_offload", False),
}
HIDDEN, Z = 16, 24


class Offloader:
    def __init__(self, rule):
        self.rule = RULES[rule]
        self.moved = []

    def push(self, saved):
        if not self.rule(saved):
            return [(saved, saved.device)]
        self.moved.append(saved)
        return [(saved.detach().to("cpu", copy=True), saved.device)]

    def pop(self, packed):
        """Only once, as in the older versions."""
        saved, device = packed.pop()
        return saved.to(device)

    push.__module__ = "transformer_engine.pytorch.cpu_offload"

    def run(self, layer, x, dy):
        """Only the forward pass is under the hooks."""

        def forward(x):
            with torch.autograd.graph.saved_tensors_hooks(self.push, self.pop):
                return type(layer).forward(layer, x)

        layer.config.cpu_offloading = True
        layer.forward = forward
        return run(layer, x, dy)


def _offloaded(rule, swap, late=None):
    ours, stock = both_layers(2, {}, late=late, **swap)
    x, dy = randn(12, 2, HIDDEN), randn(12, 2, HIDDEN)
    offloader = Offloader(rule)
    assert_near(offloader.run(ours, x, dy), run(stock, x, dy))
    assert slow_paths() == []
    return {each.shape[-1] for each in offloader.moved if each.ndim == 2}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("swap", [{}, {"dispatcher": "stock"}, REPLICAS | CHUNKS], ids=str)
def test_the_experts_input_and_z_are_offloaded(rule, swap):
    for widths in run_on(2, _offloaded, rule, swap):
        assert widths >= {HIDDEN, Z}


def test_the_old_double_buffer_gets_nothing_whose_size_changes():
    assert run_on(2, _offloaded, "up to 2.9", {}, {"cpu_offloading_double_buffering": True}) == [set()] * 2


def _with_a_single_grouped_weight():
    both_layers(1, {})
    config = config_of(1, BASE)
    vars(config).update(moe_single_grouped_weight=True, moe_use_grouped_tensor=True)
    with single_grouped_spec() as spec:
        layer = build_layer(swap_moe(spec), config)
    offloader = Offloader("from 2.10")
    offloader.run(layer, randn(6, 2, HIDDEN), randn(6, 2, HIDDEN))
    assert any(each.shape[-1:] == (Z,) for each in offloader.moved)
    assert not {each.rowwise_data.data_ptr() for each in layer.experts.parameters()} & {
        each.data_ptr() for each in offloader.moved
    }


@needs_megatron("0.18")
def test_a_single_grouped_weight_stays_on_the_device():
    run_on(1, _with_a_single_grouped_weight)


def _with_parameters_that_move():
    """Megatron-FSDP's double buffer gathers a parameter for backward in another place than for forward."""
    ours, stock = both_layers(1, {})

    def move(*_):
        for parameter in ours.experts.parameters():
            old, parameter.data = parameter.data, parameter.data.clone()
            old.fill_(torch.nan)

    ours.register_forward_hook(move)
    x, dy = randn(6, 2, HIDDEN), randn(6, 2, HIDDEN)
    assert_near(Offloader("from 2.10").run(ours, x, dy), run(stock, x, dy))


def test_backward_reads_the_parameters_where_they_then_are():
    run_on(1, _with_parameters_that_move)
