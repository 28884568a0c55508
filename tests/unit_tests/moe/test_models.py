"""The options of newer models in the core layer, against their definitions in float64."""

import dataclasses
import gc
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import moekit
from moekit.conversion.mlps import plain_activation
from moekit.distributed import collectives
from moekit.kernels.experts import cpu, op
from tests.crossings import exhaustive
from tests.ranks import device, run_on
from tests.tensors import assert_near, gradients, poisoned_memory, randn
from tests.unit_tests.moe.habits import make_layer, step, tokens
from tests.unit_tests.moe.test_state import world_mesh

LATENT = {"moe_latent_size": 6, "moe_use_norm_before_up_proj": True, "moe_shared_expert_intermediate_size": 5}
CLAMPS = {"activation_func_tanh_clamp_scale": 0.7, "activation_func_tanh_clamp_scale_linear": 1.5}
KIMI = LATENT | CLAMPS | {"moe_mlp_glu_interleave_size": 2, "glu_linear_offset": 0.5, "normalization": "RMSNorm"}
PLAIN = {"gated_linear_unit": False}
OVERLAP = {"overlap_dispatch_backward_with_experts_wgrad": True}
MODELS = {
    "Kimi K3": KIMI,
    "interleaved, with a hard clamp": {"moe_mlp_glu_interleave_size": 4, "activation_func_clamp_value": 0.8},
    "a clamp before tanh GELU": PLAIN
    | {"activation_func": partial(F.gelu, approximate="tanh"), "activation_func_tanh_clamp_scale": 2.0},
    "a wide clamp": {"activation_func_tanh_clamp_scale": 1e4, "activation_func_tanh_clamp_scale_linear": 7.0},
}
KINDS = [{"moe_grouped_gemm": False}, {"backend": "cpu"}, {"backend": "grouped_mm"}, {"backend": "triton"}]


def activation_by_definition(z, config, run=None):
    def soft(values, scale):
        return values if scale is None else scale * (values / scale).tanh()

    scale = config.activation_func_tanh_clamp_scale
    if not config.gated_linear_unit:
        return config.activation_func(soft(z, scale))
    width = z.shape[-1] // 2
    run = run or width
    gates = [2 * run * (unit // run) + unit % run for unit in range(width)]
    gate, up = z[..., gates], z[..., [each + run for each in gates]]
    if limit := config.activation_func_clamp_value:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    up = soft(up, config.activation_func_tanh_clamp_scale_linear)
    return soft(gate, scale) * gate.sigmoid() * (up + config.glu_linear_offset)


def by_definition(config, p, x):
    """Every token through every expert. `p` has the layer's parameters by name."""

    def linear(name, rows):
        return rows @ p[f"{name}.weight"].T + p[f"{name}.bias"]

    best = (x @ p["router.weight"].T).topk(2)
    probs = x.new_zeros(len(x), 4).scatter(1, best.indices, best.values.softmax(1))
    narrow = linear("fc1_latent_proj", x) if config.moe_latent_size else x
    z = torch.einsum("th,ezh->tez", narrow, p["experts.weight1"]) + p["experts.bias1"]
    a = activation_by_definition(z, config, config.moe_mlp_glu_interleave_size)
    y = torch.einsum("te,teh->th", probs, torch.einsum("tef,ehf->teh", a, p["experts.weight2"]) + p["experts.bias2"])
    if not config.moe_latent_size:
        return y
    y = y / (y.square().mean(1, keepdim=True) + config.layernorm_epsilon).sqrt() * p["fc2_norm.weight"]
    shared = activation_by_definition(linear("shared_experts.linear_fc1", x), config)
    return linear("fc2_latent_proj", y) + linear("shared_experts.linear_fc2", shared)


def with_random_vectors(layer):
    for name, parameter in layer.named_parameters():
        if "bias" in name or "norm" in name:
            parameter.data.copy_(randn(*parameter.shape))
    return layer


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("model", MODELS)
def test_outputs_and_gradients_are_the_definitions(model, kind):
    layer = with_random_vectors(make_layer(moe_aux_loss_coeff=0.0, **MODELS[model], **kind))
    x, dy = randn(11, 16, grad=True), randn(11, 16)
    y = layer(x)
    y.backward(dy)
    exact = {name: each.detach().double().requires_grad_() for name, each in [("x", x), *layer.named_parameters()]}
    expected = by_definition(layer.config, exact, exact["x"])
    expected.backward(dy.double())
    assert_near({"x": x.grad, **gradients(layer)}, {name: each.grad for name, each in exact.items()})
    assert_near(y, expected)
    if kind == {"backend": "cpu"}:
        with torch.no_grad():
            assert_near(layer(x[:1]), expected[:1], what="decoding")


def test_interleaving_moves_the_rows_that_a_seed_draws():
    x = tokens()
    assert_near(make_layer(moe_mlp_glu_interleave_size=2)(x), make_layer()(x))


def test_padding_does_not_reach_the_projections():
    layer = with_random_vectors(make_layer(**KIMI, moe_shared_expert_overlap=True))
    x, padding = randn(7, 16), torch.arange(7, device=device()) >= 5
    alone = layer(x[:5])
    expected = torch.autograd.grad(alone.square().sum(), list(layer.parameters()))
    y = layer(x.masked_fill(padding[:, None], torch.nan), padding)
    y.square().sum().backward()
    assert_near(y, F.pad(alone, (0, 0, 0, 2)))
    assert_near(gradients(layer), dict(zip(gradients(layer), expected, strict=True)))


def _from_the_meta_device():
    config = make_layer(**KIMI, moe_num_hash_layers=1, hash_moe_vocab_size=5).config
    place = {"ep_group": dist.group.WORLD, "layer_number": 1}
    late = moekit.MoEBlock(dataclasses.replace(config, init_model_with_meta_device=True), **place)
    assert all(each.is_meta for each in late.state_dict().values())
    torch.manual_seed(0)
    late.to_empty(device="cpu").reset_parameters()
    torch.manual_seed(0)
    usual = moekit.MoEBlock(config, **place)
    assert_near(late.state_dict(), usual.state_dict())
    x, ids = tokens(), torch.arange(18, device=device()).view(2, 9) % 5
    assert_near(*(block.to(device())(x, input_ids=ids) for block in (late, usual)))


@pytest.mark.parametrize("ep", [1, 2])
def test_a_block_from_the_meta_device_starts_as_one_built_in_place(ep):
    run_on(ep, _from_the_meta_device)


@pytest.mark.parametrize("scope", ["micro_batch", "global_batch"])
def test_a_layer_from_the_meta_device_counts_from_zero(scope):
    config = make_layer(
        moe_router_load_balancing_type="quantile_balancing",
        moe_router_quantile_balancing_estimation_scope=scope,
        moe_router_score_function="sigmoid",
        moe_aux_loss_coeff=0.0,
    ).config
    results = []
    for is_late in (True, False):
        torch.manual_seed(0)
        layer = moekit.MoELayer(dataclasses.replace(config, init_model_with_meta_device=is_late))
        if is_late:
            with poisoned_memory():
                layer.to_empty(device="cpu")
            torch.manual_seed(0)
            layer.reset_parameters()
        layer.to(device())(tokens()).sum().backward()
        moekit.update_expert_bias(layer)
        results.append({"load": moekit.collect_stats(layer)[0].tokens_per_expert, **layer.router.state_dict()})
    assert_near(*results)


def offloading(*modules, min_size=0):
    return {
        "fine_grained_activation_offloading": True,
        "offload_modules": list(modules),
        "min_offloaded_tensor_size": min_size,
    }


def let_go_in_forward(fields, call):
    """The widths of the experts' input and of Z, if the graph does not hold their memory. Their gradients are right."""
    layer, plain = make_layer(**KIMI, **fields), make_layer(**KIMI)
    storages = {}
    real_forward = op.forward

    def forward(arguments, *rest):
        y, z = real_forward(arguments, *rest)
        storages.update({each.shape[1]: StorageWeakRef(each.untyped_storage()) for each in (arguments.x, z)})
        return y, z

    def noting(x):
        with patch.object(op, "forward", forward):
            y = call(layer, x)
        gc.collect(1)  # Triton's interpreter leaves its arguments in cycles
        freed.update(width for width, storage in storages.items() if storage.expired())
        return y

    freed = set()
    assert_near(step(layer, noting), step(plain))
    return freed


@pytest.mark.parametrize(
    ("fields", "freed"),
    [
        ({}, set()),
        (offloading("expert_fc1"), {6}),
        (offloading("moe_act") | {"backend": "grouped_mm"}, {16}),
        (offloading("fused_group_mlp") | OVERLAP, {6, 16}),
        (offloading("expert_fc1", "moe_act", min_size=18 * 6 + 1), {16}),
        exhaustive(offloading("fused_group_mlp") | {"backend": "triton"}, {6, 16}),
    ],
)
def test_offloading_frees_the_input_or_z_and_changes_no_result(fields, freed):
    assert let_go_in_forward(fields, lambda layer, x: layer(x)) == freed


@pytest.mark.parametrize("reentrant", [False, True])
def test_offloading_leaves_a_checkpoint_to_its_work(reentrant):
    assert let_go_in_forward(offloading("moe_act"), partial(checkpoint, use_reentrant=reentrant)) == {6, 16}


def _with_unequal_projections():
    layer = make_layer(dist.group.WORLD, **LATENT)
    layer.fc2_latent_proj.weight.data += dist.get_rank()
    with pytest.raises(ValueError, match=r"different weights in layer\.fc2_latent_proj"):
        layer(tokens())


def test_ranks_whose_projections_differ_are_told():
    run_on(2, _with_unequal_projections)


@pytest.mark.slow
def test_a_compiled_layer_offloads_too():
    def compiled(layer, x):
        return torch.compile(layer, backend="aot_eager")(x)

    assert let_go_in_forward(offloading("moe_act"), compiled) == {16}


@pytest.mark.slow
def test_the_registered_op_carries_the_whole_activation():
    layer = make_layer(**KIMI)
    compiled = torch.compile(make_layer(**KIMI), backend="aot_eager", fullgraph=True)
    assert_near(step(compiled._orig_mod, compiled), step(layer))


@pytest.mark.any_version
def test_the_tanh_gelus_of_gpt2_and_bloom_run_on_triton():
    from transformers.activations import NewGELUActivation
    from transformers.models.bloom.modeling_bloom import BloomGelu

    modules = [torch.nn.GELU("tanh"), NewGELUActivation(), BloomGelu()]
    (function,) = set(map(plain_activation, modules))
    actual = step(make_layer(**PLAIN, activation_func=function, backend="triton"))
    for module in modules:
        assert_near(actual, step(make_layer(**PLAIN, activation_func=module, moe_grouped_gemm=False)))


def _on_two_ranks(fields):
    spread, alone = make_layer(dist.group.WORLD, **fields), make_layer(**fields)
    actual, expected = step(spread), step(alone)
    for name in expected:
        if name.startswith("experts"):
            dist.all_reduce(expected[name])
            expected[name] = expected[name].chunk(2)[dist.get_rank()]
    assert_near(actual, expected)
    spread(tokens()).sum().backward()
    return moekit.collect_stats(spread)[0].bytes_sent


def test_latent_experts_send_less_and_give_one_ranks_results():
    narrow, whole = (run_on(2, _on_two_ranks, fields)[0] for fields in (KIMI, {}))
    assert narrow < 0.6 * whole  # 6 of 16 channels, and the same ids and weights


@pytest.mark.parametrize("kind", [*KINDS[1:3], exhaustive(KINDS[3])], ids=str)
def test_overlap_changes_no_gradient(kind):
    run_on(2, _on_two_ranks, OVERLAP | kind)


def _order_of_backward(fields, recompute):
    """The end of backward, as letters: a collective starts or is waited for, or a weight's gradient is computed."""
    layer = make_layer(dist.group.WORLD, backend="cpu", **fields)
    y = checkpoint(layer, tokens(), use_reentrant=True) if recompute else layer(tokens())
    events = []
    real_wait_for, real_multiply = collectives._wait_for, cpu.WeightGradient.add

    def wait_for(*arguments):
        events.append("start")
        wait = real_wait_for(*arguments)
        return lambda: (events.append("wait"), wait())[1]

    def multiply(*arguments):
        events.append("gradient")
        real_multiply(*arguments)

    with patch.object(collectives, "_wait_for", wait_for), patch.object(cpu.WeightGradient, "add", multiply):
        y.sum().backward()
    return [event for event, before in zip(events, [None, *events], strict=False) if event != before][-3:]


@pytest.mark.parametrize("recompute", [False, True])
def test_the_weights_gradients_are_computed_while_the_tokens_travel_back(recompute):
    assert run_on(2, _order_of_backward, {}, recompute)[0] == ["gradient", "start", "wait"]
    assert run_on(2, _order_of_backward, OVERLAP, recompute)[0] == ["start", "gradient", "wait"]


def _overlap_under_fully_shard():
    plain = make_layer()
    expected = step(plain)
    for name in gradients(plain):
        dist.all_reduce(expected[name])
    for experts_are_a_unit in (False, True):
        layer = make_layer(**OVERLAP)
        if experts_are_a_unit:
            fully_shard(layer.experts, mesh=world_mesh())
        actual = step(fully_shard(layer, mesh=world_mesh()))
        for name in gradients(plain):
            assert_near(actual[name].full_tensor(), expected[name] / 2, what=name)


def test_overlap_works_in_a_sharded_layer_and_with_sharded_experts():
    run_on(2, _overlap_under_fully_shard)


def test_overlap_stays_within_autograd():
    layer, plain = make_layer(**OVERLAP), make_layer()
    x = tokens()
    loss = layer(x).square().sum()
    torch.autograd.grad(loss, x, retain_graph=True)
    (actual,) = torch.autograd.grad(2 * loss, layer.experts.weight1)
    assert all(each.grad is None for each in layer.parameters())
    assert_near(actual, 2 * step(plain)["experts.weight1"])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"activation_func_tanh_clamp_scale": 0}, "scale=0 must be a positive number"),
        ({"activation_func_tanh_clamp_scale_linear": 1.0}, "needs activation_func_tanh_clamp_scale and"),
        (CLAMPS | {"activation_func": F.gelu}, "needs activation_func=F.silu"),
        (CLAMPS | {"activation_func_clamp_value": 1.0}, "does not support activation_func_clamp_value=1.0"),
        ({"moe_mlp_glu_interleave_size": 3}, "moe_mlp_glu_interleave_size=3 must divide the 8 units"),
        ({"moe_use_norm_before_up_proj": True}, "needs a moe_latent_size"),
        (LATENT | {"normalization": "L2"}, "normalization='L2' is not known"),
        (offloading(), "needs a list for offload_modules"),
        (offloading("core_attn"), "offload_modules='core_attn' is not known"),
        (offloading("moe_act", min_size=-1), "min_offloaded_tensor_size=-1 must be"),
        (offloading("moe_act") | {"moe_grouped_gemm": False}, "does not support moe_grouped_gemm=False"),
    ],
)
def test_bad_options_are_named(fields, message):
    with pytest.raises(ValueError, match=message):
        make_layer(**fields)


def test_a_shared_expert_with_interleaved_rows_is_megatrons_alone():
    config = make_layer(moe_shared_expert_intermediate_size=8).config
    config.moe_shared_expert_glu_interleave_size = 4  # as a `TransformerConfig` may have
    with pytest.raises(ValueError, match="does not support moe_shared_expert_glu_interleave_size=4"):
        moekit.MoELayer(config)
