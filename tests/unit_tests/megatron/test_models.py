"""The options of newer models, against stock's layer with the same weights."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import dist_checkpointing
from megatron.core.activations import squared_relu
from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer.moe import moe_layer

import moekit
from moekit.megatron import Router, install, merge_lora, swap_moe
from moekit.megatron.patching import applied
from tests.crossings import exhaustive
from tests.environment import needs_megatron, since
from tests.megatron_setup import (
    SEQUENCE,
    VOCAB,
    Training,
    build_gpt,
    build_layer,
    make_config,
    slow_paths,
    start,
    stock_spec,
)
from tests.ranks import device, run_on, run_on_cpu
from tests.replicas import watching_replicas
from tests.stand_ins import stand_ins
from tests.tensors import assert_near, gradients, randn
from tests.unit_tests.megatron.te_parts import latent_parts, single_grouped_spec
from tests.unit_tests.megatron.test_gpt import _copies_made_in
from tests.unit_tests.megatron.test_layer import run
from tests.unit_tests.megatron.test_lora import add_trained_lora
from tests.unit_tests.megatron.test_specs import te_grouped_spec
from tests.unit_tests.megatron.test_stages import stages
from tests.unit_tests.token_dispatcher.test_with_models import CHUNKS, REPLICAS

BASE = {"gated_linear_unit": True, "activation_func": F.silu, "add_bias_linear": False, "moe_z_loss_coeff": 0.1}
LATENT = {"moe_latent_size": 6, "moe_aux_loss_coeff": 0.5} | (
    {"moe_use_norm_before_up_proj": True} if since("0.20") else {}
)
SHARED = {"moe_shared_expert_intermediate_size": 10}
CLAMPS = {"activation_func_tanh_clamp_scale": 0.7, "activation_func_tanh_clamp_scale_linear": 1.5}
INTERLEAVED = {"moe_mlp_glu_interleave_size": 4}
HASH = {"moe_num_hash_layers": 1, "hash_moe_vocab_size": 11, "moe_aux_loss_coeff": 0.5}
BIASED = {"moe_router_score_function": "sqrtsoftplus", "moe_router_enable_expert_bias": True}
NO_LOSS = {"moe_aux_loss_coeff": 0.0}
MICRO = {"moe_router_load_balancing_type": "quantile_balancing", "moe_router_quantile_balancing_ema": 0.3}
GLOBAL = {
    "moe_router_load_balancing_type": "quantile_balancing",
    "moe_router_quantile_balancing_estimation_scope": "global_batch",
    "moe_router_score_function": "sigmoid",
    "moe_router_qb_num_bins": 50,
}


def config_of(ep, fields):
    """Megatron interleaves only 16-bit parameters, in which a comparison would show less."""
    config = make_config(ep, **BASE | {name: value for name, value in fields.items() if name not in INTERLEAVED})
    vars(config).update({name: value for name, value in fields.items() if name in INTERLEAVED})
    return config


def both_layers(ep, fields, grouped=False, late=None, **options):
    """moekit's and stock's. `late` are fields for moekit's alone, which Megatron takes only with Transformer Engine."""
    start(ep)
    config, ours_config = (config_of(ep, fields) for _ in range(2))
    vars(ours_config).update(late or {})
    spec = te_grouped_spec() if grouped else stock_spec(config)
    with latent_parts():
        stock = build_layer(spec, config)
    ours = build_layer(swap_moe(spec, **options), ours_config)
    torch.manual_seed(1000 * dist.get_rank())
    for parameter in stock.experts.parameters():
        parameter.data.copy_(randn(*parameter.shape) * 0.3)
    if getattr(stock.router, "tid2eid", None) is not None:
        stock.router.tid2eid.copy_(torch.rand(11, 8).argsort()[:, :2])
    if getattr(stock.router, "qb_beta", None) is not None:
        stock.router.qb_beta.copy_(randn(8))
    assert list(ours.state_dict()) == list(stock.state_dict())
    ours.load_state_dict(stock.state_dict())
    return ours, stock


def _compare(ep, fields, options):
    ours, stock = both_layers(ep, fields, **options)
    x, dy = randn(6, 2, 16), randn(6, 2, 16)
    ids = {"input_ids": torch.randint(11, (2, 6)).to(device())} if since("0.20") else {}
    results = []
    for layer in (ours, stock):
        model_parallel_cuda_manual_seed(0)  # for forced routing
        results.append(run(layer, x, dy, **ids))
    assert_near(*results)
    assert slow_paths() == []


CASES = {
    "latent": (LATENT | SHARED, {}),
    "latent, with the shared expert overlapped": (LATENT | SHARED, {"late": {"moe_shared_expert_overlap": True}}),
    "latent with biases, on stock's dispatcher": (LATENT | {"add_bias_linear": True}, {"dispatcher": "stock"}),
}
NEW_CASES = {
    "Kimi K3": (LATENT | SHARED | CLAMPS | INTERLEAVED, {"grouped": True}),
    "interleaved on grouped_mm": (INTERLEAVED, {"grouped": True, "backend": "grouped_mm", "dispatcher": "stock"}),
    "SequentialMLP does not interleave": (INTERLEAVED, {}),
    "clamped squared ReLU": (
        {"gated_linear_unit": False, "activation_func": squared_relu, "activation_func_tanh_clamp_scale": 0.7},
        {},
    ),
    "hash": (HASH | BIASED | {"moe_router_topk_scaling_factor": 1.5}, {}),
    "hash with groups and capacity": (
        HASH | {"moe_router_num_groups": 2, "moe_router_group_topk": 1, "moe_expert_capacity_factor": 1.0},
        {},
    ),
    "hash on stock's dispatcher": (HASH | {"moe_router_pre_softmax": True}, {"dispatcher": "stock"}),
    "hash with a forced bias": (HASH | {"moe_router_force_biased": 0.5}, {}),
}


@pytest.mark.parametrize("name", [*CASES, *(pytest.param(name, marks=needs_megatron("0.20")) for name in NEW_CASES)])
@pytest.mark.parametrize("ep", [1, 2])  # the outer loop, since a new layout takes longer than a case
def test_outputs_gradients_and_logs_match_stock(name, ep):
    run_on(2, _compare, ep, *(CASES | NEW_CASES)[name])


@needs_megatron("0.20")
@pytest.mark.parametrize(
    ("backend", "routing"),
    [("grouped_mm", HASH), ("triton", MICRO), exhaustive("triton", HASH)],
    ids=["grouped_mm, hash", "triton, quantiles", "triton, hash"],
)
def test_the_other_back_ends_match_stock(backend, routing):
    fields = LATENT | CLAMPS | INTERLEAVED | routing | NO_LOSS
    run_on(2, _compare, 2, fields, {"grouped": True, "backend": backend})


def _which_layers_hash():
    start()
    config = make_config(**HASH)
    builder = swap_moe(stock_spec(config)).submodules.mlp
    layers = [
        builder(config=config, layer_number=number, **options)
        for number, options in ((1, {}), (2, {}), (1, {"is_mtp_layer": True}), (3, {"hash_moe_layer_threshold": 3}))
    ]
    return [layer.router.tid2eid is not None for layer in layers]


@needs_megatron("0.20")
def test_the_stack_decides_which_layers_hash():
    assert run_on(1, _which_layers_hash) == [[True, False, False, True]]


def _hybrid_model(ep, layout, fields):
    from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec  # which 0.16.1 lacks
    from megatron.core.models.hybrid.hybrid_model import HybridModel

    def build():
        config = make_config(ep, num_layers=3, **BASE | HASH | fields | {"hash_moe_vocab_size": VOCAB})
        return HybridModel(config, hybrid_stack_spec, VOCAB, SEQUENCE, hybrid_layer_pattern="*EE")

    start(ep, **layout)
    with applied(stand_ins()):
        with latent_parts():
            stock = build()
        with install():
            ours = build()
        ours.load_state_dict(stock.state_dict())
        trainings = [Training(model) for model in (ours, stock)]
        for step in range(3):
            assert_near(trainings[0].step(step), trainings[1].step(step), what=f"step {step}")
    return [module.tid2eid is not None for module in ours.modules() if isinstance(module, Router)]


@needs_megatron("0.20")
@pytest.mark.parametrize(
    ("ep", "layout", "fields"), [(2, {}, BIASED), exhaustive(1, {"tp": 2}, LATENT)], ids=["ep", "tensor parallel"]
)
def test_a_hybrid_model_with_a_hash_layer_trains_as_stocks(ep, layout, fields):
    assert run_on_cpu(2, _hybrid_model, ep, layout, fields) == [[True, False]] * 2


def _three_steps(ep, layout, fields, late, **swap):
    start(ep, **layout)
    with latent_parts():
        stock = build_gpt(make_config(ep, **BASE | fields), False)
    config = make_config(ep, **BASE | fields)
    vars(config).update(late)
    ours = build_gpt(config, True, **swap)
    ours.load_state_dict(stock.state_dict())
    trainings = [Training(gpt, distributed_optimizer=bool(late), overlap=bool(late)) for gpt in (ours, stock)]
    config.gradient_accumulation_fusion = bool(late)
    for step in range(3):
        assert_near(trainings[0].step(step), trainings[1].step(step), what=f"step {step}")
        states = [{name: each for name, each in gpt.state_dict().items() if "router" in name} for gpt in (ours, stock)]
        assert_near(*states, what=f"step {step}")
    assert all(each.any() for each in states[0].values())
    assert slow_paths() == []


RECOMPUTE = {"recompute_granularity": "selective", "recompute_modules": ["moe"]}
OVERLAP = {"overlap_dispatch_backward_with_experts_wgrad": True}


@needs_megatron("0.21")
@pytest.mark.parametrize(
    ("ep", "layout", "fields", "late", "swap"),
    [
        (1, {}, MICRO | {"moe_router_pre_softmax": True}, {}, {}),
        (1, {}, GLOBAL | RECOMPUTE, {}, {}),
        (2, {}, MICRO | RECOMPUTE, OVERLAP, {"dispatcher": "stock"}),
        (2, {}, GLOBAL | LATENT | NO_LOSS, OVERLAP, {}),
        exhaustive(1, {"tp": 2}, LATENT | MICRO | NO_LOSS, {}, {}),
    ],
    ids=["micro", "global", "micro and overlap on stock's dispatcher", "global, latent and overlap", "tensor parallel"],
)
def test_three_steps_of_training_match_stock(ep, layout, fields, late, swap):
    run_on(2, _three_steps, ep, layout, fields, late, **swap)


def _quantiles_in_the_core(ep, fields):
    """The core has an update of its own, which a layer under Megatron never runs."""
    start(ep)
    config = make_config(ep, **BASE | fields)
    stock = build_layer(stock_spec(config), config)
    core = moekit.MoELayer(config, dist.group.WORLD if ep > 1 else None).to(device())
    core.router.load_state_dict(stock.router.state_dict())
    stock.ddp_config = DistributedDataParallelConfig()
    stock.finish_grad_sync = lambda **_: None
    torch.manual_seed(dist.get_rank())
    for step in range(3):
        for x in randn(2, 12, 2, 16):
            core(x)
            stock(x)
        moekit.update_expert_bias(core)
        finalize_model_grads([stock])
        assert_near(core.router.state_dict(), stock.router.state_dict(), what=f"step {step}")
    assert all(each.any() for each in core.router.buffers())


@needs_megatron("0.21")
@pytest.mark.parametrize("fields", [MICRO, GLOBAL], ids=["micro", "global"])
@pytest.mark.parametrize("ep", [1, 2])
def test_the_core_layer_updates_its_quantiles_as_megatron_does(ep, fields):
    run_on(2, _quantiles_in_the_core, ep, fields)


@needs_megatron("0.20")
@pytest.mark.exhaustive
def test_overlap_with_replicas_and_chunks_trains_as_stock_does_in_small_buckets():
    assert all(run_on(4, _copies_made_in, _three_steps, 2, {}, LATENT | RECOMPUTE, OVERLAP, **REPLICAS, **CHUNKS))


def _in_stages():
    ours, stock = both_layers(2, LATENT | SHARED, late=OVERLAP)
    x, dy = randn(6, 2, 16, grad=True), randn(6, 2, 16)
    *_, y = stages(ours, x)
    y.backward(dy)
    actual = {"y": y, "dx": x.grad, **gradients(ours)}
    expected = run(stock, x, dy)
    assert_near(actual, {name: expected[name] for name in actual})


def test_the_stages_project_and_overlap_too():
    run_on(2, _in_stages)


def _overlap_on_stocks_dispatcher(input_trains):
    ours, stock = both_layers(2, {}, late=OVERLAP, dispatcher="stock")
    x = randn(6, 2, 16, grad=input_trains)
    with patch.object(type(ours), "backward_dw", autospec=True, side_effect=moe_layer.MoELayer.backward_dw) as asked:
        for layer in (ours, stock):
            layer(x)[0].square().sum().backward()
    assert_near(gradients(ours), gradients(stock))
    return asked.call_count


@needs_megatron("0.18")
@pytest.mark.parametrize("input_trains", [True, False])
def test_stocks_dispatcher_overlaps_moekits_experts(input_trains):
    assert run_on(2, _overlap_on_stocks_dispatcher, input_trains) == [input_trains] * 2


def _through_a_checkpoint(folder, fields):
    def build(ep, seed):
        start(ep, seed=seed)
        config = make_config(ep, **BASE | fields)
        layer = build_layer(swap_moe(stock_spec(config)), config)
        return layer, layer.sharded_state_dict("mlp.")

    saved, state = build(2, seed=1)
    for buffer in saved.router.buffers():
        buffer.copy_(buffer.flip(0) if buffer.ndim == 2 else torch.linspace(-1, 1, len(buffer)))
    dist_checkpointing.save(state, folder)
    arguments = {"input_ids": torch.randint(11, (2, 6)).to(device())} if since("0.20") else {}
    x = randn(6, 2, 16)
    expected = saved(x, **arguments)[0]
    loaded, state = build(1, seed=2)
    weights = dist_checkpointing.load(state, folder, strict="raise_all")
    loaded.load_state_dict({key.removeprefix("mlp."): each for key, each in weights.items() if key.startswith("mlp.")})
    assert_near(loaded(x, **arguments)[0], expected)
    return {name: getattr(each, "global_shape", None) for name, each in state.items() if ".experts." not in name}


@needs_megatron("0.20")
def test_a_checkpoint_has_stocks_entries_and_loads_into_another_layout(tmp_path):
    fields = LATENT | HASH | MICRO | NO_LOSS
    assert run_on(2, _through_a_checkpoint, str(tmp_path), fields)[0] == {
        "mlp.router.weight": (8, 16),
        "mlp.router.tid2eid": (11, 2),
        "mlp.router.qb_beta": (8,),
        "mlp.fc1_latent_proj.weight": (6, 16),
        "mlp.fc2_norm.weight": (6,),
        "mlp.fc2_norm.bias": (6,),
        "mlp.fc2_latent_proj.weight": (16, 6),
        **{f"mlp.{name}._extra_state": (1,) for name in ("fc1_latent_proj", "fc2_norm", "fc2_latent_proj")},
    }


def _lora(fields):
    ours, _ = both_layers(1, fields, grouped=True)
    add_trained_lora(ours)
    x = randn(6, 2, 16)
    adapted = ours(x)[0]
    merge_lora(ours)
    assert_near(ours(x)[0], adapted)


@needs_megatron("0.20")
def test_lora_follows_the_latent_size_and_the_interleaving():
    run_on(1, _lora, LATENT | INTERLEAVED)


def _single_grouped(ep, late, swap):
    fields = BASE | INTERLEAVED | {"add_bias_linear": True, "bias_dropout_fusion": False}
    _, stock = both_layers(ep, fields, grouped=True)
    config = config_of(ep, fields)
    vars(config).update(moe_single_grouped_weight=True, moe_use_grouped_tensor=True, **late)
    with single_grouped_spec() as spec:
        ours = build_layer(swap_moe(spec, **swap), config)
    ours.router.load_state_dict(stock.router.state_dict())

    def of_stock(name):
        return [
            each for key, each in stock.experts.named_parameters() if key.rstrip("0123456789") == name or key == name
        ]

    for name, parameter in ours.experts.named_parameters():
        if hasattr(parameter, "rowwise_data"):  # new memory, as Megatron's DDP gives it
            parameter.rowwise_data = torch.stack(of_stock(name)).detach().flatten()
        else:
            parameter.data.copy_(*of_stock(name))
        if config.gradient_accumulation_fusion:
            parameter.main_grad = torch.zeros(parameter.shape, device=device())
            parameter.grad_added_to_main_grad = False
    x, dy = randn(6, 2, 16), randn(6, 2, 16)
    if config.delay_wgrad_compute:  # which only the stages do
        ours.forward = lambda x: ([*stages(ours, x)][-1], None)
    with watching_replicas() as replicated:
        actual, expected = run(ours, x, dy), run(stock, x, dy)
    ours.backward_dw()
    assert replicated.called == ("max_rank_load" in swap)
    for name, parameter in ours.experts.named_parameters():
        was_added = getattr(parameter, "grad_added_to_main_grad", False)
        assert was_added == (config.gradient_accumulation_fusion and "weight" in name)
        wanted = torch.stack([each.grad for each in of_stock(name)]).view(parameter.shape)
        assert_near(parameter.main_grad if was_added else parameter.grad, wanted, what=name)
    assert_near(*({name: results[name] for name in ("y", "dx", "router.weight")} for results in (actual, expected)))
    assert slow_paths() == []
    return [name for name, _ in ours.experts.linear_fc1.named_parameters() if name.startswith("weight")]


INTO_MAIN_GRAD = {"moe_single_grouped_bias": True, "gradient_accumulation_fusion": True}


@needs_megatron("0.18")
@pytest.mark.parametrize(
    ("ep", "late", "swap"),
    [
        (1, {}, {}),
        (2, INTO_MAIN_GRAD | OVERLAP, {}),
        (2, INTO_MAIN_GRAD | OVERLAP, REPLICAS | CHUNKS),
        (2, OVERLAP, REPLICAS | CHUNKS),
        (2, {"delay_wgrad_compute": True}, REPLICAS),
    ],
    ids=["plain", "main_grad", "main_grad, replicas in chunks", "replicated in passes", "replicas and delayed"],
)
def test_a_single_grouped_weight_gives_the_results_of_one_for_each_expert(ep, late, swap):
    assert run_on(2, _single_grouped, ep, late, swap)[0] == ["weight"]


def _core_layer_with_megatrons_config():
    ours, _ = both_layers(1, LATENT | SHARED | {"fp8": False, "fp4": False})
    core = moekit.MoELayer(ours.config).to(device())
    own = {name: each for name, each in core.state_dict().items() if not name.startswith("experts")}
    assert not ours.load_state_dict(own, strict=False).unexpected_keys
    return sorted(name for name in own if "latent" in name)


def test_the_core_layer_has_the_same_names_for_the_projections():
    assert run_on(1, _core_layer_with_megatrons_config) == [["fc1_latent_proj.weight", "fc2_latent_proj.weight"]]
