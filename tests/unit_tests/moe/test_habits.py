"""The layer's options, crossed with what PyTorch's users do to modules, against the plain eager layer."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import moekit
from tests.compiling import really_compiling
from tests.crossings import exhaustive
from tests.ranks import run_on
from tests.tensors import assert_near
from tests.unit_tests.moe.habits import BIASED, make_layer, side_effects, step, tokens

OPTIONS = [
    st.sampled_from([{}, {"moe_router_pre_softmax": True}, BIASED]),
    st.sampled_from(["aux_loss", "seq_aux_loss", "global_aux_loss"]).map(
        lambda kind: {"moe_router_load_balancing_type": kind, "moe_z_loss_coeff": 0.1}
    ),
    st.sampled_from(
        [{}, {"moe_expert_capacity_factor": 0.8}, {"moe_router_num_groups": 2, "moe_router_group_topk": 1}]
    ),
    st.sampled_from([{}, {"moe_shared_expert_intermediate_size": 4, "moe_shared_expert_overlap": True}]),
    st.sampled_from([{}, {"moe_grouped_gemm": False}, {"moe_token_dispatcher_type": "allgather"}]),
]


def selective(saves):
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if saves(op) else CheckpointPolicy.PREFER_RECOMPUTE

    return partial(checkpoint, use_reentrant=False, context_fn=partial(create_selective_checkpoint_contexts, policy))


CHECKPOINTS = {
    "none": lambda call, x: call(x),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "not reentrant": partial(checkpoint, use_reentrant=False),
    "saving nothing": selective(lambda op: False),
    "saving products": selective(lambda op: "mm" in str(op) or "moekit" in str(op)),
    "saving all": selective(lambda op: not op._schema.is_mutable),
}


def copied_in_inference(layer):
    with torch.inference_mode():
        return copy.deepcopy(layer)


COPIES = {"none": lambda layer: layer, "deep": copy.deepcopy, "in inference": copied_in_inference}


def add_hooks(layer):
    layer.experts.weight1.register_hook(lambda grad: grad * 3)
    layer.experts.register_forward_hook(lambda module, args, output: output * 2)
    layer.router.register_forward_pre_hook(lambda module, args: (-args[0], *args[1:]))


def _crossed(fields, checkpointing, copying, hooks, replay, chunks, compiled=False):
    group = dist.group.WORLD if dist.get_world_size() > 1 else None
    plain = make_layer(group, **fields)
    layer = COPIES[copying](make_layer(group, **fields, max_rows_per_pass=7 if chunks else None))
    for each in (plain, layer) if hooks else ():
        add_hooks(each)
    places = torch.arange(18)
    ids = torch.stack([places, places + 1 + places % 3], 1) % 4 if replay else None
    call = torch.compile(layer, backend="aot_eager") if compiled else layer
    expected = step(plain, partial(plain, expert_ids=ids))
    compiling = really_compiling() if compiled else nullcontext()
    with compiling, moekit.replay_routing(layer, {"": ids}) if replay else nullcontext():
        actual = step(layer, partial(CHECKPOINTS[checkpointing], call))
    assert_near(actual, expected)


def cross(ranks, examples, compiled):
    @settings(max_examples=examples)
    @given(
        st.tuples(*OPTIONS).map(lambda parts: {name: value for part in parts for name, value in part.items()}),
        st.sampled_from(list(CHECKPOINTS)[: 3 if compiled else None]),
        st.sampled_from(list(COPIES)),
        st.booleans(),
        st.booleans(),
        st.booleans(),
    )
    def check(fields, checkpointing, copying, hooks, replay, chunks):
        run_on(ranks, _crossed, fields, checkpointing, copying, hooks, replay, chunks, compiled)

    check()


@pytest.mark.parametrize(("ranks", "examples"), [(1, 20), (2, 25), exhaustive(2, 70)])
def test_options_and_habits_give_the_plain_layers_step(ranks, examples):
    cross(ranks, examples, compiled=False)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "examples"), [(1, 3), exhaustive(2, 2)])
def test_and_so_they_do_compiled(ranks, examples):
    cross(ranks, examples, compiled=True)


@pytest.mark.slow
def test_a_compiled_layer_counts_a_batch_once_for_the_global_loss():
    fields = {"moe_router_load_balancing_type": "global_aux_loss"}
    run_on(1, _crossed, fields, "not reentrant", "none", False, False, False, True)


@pytest.mark.parametrize("policy", ["saving nothing", "saving all"])
@pytest.mark.parametrize(
    ("fields", "chunks"),
    [
        ({"moe_router_load_balancing_type": "global_aux_loss"}, False),
        ({}, True),
        ({"moe_router_load_balancing_type": "seq_aux_loss", "moe_expert_capacity_factor": 0.8}, False),
        ({"moe_router_load_balancing_type": "sinkhorn", "moe_aux_loss_coeff": 0}, False),
    ],
    ids=["global loss", "chunks", "capacity", "sinkhorn"],
)
def test_selective_checkpointing(fields, chunks, policy):
    run_on(1, _crossed, fields, policy, "none", False, False, chunks)


def test_dropout_in_a_hook_has_one_mask_in_forward_and_backward_of_the_chunks():
    """y is linear in `weight2` and the bias, so their gradients give back the forward pass's own value."""
    layer = make_layer(max_rows_per_pass=7, moe_aux_loss_coeff=0)
    layer.experts.register_forward_hook(lambda module, args, output: torch.nn.functional.dropout(output))
    total = layer(tokens()).sum()
    state = torch.get_rng_state()
    total.backward()
    assert_near(sum((each * each.grad).sum() for each in (layer.experts.weight2, layer.experts.bias2)), total)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_hook_that_trains_a_tensor_of_its_own_gets_the_gradient_of_all_chunks():
    def gradient(max_rows):
        layer = make_layer(max_rows_per_pass=max_rows)
        gain = torch.ones((), requires_grad=True)
        layer.experts.register_forward_hook(lambda module, args, output: output * gain)
        return torch.autograd.grad(layer(tokens()).square().sum(), gain)[0]

    assert_near(gradient(7), gradient(None))


def exported(layer, strict=False):
    length = torch.export.Dim("length", min=2, max=999)
    return torch.export.export(layer, (tokens(5).detach(),), dynamic_shapes=({1: length},), strict=strict).module()


TRACERS = {
    "export": exported,
    "strict export": partial(exported, strict=True),
    "compile": partial(torch.compile, backend="aot_eager", fullgraph=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_layer_trains_and_counts_as_the_eager_one_at_any_length(tracer):
    fields = BIASED | {"moe_router_load_balancing_type": "seq_aux_loss", "moe_expert_capacity_factor": 0.9}
    plain, layer = (make_layer(**fields) for _ in range(2))
    torch.compiler.reset()
    call = TRACERS[tracer](layer)
    for each in (plain, layer):
        moekit.set_aux_loss_scale(each, 3.0)
    assert_near(step(layer, call), step(plain))
    with torch.no_grad():  # which counts in the statistics, and not for the bias
        call(tokens())
        plain(tokens())
    assert_near(side_effects(layer), side_effects(plain))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"moe_router_load_balancing_type": "global_aux_loss"}, "global_aux_loss"),
        ({"moe_router_load_balancing_type": "sinkhorn", "moe_aux_loss_coeff": 0}, "Sinkhorn"),
        ({"max_rows_per_pass": 7}, "max_rows_per_pass"),
    ],
)
@pytest.mark.slow
def test_export_refuses_by_name_what_it_cannot_capture(fields, message):
    with pytest.raises(NotImplementedError, match=rf"torch\.export cannot capture .*{message}"):
        exported(make_layer(**fields))


@pytest.mark.slow
def test_a_layer_that_was_exported_without_gradients_refuses_backward():
    with torch.no_grad():
        call = exported(make_layer())
    with pytest.raises(RuntimeError, match="gradients off"):
        call(tokens()).sum().backward()


_FATAL_ON_A_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="a failed assert on a GPU ends its process")


@pytest.mark.parametrize("changes_outputs", [False, pytest.param(True, marks=_FATAL_ON_A_GPU)])
def test_chunks_with_a_hook_that_is_gone_by_backward(changes_outputs):
    expected = step(make_layer())
    layer = make_layer(max_rows_per_pass=5)
    x = tokens()
    with layer.experts.register_forward_hook(lambda module, args, rows: rows * 2 if changes_outputs else None):
        loss = layer(x).square().sum()
    if not changes_outputs:
        loss.backward()
        assert_near(x.grad, expected["dx"])
    else:
        with pytest.raises(RuntimeError, match="they now give other outputs"):
            loss.backward()
