"""Chunks, ranks that disagree, and a long run of awkward batches."""

import dataclasses
import gc
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils import parametrize

import moekit
from moekit.distributed.collectives import AllToAll
from tests.ranks import device, run_on
from tests.tensors import assert_near, gradients, randn, tensor
from tests.unit_tests.token_dispatcher.test_all_to_all import CONFIG, make_layer


def _all_to_rank_0(most_rows, group, autocast=False):
    layer = make_layer(dataclasses.replace(CONFIG, max_rows_per_pass=most_rows), dist.group.WORLD if group else None)
    torch.manual_seed(dist.get_rank())
    x, calls = randn(8, 6, grad=True), []
    layer.experts.register_forward_pre_hook(lambda _, inputs: calls.append(len(inputs[0])))
    with torch.autocast(device().type, torch.bfloat16, autocast):
        y = layer(x, expert_ids=tensor([[0, -1, -1]] * 8))
    in_forward = list(calls)
    y.square().sum().backward()
    assert moekit.collect_stats(layer)[0].dropped == 16  # the two slots that name no expert
    return {"y": y.detach(), "dx": x.grad, **gradients(layer)}, in_forward, len(calls)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("group", "chunks"), [(True, 4), (False, 2)])
def test_skew_is_worked_off_in_chunks_of_which_one_is_kept(group, chunks, autocast):
    bounded, whole = (run_on(2, _all_to_rank_0, most, group, autocast) for most in (4, None))
    for (actual, *_), (expected, *_) in zip(bounded, whole, strict=True):
        assert_near(actual, expected, torch.bfloat16 if autocast else torch.float32)
    assert bounded[0][1:] == ([4] * chunks, 2 * chunks - 1)


def _rows_still_held(max_rows):
    layer = make_layer(dataclasses.replace(CONFIG, max_rows_per_pass=max_rows), dist.group.WORLD)
    rows = []
    layer.experts.register_forward_pre_hook(lambda _, inputs: rows.append(StorageWeakRef(inputs[0].untyped_storage())))
    y = layer(randn(8, 6, grad=True), expert_ids=tensor([[0, -1, -1]] * 8))
    held = [not each.expired() for each in rows]
    y.sum().backward()
    return held


def test_only_the_last_chunks_rows_are_held_for_backward():
    assert run_on(2, _rows_still_held, 4)[0] == [False, False, False, True]


def _with_the_skew_in_a_few_tokens():
    """Two chunks would do if the rows were spread evenly. But all are those of each rank's first four tokens."""
    results = []
    ids = tensor([[0, -1, -1]] * 4 + [[-1, -1, -1]] * 4)
    for max_rows in (4, None):
        layer = make_layer(dataclasses.replace(CONFIG, max_rows_per_pass=max_rows), dist.group.WORLD)
        sizes = []
        layer.experts.register_forward_pre_hook(lambda _, inputs, sizes=sizes: sizes.append(len(inputs[0])))
        x = randn(8, 6, grad=True)
        loss = layer(x, expert_ids=ids).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        results.append({"dx": x.grad, **gradients(layer)})
        assert max(sizes) <= (max_rows or 8)
    assert_near(*results)


def test_the_bound_holds_for_uneven_chunks_and_backward_may_run_twice():
    run_on(2, _with_the_skew_in_a_few_tokens)


def test_chunks_recompute_with_parameters_that_are_gone_by_backward():
    x, results = randn(5, 6, grad=True), []
    for most_rows in (2, None):
        layer = make_layer(dataclasses.replace(CONFIG, max_rows_per_pass=most_rows), None)
        own = dict(layer.named_parameters())
        y = torch.func.functional_call(layer, {name: each * 2 for name, each in own.items()}, x)
        results.append(dict(zip(["x", *own], torch.autograd.grad(y.square().sum(), [x, *own.values()]), strict=True)))
        assert all(each is own[name] for name, each in layer.named_parameters())
    assert_near(*results)


class Shifted(torch.nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.shift = shift

    def forward(self, weight):
        return weight + self.shift


@pytest.mark.parametrize("x_trains", [False, True])
def test_chunks_refuse_a_parametrization_that_is_gone_by_backward(x_trains):
    """PEFT adapts stacked experts in this way."""
    layer = make_layer(dataclasses.replace(CONFIG, max_rows_per_pass=2), None).requires_grad_(False)
    parametrize.register_parametrization(layer.experts, "weight1", Shifted(randn(1, grad=True)))
    y = layer(randn(5, 6, grad=x_trains))
    parametrize.remove_parametrizations(layer.experts, "weight1", leave_parametrized=False)
    with pytest.raises(RuntimeError, match="parameters are swapped"):
        y.sum().backward()


def _order_of_events(fields):
    layer, events, start = make_layer(dataclasses.replace(CONFIG, **fields), dist.group.WORLD), [], AllToAll.start

    def watched(exchange, rows):
        if rows.shape[1] == 2 * CONFIG.moe_router_topk:  # the routes, where they travel apart from the rows
            return start(exchange, rows)
        arrival = start(exchange, rows)
        events.append("(")
        return lambda: events.append(")") or arrival()

    module = layer.shared_experts or layer.experts
    module.register_forward_pre_hook(lambda *_: events.append("work"))
    if layer.shared_experts:
        module.linear_fc1.register_full_backward_hook(lambda *_: events.append("work"))
    with patch.object(AllToAll, "start", watched):
        y = layer(randn(6, 5, grad=True), expert_ids=tensor([[0, 4, -1]] * 6))
        if layer.shared_experts:
            events.append("|")
            y.sum().backward()
    return "".join(events)


def test_the_shared_expert_runs_while_the_tokens_and_their_gradients_travel():
    fields = {"hidden_size": 5, "moe_shared_expert_intermediate_size": 4, "moe_shared_expert_overlap": True}
    assert run_on(2, _order_of_events, fields) == ["(work)()|()(work)"] * 2


def test_a_chunk_runs_while_the_next_one_travels():
    # The first chunk arrives. Then twice: the next sets out, this one is computed, the next arrives, this goes back.
    assert run_on(2, _order_of_events, {"hidden_size": 5, "max_rows_per_pass": 4}) == ["()(work)()(work)()work()"] * 2


def _disagreeing(fields, dtype):
    odd = dist.get_rank() == 1
    layer = make_layer(dataclasses.replace(CONFIG, **fields if odd else {}), dist.group.WORLD)
    x = randn(3, layer.config.hidden_size, dtype=dtype if odd else torch.float32)
    with pytest.raises(ValueError, match="disagree") as error:
        layer.to(x.dtype)(x)
    return str(error.value)


@pytest.mark.parametrize(
    ("fields", "dtype", "message"),
    [
        ({"num_moe_experts": 4}, torch.float32, "num_moe_experts is 8 on rank 0 and 4 on rank 1"),
        ({"hidden_size": 7}, torch.float32, "hidden_size is 6 on rank 0 and 7 on rank 1"),
        ({"activation_func": torch.tanh}, torch.float32, "activation_func is 'silu' on rank 0 and 'tanh'"),
        ({"moe_token_dispatcher_type": "allgather"}, torch.float32, "moe_token_dispatcher_type is 'alltoall'"),
        ({"max_rows_per_pass": 2}, torch.float32, "max_rows_per_pass is None on rank 0 and 2"),
        ({"moe_router_load_balancing_type": "global_aux_loss"}, torch.float32, "'aux_loss' on rank 0 and 'global"),
        ({}, torch.bfloat16, "the input's dtype is torch.float32 on rank 0 and torch.bfloat16"),
    ],
)
def test_ranks_that_disagree_all_say_so(fields, dtype, message):
    assert all(message in each for each in run_on(2, _disagreeing, fields, dtype))


def live_tensors():
    gc.collect()
    storages = {each.untyped_storage() for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)}
    return len(storages), sum(each.nbytes() for each in storages)


def _stress(fields):
    fields |= {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
    config = dataclasses.replace(
        CONFIG, **fields, moe_shared_expert_intermediate_size=4, moe_shared_expert_overlap=True
    )
    layer, whole = (
        make_layer(config, dist.group.WORLD),
        make_layer(dataclasses.replace(config, max_rows_per_pass=None), None),
    )
    torch.manual_seed(dist.get_rank())

    def step():
        count = [0, 1, 9, 40][torch.randint(4, ())]
        x, padding, spoilt = randn(count, 6) + 5 * randn(6) * (randn() > 0), randn(count) > 0.8, randn(count) > 2.5
        x = x.masked_fill((padding | spoilt)[:, None], torch.nan).requires_grad_()
        y = layer(x, padding)
        y.nan_to_num().square().sum().backward()
        assert torch.equal(y.isnan().any(1), spoilt & ~padding)
        with torch.no_grad():
            assert_near(y.nan_to_num(), whole(x, padding).nan_to_num())
        moekit.update_expert_bias(layer)
        whole.router.expert_bias.copy_(layer.router.expert_bias)
        layer.zero_grad()

    step()
    before = live_tensors()
    for _ in range(200):
        step()
    return before == live_tensors()


@pytest.mark.parametrize("fields", [{"max_rows_per_pass": 30}, {"moe_token_dispatcher_type": "allgather"}], ids=str)
@pytest.mark.slow
@pytest.mark.any_version
def test_hundreds_of_awkward_steps_neither_hang_nor_leak(fields):
    assert all(run_on(4, _stress, fields))
