"""The stage methods, called by hand as Megatron's overlap schedule calls them."""

import inspect
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from megatron.core.parallel_state import get_expert_model_parallel_group, get_expert_tensor_and_model_parallel_group
from megatron.core.pipeline_parallel.utils import ScheduleNode

from moekit.kernels.experts.op import fused_experts
from tests.ranks import run_on
from tests.tensors import assert_near, gradients, randn
from tests.unit_tests.megatron.test_layer import both_layers
from tests.unit_tests.megatron.test_options import BASE, SHARED
from tests.unit_tests.token_dispatcher.test_all_to_all import count_syncs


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


def _interleaved(ep, kind, fields, delay, **swap):
    layer, _ = both_layers(ep, BASE | fields, kind, **swap)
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
        assert "max_rank_load" in swap or all((weight.grad is None) == delay for weight in weights)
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


def test_replicas_gradients_wait_for_the_delayed_ones():
    run_on(2, _interleaved, 2, "cpu", {"add_bias_linear": True}, True, max_rank_load=1.0)


@pytest.mark.parametrize("swap", [{}, {"max_rank_load": 1.0}, {"moe_ep_invariant_combine": True}], ids=str)
def test_one_backward_dw_finishes_all_the_chunks_of_a_micro_batch(swap):
    run_on(2, _interleaved, 2, "cpu", {"add_bias_linear": True}, True, overlap_chunks=3, **swap)


def _as_if_replayed(ep, fields):
    """A CUDA graph's replay runs no Python: it fills other tensors, for a layer that has since seen another batch."""
    layer, _ = both_layers(ep, BASE | SHARED | fields)
    x = randn(5 + dist.get_rank(), 2, 16, grad=True)
    padding = randn(2, len(x)) > 0.5

    def results(y):
        layer.zero_grad()
        x.grad = None
        y.square().sum().backward()
        return {"y": y, "dx": x.grad, **gradients(layer)}

    def captured(x, padding):
        return layer.preprocess(x, *layer.route(x, padding), padding)

    captured(x, padding)  # the warm-up, in which the ranks find their nodes
    outputs = []
    syncs_before_dispatch = count_syncs(lambda: outputs.extend(captured(x, padding)))
    others = captured(randn(*x.shape), None)
    assert [each.shape for each in others] == [each.shape for each in outputs]  # whatever the routing

    received = []
    syncs_in_dispatch = count_syncs(lambda: received.extend(layer.dispatch(*(each.clone() for each in outputs))))
    y = layer.combine(layer.routed_experts_compute(*received)[0])
    y = layer.postprocess(y, layer.shared_experts_compute(x))
    assert_near(results(y), results(layer(x, padding_mask=padding)[0]))
    return syncs_before_dispatch, syncs_in_dispatch


@pytest.mark.parametrize(
    ("ep", "fields"), [(1, {}), (2, {}), (2, {"moe_token_dispatcher_type": "allgather", "moe_router_dtype": "fp64"})]
)
def test_dispatch_has_the_only_sync_and_needs_only_the_tensors_from_preprocess(ep, fields):
    assert run_on(ep, _as_if_replayed, ep, fields) == [(0, int(ep > 1))] * ep


def _with_16_bit_weights():
    layer, _ = both_layers(2, BASE)
    layer.router.register_forward_hook(lambda _, inputs, maps: (maps[0].bfloat16(), maps[1]))
    x = randn(401, 2, 16)
    *_, y = stages(layer, x)
    assert_near(y, layer(x)[0])


def test_counts_past_256_survive_beside_16_bit_weights():
    run_on(2, _with_16_bit_weights)


def _groups_in_use(tp, etp):
    layer, _ = both_layers(2, BASE, layout={"tp": tp, "etp": etp})
    names = {get_expert_model_parallel_group(): "ep", get_expert_tensor_and_model_parallel_group(): "tp_ep"}
    with (
        patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as rows,
        patch.object(dist, "all_gather_into_tensor", wraps=dist.all_gather_into_tensor) as counts,
    ):
        layer(randn(4, 2, 16))
    return {names[call.args[4]] for call in rows.mock_calls}, {
        names[call.kwargs["group"]] for call in counts.mock_calls
    }


@pytest.mark.parametrize(("tp", "etp", "rows"), [(2, 1, "ep"), (2, 2, "tp_ep")])
def test_rows_and_counts_use_the_groups_that_stock_does(tp, etp, rows):
    assert run_on(4, _groups_in_use, tp, etp) == [({rows}, {"tp_ep"})] * 4


def _copies_its_tokens():
    layer, _ = both_layers(1, BASE)
    layer.config.overlap_moe_expert_parallel_comm = True
    x = randn(5, 2, 16)
    with patch("moekit.moe.experts.fused_experts", wraps=fused_experts) as op:
        list(stages(layer, x))
    return op.call_args.args[0].data_ptr() != x.data_ptr()


def test_the_tokens_are_copied_only_for_a_schedule_that_frees_them():
    assert run_on(1, _copies_its_tokens) == ["resize_(0)" in inspect.getsource(ScheduleNode)]


def _with_a_copy():
    layer, _ = both_layers(1, BASE)
    x = randn(5, 2, 16)
    rows, probs = layer.dispatch(*layer.preprocess(x, *layer.route(x)))
    layer.routed_experts_compute(rows.detach(), probs.detach())
    with pytest.raises(ValueError, match="not copies"):
        layer.routed_experts_compute(rows, probs.clone())


def test_a_stage_after_dispatch_takes_detached_tensors_and_refuses_copies():
    run_on(1, _with_a_copy)


def _with_chunks():
    layer, _ = both_layers(2, BASE, max_rows_per_pass=4, max_rank_load=1.0)
    x = randn(5, 2, 16, grad=True)
    results = []
    for y in (list(stages(layer, x))[-1], both_layers(2, BASE)[0](x)[0]):
        results.append({"y": y, "dx": torch.autograd.grad(y.square().sum(), x)[0]})
    assert_near(*results)
    layer.config.delay_wgrad_compute = True
    with pytest.raises(ValueError, match="max_rows_per_pass does not work with delay_wgrad_compute"):
        list(stages(layer, x))


def test_chunks_and_replicas_in_stages():
    run_on(2, _with_chunks)
