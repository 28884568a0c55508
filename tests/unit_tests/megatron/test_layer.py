"""moekit's layer against stock Megatron's, with the same weights."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from megatron.core.activations import squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from torch.utils.checkpoint import checkpoint

import moekit
from moekit.megatron import MoELayer, get_gpt_layer_local_spec, swap_moe
from moekit.megatron.compat import pop_logged_losses
from tests.crossings import exhaustive
from tests.megatron_setup import build_layer, make_config, slow_paths, start, stock_spec
from tests.ranks import device, run_on
from tests.tensors import assert_near, gradients, randn

ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "relu": F.relu,
    "squared_relu": squared_relu,
    "quick_gelu": quick_gelu,
    "tanh": torch.tanh,
}


@st.composite
def layer_fields(draw, ep):
    experts = ep * draw(st.sampled_from([4, 2, 3] if ep == 1 else [2, 1, 3]))
    fields, allowed, fewest = {}, experts, 1
    limit = draw(st.sampled_from([None, "devices", "groups"]))
    if limit:
        groups = ep if limit == "devices" else draw(st.sampled_from([n for n in (2, 3, 4) if experts % n == 0]))
        fewest = keep = draw(st.integers(1, min(max(groups - 1, 1), 3)))  # stock has no rule for k < keep
        allowed = keep * experts // groups
        by_group = {"moe_router_num_groups": groups, "moe_router_group_topk": keep}
        fields = {"moe_router_topk_limited_devices": keep} if limit == "devices" else by_group
    k = draw(st.integers(fewest, min(allowed, 6)))
    return fields | {
        "num_moe_experts": experts,
        "hidden_size": draw(st.sampled_from([16, 10, 22])),
        "moe_ffn_hidden_size": draw(st.integers(3, 17)),
        "moe_router_topk": k,
        "moe_router_pre_softmax": k == 1 or draw(st.booleans()),
        "moe_router_topk_scaling_factor": draw(st.sampled_from([None, 2.5])),
        "moe_router_dtype": draw(st.sampled_from([None, "fp32", "fp64"])),
        "moe_aux_loss_coeff": draw(st.sampled_from([3.0, 0.0])),
        "moe_z_loss_coeff": draw(st.sampled_from([0.5, None])),
        "calculate_per_token_loss": draw(st.booleans()),
        "gated_linear_unit": draw(st.booleans()),
        "add_bias_linear": draw(st.booleans()),
        "activation_func": draw(st.sampled_from(list(ACTIVATIONS))),
        "moe_token_dispatcher_type": draw(st.sampled_from(["alltoall", "allgather"])),
    }


def run(layer, x, dy, **options):
    x = x.detach().requires_grad_()
    y, bias = layer(x, **options)
    assert bias is None
    (y * dy).sum().backward()
    logged = {name: sums for name, sums in sorted(pop_logged_losses().items()) if sums.any()}
    grads = gradients(layer)
    if "router.bias" in grads:  # a column of the same GEMM, and too few sums to show the scale of its rounding
        grads["router.weight"] = torch.column_stack([grads["router.weight"], grads.pop("router.bias")])
    return {"y": y, "dx": x.grad, **grads, **logged}


def both_layers(ep, fields, kind="cpu", seed=0, layout=None, **options):
    start(ep, seed=seed, **layout or {})
    config = make_config(ep, **fields | {"activation_func": ACTIVATIONS[fields.get("activation_func", "gelu")]})
    stock = build_layer(stock_spec(config), config)
    if kind == "loop":
        ours = build_layer(get_gpt_layer_local_spec(config.num_moe_experts, False), config)
    else:
        ours = build_layer(swap_moe(stock_spec(config), backend=kind, **options), config)
    torch.manual_seed(seed + 1000 * dist.get_rank())
    for parameter in stock.experts.parameters():
        parameter.data.copy_(randn(*parameter.shape) * 0.3)
    if stock.router.expert_bias is not None:
        stock.router.expert_bias.copy_(torch.linspace(-0.2, 0.2, config.num_moe_experts))
    ours.load_state_dict(stock.state_dict())
    return ours, stock


def _compare(ep, fields, kind, seed):
    ours, stock = both_layers(ep, fields, kind, seed)
    uneven = fields["moe_token_dispatcher_type"] == "alltoall"  # stock's all-gather needs equal lengths
    shape = (9 + uneven * dist.get_rank(), 2, fields["hidden_size"])
    x, dy = randn(*shape), randn(*shape)
    assert_near(run(ours, x, dy), run(stock, x, dy))
    assert slow_paths() == []
    return isinstance(ours, MoELayer) and not isinstance(stock, MoELayer)


@pytest.mark.parametrize("ep", [1, 2, 4, exhaustive(8)])
@settings(max_examples=30)
@given(data=st.data(), kind=st.sampled_from(["cpu", "grouped_mm", "loop"]), seed=st.integers(0, 999))
def test_outputs_gradients_and_logs_match_stock(ep, data, kind, seed):
    assert all(run_on(ep, _compare, ep, data.draw(layer_fields(ep)), kind, seed))


def _compare_bf16():
    fields = {"bf16": True, "params_dtype": torch.bfloat16, "moe_router_dtype": "fp32", "moe_aux_loss_coeff": 1.0}
    ours, stock = both_layers(2, fields)
    x, dy = randn(30, 2, 16, dtype=torch.bfloat16), randn(30, 2, 16, dtype=torch.bfloat16)
    actual = run(ours, x, dy)
    assert_near(actual, run(stock, x, dy), torch.bfloat16)
    return actual["y"].dtype


def test_bf16_matches_stock():
    assert run_on(2, _compare_bf16) == [torch.bfloat16] * 2


def _padding_is_as_if_left_out():
    ours, stock = both_layers(2, {"moe_aux_loss_coeff": 1.0, "moe_z_loss_coeff": 0.1})
    x, dy = randn(5, 3, 16), randn(5, 3, 16)
    padding = torch.arange(5, device=device()) >= torch.tensor([[5], [2], [4]], device=device())  # [b, s]
    real = ~padding.T
    actual = run(ours, x, dy, padding_mask=padding)
    zero_on_padding = not actual["y"][~real].any()
    actual |= {name: actual[name][real][:, None] for name in ("y", "dx")}
    assert_near(actual, run(stock, x[real][:, None], dy[real][:, None]))
    return zero_on_padding


def test_padding_matches_stock_on_the_real_tokens():
    assert all(run_on(2, _padding_is_as_if_left_out))


def _logged(how):
    ours, _ = both_layers(1, {"moe_aux_loss_coeff": 1.0})
    x = randn(5, 3, 16, grad=True)
    if how in ("reentrant", "non-reentrant"):
        checkpoint(lambda x: ours(x)[0], x, use_reentrant=how == "reentrant").sum().backward()
    else:
        with getattr(torch, how)():
            ours(x)
    logged = sum(float(sums.sum()) for sums in pop_logged_losses().values())
    return logged / moekit.collect_stats(ours)[0].aux_loss


@pytest.mark.parametrize(
    ("how", "times"),
    [("enable_grad", 1), ("reentrant", 1), ("non-reentrant", 1), ("no_grad", 0), ("inference_mode", 0)],
)
def test_megatrons_log_counts_each_trained_pass_once(how, times):
    assert run_on(1, _logged, how) == [pytest.approx(times)]


def _parameters(ep, fields, layout):
    def describe(layer):
        names = ("allreduce", "tensor_model_parallel", "partition_dim", "partition_stride", "sequence_parallel")
        parameters = [
            (name, each.shape, each.dtype, [getattr(each, attribute, None) for attribute in names])
            for name, each in layer.named_parameters()
        ]
        return parameters, list(layer.state_dict())

    ours, stock = both_layers(ep, fields, layout=layout)
    stock.load_state_dict(ours.state_dict())
    return describe(ours), describe(stock)


EVERY_PARAMETER = {
    "gated_linear_unit": True,
    "add_bias_linear": False,
    "moe_shared_expert_intermediate_size": 8,
    "moe_shared_expert_gate": True,
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
}


@pytest.mark.parametrize(
    ("ep", "fields", "layout"), [(1, {}, {}), (2, {}, {}), (2, EVERY_PARAMETER, {}), (1, EVERY_PARAMETER, {"tp": 2})]
)
def test_parameters_are_stocks_by_name_order_and_attributes(ep, fields, layout):
    for ours, stock in run_on(2, _parameters, ep, fields, layout):
        assert ours == stock


def _initial_weights(ep, on_cpu):
    start(ep, seed=7)
    config = make_config(ep, use_cpu_initialization=on_cpu)
    layers = [build_layer(swap_moe(stock_spec(config)), config) for _ in range(2)]
    assert not torch.equal(*(layer.experts.local_experts[0].linear_fc1.weight for layer in layers))
    weights = [expert.linear_fc2.weight.tolist() for expert in layers[1].experts.local_experts]
    return layers[1].router.weight.tolist(), weights


@pytest.mark.parametrize("on_cpu", [True, False])
def test_initial_weights_do_not_depend_on_ep(on_cpu):
    (router, experts), _ = run_on(2, _initial_weights, 1, on_cpu)
    parts = run_on(2, _initial_weights, 2, on_cpu)
    assert parts == [(router, experts[:4]), (router, experts[4:])]


def _refusal(ep, fields):
    start(1)
    config = make_config(ep, **fields)
    with pytest.raises(ValueError) as error:  # noqa: PT011 (the test reads the message)
        MoELayer(config)
    return str(error.value)


@pytest.mark.parametrize(
    "fields",
    [{"moe_token_dropping": True}, {"use_te_activation_func": True}],
    ids=lambda fields: next(iter(fields)),
)
def test_unsupported_options_are_refused_by_name(fields):
    ((name, value),) = fields.items()
    assert f"does not support {name}={value!r}" in run_on(1, _refusal, 1, fields)[0]


def test_a_config_that_disagrees_with_the_groups_is_refused():
    assert "expert_model_parallel_size=2, but that process group has 1" in run_on(1, _refusal, 2, {})[0]


def _with_a_parametrized_weight():
    layers = both_layers(1, {"add_bias_linear": False})
    for layer in layers:
        for expert in layer.experts.local_experts:
            torch.nn.utils.parametrize.register_parametrization(expert.linear_fc1, "weight", torch.nn.Tanh())
    x = randn(9, 2, 16)
    assert_near(*(layer(x)[0] for layer in layers))


def test_a_parametrization_of_an_experts_weight_takes_effect():
    run_on(1, _with_a_parametrized_weight)
