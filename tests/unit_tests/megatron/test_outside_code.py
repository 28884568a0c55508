"""Hooks, wrappers and patches do to moekit's layer what they do to stock's."""

import copy
import functools
import gc
import warnings
import weakref
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe import experts as stock_experts
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe import router as stock_router
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher as StockDispatcher

import moekit
from moekit.megatron import Router, swap_moe
from tests.compiling import really_compiling
from tests.megatron_setup import Training, build_gpt, build_layer, make_config, slow_paths, start, stock_spec
from tests.ranks import device, run_on
from tests.tensors import assert_near, randn
from tests.unit_tests.megatron.test_gpt import SMALL_BUCKETS
from tests.unit_tests.megatron.test_layer import both_layers, run
from tests.unit_tests.megatron.test_lora import Adapted
from tests.unit_tests.megatron.test_specs import te_grouped_spec

FIELDS = {
    "gated_linear_unit": True,
    "activation_func": "silu",
    "add_bias_linear": False,
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_num_groups": 4,
    "moe_router_group_topk": 2,
    "moe_router_topk": 3,
    "moe_router_load_balancing_type": ["aux_loss", "global_aux_loss"],
    "moe_aux_loss_coeff": [0.5, 0.3],
    "moe_z_loss_coeff": 0.1,
}
PADDABLE = FIELDS | {"moe_router_enable_expert_bias": False}  # 0.16.1's own router fails with both


def changing(owner, name, change):
    """Patches a function, so that `change` is applied to its result. The patch passes for the original."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(*args, **kwargs):
        return change(original(*args, **kwargs))

    return mock.patch.object(owner, name, patched)


def rolled(pair):
    return tuple(each.roll(1, 1) for each in pair)


def doubled(pair):
    return pair[0] * 2, pair[1]


def edited_source():
    """As if a line had been added to Megatron's file, with an import of outside code inside the function."""
    source = f"""
def topk_routing_with_score_function(*args, **kwargs):
    from {__name__} import rolled
    return rolled(original(*args, **kwargs))
"""
    scope = {"__name__": moe_utils.__name__, "original": moe_utils.topk_routing_with_score_function}
    exec(source, scope)
    return mock.patch.object(
        stock_router, "topk_routing_with_score_function", scope["topk_routing_with_score_function"]
    )


class AroundRouter(torch.nn.Module):
    """Adds to the logits, and never calls the router itself."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.shift = torch.nn.Parameter(torch.linspace(-1, 1, 8, device=device()))

    def forward(self, x, *args, **kwargs):
        return self.inner.routing(self.inner.gating(self.inner.apply_input_jitter(x)) + self.shift, *args, **kwargs)


class AroundExpert(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, rows, probs):
        return doubled(self.inner(rows, probs))


class ReplayOfOurOwn:
    def get_replay_topk(self, scores, k, *_, **__):
        ids = torch.arange(k, device=scores.device).expand(len(scores), k)
        return scores.gather(1, ids), ids


def expert(layer):
    return layer.experts.local_experts[1]


def adapt(layer):
    a, b = (torch.linspace(-1, 1, size, device=device()) for size in (2 * 16, 24 * 2))
    expert(layer).linear_fc1 = Adapted(expert(layer).linear_fc1, a.view(2, 16), b.view(24, 2))


def double_output(module, args, output):
    return doubled(output)


def give_own_config(layer):
    expert(layer).config = copy.copy(layer.config)
    expert(layer).config.glu_linear_offset = 1.0


def hide_weight(layer):
    linear = expert(layer).linear_fc1
    vars(linear)["weight"] = linear.weight.detach() * 2


# Each changes one layer for good.
CHANGES = {
    "router hook": lambda layer: layer.router.register_forward_hook(lambda _, args, maps: rolled(maps)),
    "router pre-hook": lambda layer: layer.router.register_forward_pre_hook(lambda _, args: (-args[0], *args[1:])),
    "router backward hook": lambda layer: layer.router.register_full_backward_hook(
        lambda _, grads, __: (grads[0] * 50, *grads[1:])
    ),
    "fewer routes": lambda layer: layer.router.register_forward_hook(
        lambda _, args, maps: (maps[0] * (torch.arange(8, device=device()) > 1), maps[1])
    ),
    "instance forward": lambda layer: changing(layer.router, "forward", rolled).start(),
    "instance routing": lambda layer: changing(layer.router, "routing", rolled).start(),
    "instance gating": lambda layer: changing(layer.router, "gating", torch.neg).start(),
    "instance setting": lambda layer: setattr(layer.router, "score_function", "softmax"),
    "another replay": lambda layer: setattr(layer.router, "router_replay", ReplayOfOurOwn()),
    "router wrapper": lambda layer: setattr(layer, "router", AroundRouter(layer.router)),
    "experts hook": lambda layer: layer.experts.register_forward_hook(double_output),
    "experts pre-hook": lambda layer: layer.experts.register_forward_pre_hook(lambda _, a: (a[0], a[1], a[2] ** 2)),
    "expert hook": lambda layer: expert(layer).register_forward_hook(double_output),
    "expert wrapper": lambda layer: layer.experts.local_experts.__setitem__(1, AroundExpert(expert(layer))),
    "linear hook": lambda layer: expert(layer).linear_fc2.register_forward_hook(double_output),
    "linear backward hook": lambda layer: expert(layer).linear_fc2.register_full_backward_hook(
        lambda _, grads, __: (grads[0] * 3,)
    ),
    "linear forward": lambda layer: changing(expert(layer).linear_fc1, "forward", doubled).start(),
    "linear method": lambda layer: changing(expert(layer).linear_fc1, "_forward_impl", torch.neg).start(),
    "linear wrapper": adapt,
    "linear call": lambda layer: changing(expert(layer).linear_fc1, "_call_impl", doubled).start(),
    "linear bias": lambda layer: setattr(
        expert(layer).linear_fc1, "bias", torch.nn.Parameter(torch.ones(24, device=device()))
    ),
    "linear weight": hide_weight,
    "expert config": give_own_config,
}
# Each changes all layers, for the length of a block.
PATCHES = {
    "TopKRouter.forward": lambda: changing(TopKRouter, "forward", rolled),
    "TopKRouter.routing": lambda: changing(TopKRouter, "routing", rolled),
    "Router.gating is": lambda: mock.patch.object(stock_router.Router, "gating", torch.no_grad()(TopKRouter.gating)),
    "TopKRouter.apply_input_jitter": lambda: mock.patch.object(
        TopKRouter, "apply_input_jitter", functools.partialmethod(lambda self, factor, x: x * factor, -1)
    ),
    "Router.gating": lambda: changing(stock_router.Router, "gating", torch.neg),
    "router.topk_routing_with_score_function": lambda: changing(
        stock_router, "topk_routing_with_score_function", rolled
    ),
    "router.switch_load_balancing_loss_func": lambda: mock.patch.object(
        stock_router, "switch_load_balancing_loss_func", side_effect=lambda probs, **_: probs.square().sum()
    ),
    "moe_utils.group_limited_topk": lambda: changing(moe_utils, "group_limited_topk", lambda r: (r[0], 7 - r[1])),
    "topk_routing_with_score_function": edited_source,
    "SequentialMLP.forward": lambda: changing(stock_experts.SequentialMLP, "forward", doubled),
    "MLP.forward": lambda: changing(MLP, "forward", doubled),
    "ColumnParallelLinear.forward": lambda: changing(ColumnParallelLinear, "forward", doubled),
    "a hook on all modules": lambda: torch.nn.modules.module.register_module_forward_hook(
        lambda module, args, output: doubled(output) if isinstance(module, RowParallelLinear) else None
    ),
}


def results_of(layer, x, dy):
    layer.zero_grad()
    found = {name: 0 if each is None else each for name, each in run(layer, x, dy).items()}
    router = next(each for each in layer.modules() if isinstance(each, TopKRouter))
    for name in ("local_tokens_per_expert", "global_tokens_per_expert", "ga_steps"):
        found[name] = getattr(router, name).clone()
    router.local_tokens_per_expert.zero_()
    router.reset_global_aux_loss_tracker()
    return found


def _touched(name, options):
    ours, stock = both_layers(2, FIELDS, **options)
    x, dy = randn(9, 2, 16), randn(9, 2, 16)
    before = results_of(ours, x, dy)
    assert slow_paths() == []
    moekit.collect_stats(ours)
    for layer in (ours, stock) if name in CHANGES else ():
        CHANGES[name](layer)
    with PATCHES.get(name, nullcontext)(), warnings.catch_warnings(record=True, action="always") as caught:
        after = results_of(ours, x, dy)
        assert_near(after, results_of(stock, x, dy))
        assert_near(results_of(ours, x, dy), after)
    assert (after["dx"] - before["dx"]).abs().max() > 1e-3
    assert int(moekit.collect_stats(ours)[0].tokens_per_expert.sum()) == 2 * 18 * 3
    said = [str(each.message) for each in caught if "moekit" in str(each.message)]
    assert sorted(said) == slow_paths()  # each of them once
    if name in PATCHES:
        assert any(name in line for line in said)
        assert_near(results_of(ours, x, dy), before)
        assert not ours.experts.has_outside_code()


@pytest.mark.parametrize("name", [*CHANGES, *PATCHES])
def test_it_takes_effect_as_on_stock(name):
    run_on(2, _touched, name, {})


@pytest.mark.parametrize("options", [{"dispatcher": "stock"}, {"max_rows_per_pass": 7}], ids=str)
@pytest.mark.parametrize("name", ["router hook", "TopKRouter.routing", "linear wrapper"])
def test_it_takes_effect_with_other_dispatchers(name, options):
    run_on(2, _touched, name, options)


def _patched_layer():
    x = randn(9, 2, 16)
    for patch in (changing(MoELayer, "postprocess", torch.neg), changing(StockDispatcher, "token_combine", torch.neg)):
        earlier, _ = both_layers(1, FIELDS)
        with patch:
            ours, stock = both_layers(1, FIELDS)
            assert_near(ours(x)[0], stock(x)[0])
            with pytest.raises(RuntimeError, match="is patched, and moekit's layer would skip"):
                earlier(x)
    with changing(earlier, "route", rolled), pytest.raises(RuntimeError, match=r"layer\.route is patched"):
        earlier(x)
    earlier.token_dispatcher.finalize_layer_output = torch.neg
    with pytest.raises(RuntimeError, match=r"token_dispatcher\.finalize_layer_output is patched"):
        earlier(x)

    mask = torch.arange(18, device=device()).view(2, 9) % 4 == 0
    ours, stock = both_layers(1, PADDABLE, dispatcher="stock")
    with changing(TopKRouter, "routing", rolled):
        assert_near(*(layer(x, padding_mask=mask)[0][~mask.T] for layer in (ours, stock)))


def test_a_patch_to_the_layer_or_its_dispatcher_keeps_stocks_or_raises():
    run_on(1, _patched_layer)


class HalfShared:
    def postprocess(self, output, shared_expert_output, **keywords):
        return super().postprocess(output, shared_expert_output / 2, **keywords)


class DoubledRows:
    def routed_experts_compute(self, hidden_states, probs, **keywords):
        return super().routed_experts_compute(hidden_states * 2, probs, **keywords)


class WithStocksSignature:
    def combine(self, output):
        return super().combine(output) * 2


def _subclass(mixin, options, refusal):
    plain, stock = both_layers(1, FIELDS | {"moe_shared_expert_intermediate_size": 8}, **options)
    stock.__class__ = type("Theirs", (mixin, MoELayer), {})
    ours = type("Ours", (mixin, moekit.megatron.MoELayer), {})(plain.config, plain.submodules, 1).to(device())
    ours.load_state_dict(stock.state_dict())
    x, dy = randn(9, 2, 16), randn(9, 2, 16)
    with pytest.raises(RuntimeError, match=refusal) if refusal else nullcontext():
        assert_near(run(ours, x, dy), run(stock, x, dy))


@pytest.mark.parametrize(
    ("mixin", "options", "refusal"),
    [
        (HalfShared, {"max_rows_per_pass": 7}, None),
        (DoubledRows, {}, None),
        (DoubledRows, {"max_rows_per_pass": 7}, "DoubledRows.routed_experts_compute would not see the rows"),
        (WithStocksSignature, {}, "WithStocksSignature.combine must pass on .* dispatcher='stock'"),
        (WithStocksSignature, {"dispatcher": "stock"}, None),
    ],
)
def test_a_subclasss_stage_takes_effect_or_raises(mixin, options, refusal):
    run_on(1, _subclass, mixin, options, refusal)


class WithOtherArguments(moekit.megatron.MoELayer):
    def __init__(self, tag, config, submodules):
        super().__init__(config, submodules, 1)


def _dispatcher_of_a_subclass():
    plain, _ = both_layers(1, FIELDS, dispatcher="stock")
    return type(WithOtherArguments("tag", plain.config, plain.submodules).token_dispatcher).__name__


def test_a_subclass_with_other_arguments_keeps_stocks_dispatcher_when_asked():
    assert run_on(1, _dispatcher_of_a_subclass) == ["MoEAlltoAllTokenDispatcher"]


def _with_a_method_of_the_experts():
    start()
    config = make_config(add_bias_linear=False)
    stock, ours = (build_layer(spec, config) for spec in (te_grouped_spec(), swap_moe(te_grouped_spec())))
    ours.load_state_dict(stock.state_dict())
    x = randn(9, 2, 16)
    before = ours(x)[0]
    for layer in (ours, stock):
        changing(layer.experts, "_apply_bias", torch.neg).start()
    assert_near(ours(x)[0], stock(x)[0])
    assert_near(ours(x)[0], -before)


def test_a_method_on_the_experts_instance_takes_effect():
    run_on(1, _with_a_method_of_the_experts)


def _gate_with_stocks_names():
    class Gate(Router):
        def __init__(self, config):
            super().__init__(config)
            self.gating = torch.nn.Linear(16, 8)
            self.topk = "its own"

        def logits(self, tokens, padding=None):
            return self.gating(tokens)

    start()
    router = Gate(make_config()).to(device())
    router(randn(9, 2, 16))[0].square().sum().backward()
    assert router.gating.weight.grad.any()
    assert Router(make_config(), device="meta").weight.is_meta


def test_a_gate_that_was_written_without_stocks_names_in_mind_keeps_its_own():
    run_on(1, _gate_with_stocks_names)


def _patched_constructor():
    original = TopKRouter.__init__

    def construct(self, *args, **kwargs):
        original(self, *args, **kwargs)
        self.weight.requires_grad_(False)
        self.register_forward_hook(lambda _, args, maps: rolled(maps))

    with mock.patch.object(TopKRouter, "__init__", construct):
        ours, stock = both_layers(1, FIELDS)
    x, dy = randn(9, 2, 16), randn(9, 2, 16)
    assert_near(run(ours, x, dy), run(stock, x, dy))
    return ours.router.weight.requires_grad


def test_a_patch_to_the_routers_constructor_takes_effect():
    assert run_on(1, _patched_constructor) == [False]


def _attributes():
    ours, stock = both_layers(1, FIELDS, initial_weights="stock")
    for mine, theirs in zip(ours.modules(), stock.modules(), strict=True):
        assert isinstance(mine, type(theirs))
        if mine is not ours:
            missing = [name for name in dir(theirs) if hasattr(theirs, name) and not hasattr(mine, name)]
            assert not missing, missing
    assert [type(each) for each in expert(ours).modules()] == [MLP, ColumnParallelLinear, RowParallelLinear]
    linear = expert(ours).linear_fc1
    assert (linear.input_size, linear.output_size, linear.config) == (16, 24, ours.config)
    assert ours.config.perform_initialization  # which an adapter reads from the linear's config


def test_the_parts_have_stocks_types_and_attributes():
    run_on(1, _attributes)


def _with_padding():
    ours, stock = both_layers(1, PADDABLE)
    x, mask, seen = randn(9, 2, 16), torch.arange(18, device=device()).view(2, 9) % 4 == 0, []
    expected = ours(x, padding_mask=mask)[0]
    for layer in (ours, stock):
        layer.router.register_forward_hook(lambda _, *call: seen.append(call), with_kwargs=True)
    assert_near(ours(x, padding_mask=mask)[0], expected)
    stock(x, padding_mask=mask)
    (args, kwargs, maps), (stock_args, stock_kwargs, stock_maps) = seen
    assert kwargs == stock_kwargs
    for actual, wanted in zip((*args, *maps), (*stock_args, *stock_maps), strict=True):
        assert_near(actual, wanted)


def test_a_router_hook_gets_stocks_arguments_and_maps_with_padding_too():
    run_on(1, _with_padding)


def _refusals():
    start()
    config = make_config(add_bias_linear=False, moe_router_num_groups=2, moe_router_group_topk=1)
    x = randn(9, 2, 16)
    layer = build_layer(swap_moe(stock_spec(config)), config)
    with changing(TopKRouter, "routing", rolled):
        with pytest.raises(ValueError, match=r"TopKRouter\.routing needs .* cannot do a group_score"):
            build_layer(swap_moe(stock_spec(config), group_score="max"), config)(x)
        with pytest.raises(ValueError, match="cannot do record_routing"), moekit.record_routing(layer):
            layer(x)
    layer.router.register_forward_hook(lambda _, args, maps: (maps[0] + 1, torch.ones_like(maps[1])))
    with pytest.raises(ValueError, match="more than moe_router_topk=2 experts"):
        layer(x)


def test_what_cannot_take_effect_raises():
    run_on(1, _refusals)


def _own_subclass():
    class Negated(Router):
        def gating(self, x):
            return -super().gating(x)

    ours, stock = both_layers(1, FIELDS)
    x = randn(9, 2, 16)
    for layer in (ours, stock):
        layer(x)
    ours.router.__class__ = Negated
    changing(stock.router, "gating", torch.neg).start()
    assert_near(ours(x)[0], stock(x)[0])


def test_a_subclass_may_override_stocks_methods():
    run_on(1, _own_subclass)


def _grouped_linears():
    start(2)
    config = make_config(2, gated_linear_unit=True, activation_func=F.silu)
    ours, stock = (build_layer(spec, config) for spec in (swap_moe(te_grouped_spec()), te_grouped_spec()))
    ours.load_state_dict(stock.state_dict())
    torch.manual_seed(dist.get_rank())
    x, dy, counts = randn(9, 2, 16), randn(9, 2, 16), []
    assert not ours.experts.has_outside_code()
    for layer in (ours, stock):
        layer.experts.linear_fc1.register_forward_hook(lambda _, args, output: counts.append(args[1]))
        layer.experts.linear_fc2.register_forward_hook(double_output)
    assert_near(run(ours, x, dy), run(stock, x, dy))
    assert counts[0] == counts[1]  # a list, which is what the dump of tokens per expert records


def test_hooks_on_grouped_linears_get_the_tokens_per_expert():
    run_on(2, _grouped_linears)


def _training_with_adapters(fusion):
    """A hook that comes and goes makes the two paths share a step."""
    start(2)
    config = make_config(2, gated_linear_unit=True, activation_func=F.silu, moe_aux_loss_coeff=0.1)
    ours, stock = (build_gpt(copy.copy(config), ours) for ours in (True, False))
    ours.load_state_dict(stock.state_dict())
    for gpt in (ours, stock):
        adapt(gpt.decoder.layers[0].mlp)
        for parameter in (expert(gpt.decoder.layers[0].mlp).linear_fc1.get_parameter(name) for name in "ab"):
            parameter.allreduce = False
    handles = []

    def toggle(*_):
        linear = expert(ours.decoder.layers[1].mlp).linear_fc1
        handles.pop().remove() if handles else handles.append(linear.register_forward_hook(lambda *_: None))

    ours.register_forward_hook(toggle)
    trainings = [Training(gpt, **SMALL_BUCKETS) for gpt in (ours, stock)]
    ours.config.gradient_accumulation_fusion = fusion
    for step in range(3):
        assert_near(*(each.step(step) for each in trainings))


@pytest.mark.parametrize("fusion", [False, True])
def test_training_with_wrappers_matches_stock(fusion):
    run_on(4, _training_with_adapters, fusion)


def _by_hand(kind):
    ours, _ = both_layers(2, FIELDS | {"moe_token_dispatcher_type": kind})
    x, dispatcher = randn(9, 2, 16), ours.token_dispatcher
    probs, routing_map = ours.router(x)
    sent = dispatcher.token_dispatch(*dispatcher.dispatch_preprocess(x, routing_map, probs))
    rows, _ = ours.experts(*dispatcher.dispatch_postprocess(*sent))
    assert_near(
        dispatcher.combine_postprocess(dispatcher.token_combine(dispatcher.combine_preprocess(rows))), ours(x)[0]
    )
    with (
        changing(dispatcher, "token_combine", torch.neg),
        pytest.raises(RuntimeError, match="token_combine is patched"),
    ):
        ours(x)


@pytest.mark.parametrize("kind", ["alltoall", "allgather"])
def test_the_dispatcher_has_stocks_six_steps(kind):
    run_on(2, _by_hand, kind)


def _read_dispatcher(ep, layout):
    ours, stock = both_layers(ep, FIELDS, layout=layout)
    groups = ("ep_group", "ep_size", "tp_group", "tp_size", "tp_rank", "tp_ep_group")
    for name in ("config", "num_local_experts", "local_expert_indices", "shared_experts", *groups):
        assert getattr(ours.token_dispatcher, name) == getattr(stock.token_dispatcher, name), name
    with pytest.raises(AttributeError, match=r"'input_splits'.*dispatcher='stock'"):
        _ = ours.token_dispatcher.input_splits


@pytest.mark.parametrize(("ep", "layout"), [(2, {"tp": 2, "etp": 1}), (1, {"tp": 2})], ids=["ep", "expert tp"])
def test_the_dispatcher_has_stocks_layout_and_says_how_to_get_the_rest(ep, layout):
    run_on(2, _read_dispatcher, ep, layout)


def _same_input(dtype):
    start(tp=4)
    fields = {"moe_token_dispatcher_type": "allgather", "moe_router_dtype": "fp32", "add_bias_linear": False}
    config = make_config(num_attention_heads=4, sequence_parallel=False, params_dtype=dtype, **fields)
    layer = build_layer(swap_moe(stock_spec(config)), config).eval()
    with torch.no_grad():
        return layer(randn(50, 2, 16, dtype=dtype))[0].cpu()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_tensor_parallel_ranks_with_one_input_get_the_same_bits(dtype):
    first, *others = run_on(4, _same_input, dtype)
    assert first.any()
    assert all(torch.equal(first, other) for other in others)


def _copied():
    ours, _ = both_layers(2, FIELDS)
    x, dy = randn(9, 2, 16), randn(9, 2, 16)
    with torch.inference_mode():
        twin = copy.deepcopy(ours)
    assert_near(results_of(twin, x, dy), results_of(ours, x, dy))
    assert slow_paths() == []


def test_a_deep_copy_talks_over_the_same_groups():
    run_on(2, _copied)


def _checked_before():
    start()
    router = Router(make_config()).to(device())
    x = randn(9, 2, 16)
    _, routing_map = router(x)
    twin = copy.copy(router)
    twin.topk = 3
    assert (routing_map.sum(), twin(x)[1].sum(), router(x)[1].sum()) == (18 * 2, 18 * 3, 18 * 2)

    weight = weakref.ref(router.weight)
    gc.disable()
    try:
        del router, twin, _
        assert weight() is None
    finally:
        gc.enable()


def test_a_cached_check_neither_serves_a_copy_nor_keeps_the_router_alive():
    run_on(1, _checked_before)


def _compiled():
    ours, _ = both_layers(1, {"moe_aux_loss_coeff": 0.0})
    other, stock = both_layers(1, {"moe_aux_loss_coeff": 0.0})
    x = randn(9, 2, 16)
    # Without that setting, torch 2.11 guards no module's empty hooks, be it moekit's or not.
    with really_compiling(), torch._dynamo.config.patch(skip_nnmodule_hook_guards=False):
        assert_near(torch.compile(ours.eval(), backend="eager", fullgraph=True)(x)[0], ours(x)[0])
        for layer in (other.eval(), stock.eval()):  # which must not get the first one's graph
            CHANGES["linear hook"](layer)
            CHANGES["router hook"](layer)
        assert_near(torch.compile(other, backend="eager")(x)[0], stock(x)[0])


@pytest.mark.slow
def test_an_untouched_layer_compiles_as_one_graph():
    run_on(1, _compiled)
