"""Replay under checkpointing, against the plain layer that is given the same ids as `expert_ids`."""

import copy
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import moekit
from tests.ranks import device, run_on
from tests.tensors import assert_near, gradients, randn, tensor
from tests.unit_tests.moe.test_layer import make_layer, run

TOKENS = 9
INTEGERS = [torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32, torch.uint64]

reentrant = partial(checkpoint, use_reentrant=True)
non_reentrant = partial(checkpoint, use_reentrant=False)


def selective(function, x):
    def policy(ctx, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.clone.default else CheckpointPolicy.PREFER_RECOMPUTE

    return non_reentrant(function, x, context_fn=partial(create_selective_checkpoint_contexts, policy))


def offloading(function, x):
    def inside(x):
        x = x.sin().asin()  # so that something is left to recompute
        with torch.autograd.graph.save_on_cpu():
            x = x * x.new_ones(())
        return function(x)

    with torch.autograd.graph.save_on_cpu():
        return non_reentrant(inside, x)


def nested(outer, inner):
    return lambda function, x: outer(partial(inner, function), x)


KINDS = {
    "reentrant": reentrant,
    "non-reentrant": non_reentrant,
    "selective": selective,
    "offloading": offloading,
    "reentrant twice": nested(reentrant, reentrant),
    "non-reentrant twice": nested(non_reentrant, non_reentrant),
    "reentrant outside": nested(reentrant, non_reentrant),
    "reentrant inside": nested(non_reentrant, reentrant),
}


def some_ids():
    return randn(TOKENS, 6).topk(2).indices


def replaying(layer, ids):
    return nullcontext() if ids is None else moekit.replay_routing(layer, {"": ids})


def batches_in_flight(layer, checkpointed, backward, call=None):
    """Two replayed batches with a free one between, each through the layer twice. Returns results and expected ones."""
    call = layer if call is None else call
    inputs = [(randn(TOKENS, 10) / 4).requires_grad_() for _ in range(3)]
    routes = [some_ids(), None, some_ids()]

    def results():
        found = {name: each.clone() for name, each in gradients(layer).items()}
        found |= {f"dx{place}": x.grad for place, x in enumerate(inputs)}
        layer.zero_grad()
        for x in inputs:
            x.grad = None
        return found | {"load": moekit.collect_stats(layer)[0].tokens_per_expert}

    for x, ids in zip(inputs, routes, strict=True):
        layer(layer(x, expert_ids=ids), expert_ids=ids).square().sum().backward()
    expected = results()

    losses = []
    buffer = some_ids()
    for x, ids in zip(inputs, routes, strict=True):
        with replaying(layer, None if ids is None else buffer.copy_(ids)):
            losses.append(checkpointed(lambda x: call(call(x)), x).square().sum())
    if backward == "together, in another context":
        with replaying(layer, some_ids()):
            sum(losses).backward()
    else:
        for place in (1, 0, 2):
            losses[place].backward()
    return results(), expected


@pytest.mark.parametrize("backward", ["together, in another context", "apart"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_recompute_takes_its_own_routes(kind, backward):
    assert_near(*batches_in_flight(make_layer(), KINDS[kind], backward))


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant"])
@pytest.mark.parametrize("outer", [False, True])
def test_contexts_inside_the_checkpoint(kind, outer):
    layer = make_layer()
    x = randn(TOKENS, 10, grad=True)
    first = some_ids() if outer else None
    second = some_ids()

    def function(x):
        x = layer(x)
        with replaying(layer, second):
            x = layer(x)
        return layer(x)

    y = layer(layer(layer(x, expert_ids=first), expert_ids=second), expert_ids=first)
    (expected,) = torch.autograd.grad(y.sum(), x)
    with replaying(layer, first):
        y = KINDS[kind](function, x)
    y.sum().backward()
    assert_near(x.grad, expected)


class CopiesOf(torch.overrides.TorchFunctionMode):
    def __init__(self, original):
        super().__init__()
        self.original = original
        self.copies = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is torch.Tensor.clone and args[0] is self.original:
            self.copies.append(weakref.ref(result))
        return result


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant"])
def test_the_routes_live_as_long_as_the_graph(kind):
    layer = make_layer()
    x = randn(TOKENS, 10, grad=True)
    ids = some_ids()
    with replaying(layer, ids), CopiesOf(ids) as watcher:
        loss = KINDS[kind](layer, x).sum()
    (kept,) = watcher.copies
    assert kept() is not None
    loss.backward(retain_graph=True)
    once = x.grad.clone()
    loss.backward(retain_graph=True)
    assert_near(x.grad, 2 * once)
    del loss
    assert kept() is None


class WithoutCtx(torch.autograd.Function):
    """A checkpoint whose first pass cannot see its node."""

    @staticmethod
    def forward(function, x):
        return function(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.function, ctx.x = inputs

    @staticmethod
    def backward(ctx, dy):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            ctx.function(x).backward(dy)
        return None, x.grad


def test_an_unknown_kind_of_checkpoint_is_right_or_refused():
    layer = make_layer()
    x = randn(TOKENS, 10, grad=True)
    ids = some_ids()
    for routes in (ids, None):
        x.grad = None
        with replaying(layer, routes):
            WithoutCtx.apply(layer, x).square().sum().backward()
        assert_near(x.grad, run(layer, x, expert_ids=routes)["dx"])
    for later in (None, some_ids()):
        with replaying(layer, ids):
            y = WithoutCtx.apply(layer, x)
        with pytest.raises(RuntimeError, match="cannot tell which routes"), replaying(layer, later):
            y.sum().backward()


@pytest.mark.slow
def test_a_layer_compiles_to_one_graph_after_a_replay_and_beside_one():
    torch.compiler.reset()
    layer = make_layer()
    x = randn(TOKENS, 10, grad=True)
    expected = run(layer, x)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    compiled(x)
    with replaying(layer, some_ids()):
        pending = non_reentrant(layer, x)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_near(compiled(x), expected["y"])
        pending.sum().backward()
        assert_near(compiled(x), expected["y"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant"])
def test_a_compiled_layer_inside_a_checkpoint(kind):
    torch.compiler.reset()
    layer = make_layer()
    compiled = torch.compile(layer, backend="aot_eager")
    assert_near(*batches_in_flight(layer, KINDS[kind], "apart", compiled))


def test_a_copy_is_in_no_context():
    layer = make_layer()
    x = randn(TOKENS, 10)
    with replaying(layer, some_ids()):
        copied = copy.deepcopy(layer)
    assert_near(copied(x), layer(x))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_ids_of_any_integer_dtype(dtype):
    layer = make_layer()
    x = randn(TOKENS, 10)
    ids = some_ids()
    expected = run(layer, x, expert_ids=ids)
    assert_near(run(layer, x, expert_ids=ids.to(dtype)), expected)
    with replaying(layer, ids.to(dtype)):
        assert_near(run(layer, x), expected)
    weights = randn(TOKENS, 2), layer.experts.weight1, layer.experts.weight2
    assert_near(moekit.expert_mlp(x, ids.to(dtype), *weights), moekit.expert_mlp(x, ids, *weights))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint64], ids=str)
def test_the_largest_unsigned_id_is_no_unused_slot(dtype):
    layer = make_layer().cpu()  # on a GPU the check of the range ends the process
    with pytest.raises(ValueError, match="between 0 and 5"):
        layer(torch.ones(1, 10), expert_ids=torch.tensor([[0, -1]]).to(dtype))


def test_a_recording_of_something_else():
    layer = make_layer()
    with pytest.raises(ValueError, match="has the layers"):
        moekit.replay_routing(layer, {}).__enter__()
    with pytest.raises(ValueError, match="must be a tensor"):
        moekit.replay_routing(layer, {"": None}).__enter__()
    with pytest.raises(ValueError, match="must be integers"), replaying(layer, tensor([[True, False]])):
        layer(randn(1, 10))


CONTROLS = {
    "record_routing": lambda model: moekit.record_routing(model).__enter__(),
    "replay_routing": lambda model: moekit.replay_routing(model, {}).__enter__(),
    "collect_stats": moekit.collect_stats,
    "update_expert_bias": moekit.update_expert_bias,
    "set_aux_loss_scale": partial(moekit.set_aux_loss_scale, scale=0.5),
}


@pytest.mark.parametrize("control", CONTROLS)
def test_a_control_with_no_layer_is_an_error(control):
    with pytest.raises(ValueError, match=f"{control} found no"):
        CONTROLS[control](nn.Linear(2, 2))


def _on_a_dense_stage():
    return [control(nn.Linear(2, 2, device=device())) for control in CONTROLS.values()]


def test_a_dense_stage_of_a_pipeline_is_none():
    assert run_on(2, _on_a_dense_stage) == [[{}, None, [], None, None]] * 2
