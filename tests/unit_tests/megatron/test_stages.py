"""The stage methods, called by hand as Megatron's overlap schedule calls them."""

import pytest
import torch

from tests.ranks import run_on
from tests.tensors import assert_near, gradients, randn
from tests.unit_tests.megatron.test_layer import both_layers
from tests.unit_tests.megatron.test_options import BASE, SHARED


def stages(layer, x):
    """A generator that pauses after each stage, and ends by yielding the output."""
    shared = layer.shared_experts_compute(x)
    probs, routing_map = layer.route(x)
    yield
    tokens, probs = layer.preprocess(x, probs, routing_map)
    yield
    tokens, probs = layer.dispatch(tokens, probs)
    yield
    output, _ = layer.routed_experts_compute(tokens, probs)
    yield
    output = layer.combine(output)
    yield
    yield layer.postprocess(output, shared)


def _interleaved(ep, kind, fields, delay):
    layer, _ = both_layers(ep, BASE | fields, kind)
    batches = [randn(length, 2, 16, grad=True) for length in (5, 3)]

    def results(outputs, finish=lambda: None):
        layer.zero_grad()
        dxs = []
        for x, y in zip(batches, outputs, strict=True):
            y.square().sum().backward()
            dxs.append(x.grad)
            x.grad = None
        finish()
        return {"y": torch.cat(outputs), "dx": torch.cat(dxs), **gradients(layer)}

    def finish():
        weights = [each for name, each in layer.experts.named_parameters() if "weight" in name]
        assert all((weight.grad is None) == delay for weight in weights)
        for _ in batches:
            layer.backward_dw(routed_experts=True, shared_experts=False)

    expected = results([layer(x)[0] for x in batches])
    layer.config.delay_wgrad_compute = delay
    *_, outputs = zip(*(stages(layer, x) for x in batches), strict=True)
    assert_near(results(outputs, finish), expected)


@pytest.mark.parametrize(
    ("ep", "kind", "fields", "delay"),
    [
        (1, "cpu", SHARED, False),
        (1, "triton", {"add_bias_linear": True}, True),
        (2, "cpu", SHARED, True),
        (2, "grouped_mm", {"add_bias_linear": True}, True),
        (2, "cpu", {"moe_token_dispatcher_type": "allgather"}, False),
    ],
)
def test_two_interleaved_micro_batches_give_forwards_gradients(ep, kind, fields, delay):
    run_on(ep, _interleaved, ep, kind, fields, delay)


def _with_a_copy():
    layer, x = both_layers(1, BASE)[0], randn(5, 2, 16)
    tokens, probs = layer.preprocess(x, *layer.route(x))
    layer.dispatch(tokens.detach(), probs.detach())
    with pytest.raises(ValueError, match="not copies"):
        layer.dispatch(tokens, probs.clone())


def test_a_stage_takes_detached_tensors_and_refuses_copies():
    run_on(1, _with_a_copy)
