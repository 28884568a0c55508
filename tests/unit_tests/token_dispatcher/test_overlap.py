"""`overlap_chunks`: one process's results, in the order that lets transfers and experts run at once."""

import dataclasses
import weakref
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from moekit.cli.bench.meters import held_bytes
from moekit.distributed.collectives import AllToAll
from moekit.kernels.experts import op, wgrad
from tests.compiling import really_compiling
from tests.ranks import device, run_on
from tests.replicas import watching_replicas
from tests.tensors import assert_near, gradients, poisoned_memory, randn, tensor
from tests.traffic import on_nodes
from tests.unit_tests.moe.test_state import dp_and_ep
from tests.unit_tests.token_dispatcher.test_all_to_all import count_syncs, make_layer
from tests.unit_tests.token_dispatcher.test_reliability import Shifted
from tests.unit_tests.token_dispatcher.test_scale import (
    BASE,
    Case,
    across_ranks,
    cases,
    in_one_process,
    layer_with,
)


def _against_one_process(case):
    with on_nodes(case.nodes), poisoned_memory():
        layer = layer_with(**case.options)
        first, second = across_ranks(layer, case), across_ranks(layer, case)
    expected = in_one_process(case)
    assert_near(first, {name: expected[name] for name in first})
    assert all(torch.equal(first[name], second[name]) for name in first)


def in_chunks(size):
    def add(case, chunks, backend):
        return case._replace(options=case.options | {"overlap_chunks": chunks, "backend": backend})

    return st.builds(add, cases(size), st.sampled_from([3, 2, 9]), st.sampled_from(["auto", "grouped_mm"]))


@settings(max_examples=12)
@given(case=in_chunks(4))
@example(case=Case({"overlap_chunks": 5}, [0, 2, 0, 1], [0] * 4, hot_experts=3))
@example(case=Case({"overlap_chunks": 2, "backend": "triton"}, [5, 1, 0, 3], [0] * 4, hot_experts=6))
def test_any_combination_gives_one_process_s_results_and_the_same_bits_twice(case):
    run_on(4, _against_one_process, case)


@pytest.mark.exhaustive
@settings(max_examples=6)
@given(case=in_chunks(8))
def test_the_same_on_eight_ranks(case):
    run_on(8, _against_one_process, case)


@contextmanager
def timeline(layer):
    """A letter for each event: ( and ) for a transfer, e for the experts, s the shared one, w a weight gradient."""
    events = []
    start = AllToAll.start

    def noting(letter, function):
        return lambda *args, **kwargs: events.append(letter) or function(*args, **kwargs)

    layer.shared_experts.register_forward_hook(lambda *_: events.append("s"))
    layer.shared_experts.register_full_backward_hook(lambda *_: events.append("s"))
    with (
        patch.object(AllToAll, "start", noting("(", lambda *args: noting(")", start(*args)))),
        patch.object(op, "forward", noting("e", op.forward)),
        patch.object(op, "backward", noting("e", op.backward)),
        patch.object(wgrad.Unfinished, "compute", noting("w", wgrad.Unfinished.compute)),
        patch("moekit.token_dispatcher.all_to_all._should_coalesce", return_value=True),
    ):
        yield events


def _timelines():
    layer = layer_with(overlap_chunks=3, moe_shared_expert_intermediate_size=4)
    layer(randn(2, 6))
    with timeline(layer) as events:
        y = layer(randn(9, 6, grad=True))
        events.append(" ")
        y.sum().backward()
    return "".join(events)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU sends the routes in a transfer of their own")
def test_every_computation_runs_while_transfers_are_in_flight():
    assert run_on(4, _timelines) == ["(s)(e)((e))(e)() ()(e)((e))(e)(sww)"] * 4


def _costs(chunks, options):
    """Experts 0 to 2 are hot. With Megatron's `main_grad`, as its DDP sets it up."""
    layer = layer_with(
        overlap_chunks=chunks, gradient_accumulation_fusion=True, hidden_size=64, backend="grouped_mm", **options
    )
    hooks = []
    for name, parameter in layer.experts.named_parameters():
        vars(parameter).update(main_grad=torch.ones_like(parameter), grad_added_to_main_grad=False)
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: hooks.append(name))
    torch.manual_seed(dist.get_rank())
    x = randn(48, 64, grad=True)
    ids = torch.rand(48, 16).add(torch.arange(16) >= 3, alpha=0.3).argsort(1)[:, :3].to(device())

    def forward(x):
        return layer(x, expert_ids=ids)

    with (
        watching_replicas() as replicated,
        patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as transfers,
    ):
        forward(x).square().sum().backward()
    assert replicated.called == ("max_rank_load" in options)
    return {
        "hooks": sorted(hooks),
        "writes": max(each.main_grad._version for each in (layer.experts.weight1, layer.experts.weight2)),
        "main_grad": layer.experts.weight1.main_grad.clone(),
        "sent": sum(call.args[1].nbytes for call in transfers.mock_calls),
        "held": held_bytes(forward, x, layer.parameters()),
        "syncs": count_syncs(lambda: forward(x).sum().backward()),
    }


def _same_costs(options):
    whole, chunked = _costs(1, options), _costs(4, options)
    assert_near(chunked["main_grad"], whole["main_grad"])
    for name in ("hooks", "writes", "syncs", "sent"):
        assert chunked[name] == whole[name], (name, chunked[name], whole[name])
    assert 0 <= chunked["held"] - whole["held"] <= 2 * 3 * 4 * 4, (
        chunked["held"],
        whole["held"],
    )  # 3 more chunks' group ends


@pytest.mark.parametrize("options", [{}, {"max_rank_load": 1.0}], ids=str)
def test_chunks_add_no_sync_hook_or_write_and_no_row_sent_or_held(options):
    run_on(4, _same_costs, options)


def _twice_through_one_graph():
    """The first pass asks for no weight gradient, and must leave nothing that the later ones would add."""
    results = []
    for chunks in (1, 3):
        layer = layer_with(overlap_chunks=chunks)
        torch.manual_seed(dist.get_rank())
        x = randn(7, 6, grad=True)
        loss = layer(x).square().sum()
        loss.backward(inputs=[x], retain_graph=True)
        loss.backward(retain_graph=True)
        loss.backward()
        results.append({"dx": x.grad, **gradients(layer)})
    assert_near(*results)


def test_a_graph_that_is_kept_gives_each_pass_its_own_gradients():
    run_on(4, _twice_through_one_graph)


def _asking_only_for_dx():
    layer = layer_with(overlap_chunks=3)
    rows = weakref.WeakSet()
    layer.experts.register_forward_pre_hook(lambda _, args: rows.add(args[0].untyped_storage()))
    x = randn(7, 6, grad=True)
    y = layer(x)
    before = len(rows)
    torch.autograd.grad(y.sum(), x)
    return before, len(rows)


def test_a_pass_that_asks_for_no_weight_gradient_keeps_no_rows_for_one():
    assert run_on(4, _asking_only_for_dx) == [(3, 0)] * 4


def _adapted_weights_alive(options):
    """As under PEFT, each call adds an adapter to a copy of the weights."""
    layer = layer_with(**options)
    adapter = Shifted(randn(1, grad=True))
    parametrize.register_parametrization(layer.experts, "weight1", adapter)
    copies = weakref.WeakSet()
    adapter.register_forward_hook(lambda _, args, copy: copies.add(copy.untyped_storage()))
    y = layer(randn(7, 6))
    assert copies
    y.sum().backward()
    after_backward = len(copies)
    y = checkpoint(layer, randn(7, 6), use_reentrant=False)
    return after_backward, len(copies)


@pytest.mark.parametrize("options", [{"overlap_chunks": 2}, {"overlap_dispatch_backward_with_experts_wgrad": True}])
def test_late_gradients_keep_no_adapted_weights_past_backward_or_a_checkpoint(options):
    assert run_on(4, _adapted_weights_alive, options) == [(0, 0)] * 4


def _under_fsdp():
    mesh = dp_and_ep()
    results = []
    for chunks in (1, 3):
        layer = make_layer(dataclasses.replace(BASE, overlap_chunks=chunks), mesh.get_group("ep"))
        fully_shard(layer.experts, mesh=mesh["dp"])
        torch.manual_seed(dist.get_rank())
        for _ in range(2):
            layer(randn(7, 6, grad=True)).square().sum().backward()
        results.append({name: each.to_local() for name, each in gradients(layer.experts).items()})
    assert_near(*results)


def test_fsdp_reduces_the_gradients_only_once_they_are_whole():
    run_on(4, _under_fsdp)


def _compiled():
    case = Case({"overlap_chunks": 2}, [5, 3, 0, 6], [0] * 4, hot_experts=4)
    with really_compiling():
        layer = layer_with(**case.options)
        layer.compile(backend="aot_eager")
        actual = across_ranks(layer, case)
    assert_near(actual, in_one_process(case))


@pytest.mark.slow
def test_in_a_compiled_layer():
    run_on(4, _compiled)


def _on_one_rank_only():
    layer = layer_with(overlap_chunks=1 + dist.get_rank() % 2)
    with pytest.raises(ValueError, match="overlap_chunks is 1 on rank 0 and 2 on rank 1"):
        layer(randn(3, 6), expert_ids=tensor([[0, 1, 2]] * 3))


def test_ranks_must_agree_on_it():
    run_on(4, _on_one_rank_only)


@pytest.mark.parametrize("chunks", [0, 65, None, True, 2.0, "2"], ids=repr)
def test_bad_numbers(chunks):
    with pytest.raises(ValueError, match=r"^overlap_chunks=.* from 1 to 64"):
        dataclasses.replace(BASE, overlap_chunks=chunks)
