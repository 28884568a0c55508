import dataclasses
import importlib.util
import inspect
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.fp8_utils import get_fp8_context
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe import experts as stock_experts
from megatron.core.transformer.moe import moe_layer as stock
from megatron.core.transformer.spec_utils import ModuleSpec, import_module

from benchmarks.host_work.grouped_linear import grouped_experts
from moekit.megatron import (
    MoELayer,
    experts,
    get_gpt_layer_local_spec,
    get_gpt_layer_with_transformer_engine_spec,
    swap_moe,
)
from moekit.megatron.compat import open_slot
from tests.environment import since
from tests.megatron_setup import build_gpt, build_layer, make_config, start, stock_spec
from tests.ranks import device, run_on
from tests.tensors import assert_near, gradients, randn
from tests.unit_tests.megatron.test_layer import run

OTHER_LINEARS = ModuleSpec(stock_experts.SequentialMLP, submodules=MLPSubmodules(torch.nn.Linear, torch.nn.Linear))


def spec_with(**submodules):
    """A stock layer spec with other things in the MoE layer's slots."""
    spec = stock_spec(make_config())
    parts = dataclasses.replace(open_slot(spec.submodules.mlp)[1], **submodules)
    spec.submodules.mlp = ModuleSpec(module=stock.MoELayer, submodules=parts)
    return spec


def te_grouped_spec():
    return spec_with(experts=grouped_experts().experts)


def test_swap_moe_returns_a_copy_and_may_be_repeated():
    spec = stock_spec(make_config())
    swapped = swap_moe(spec)
    assert open_slot(spec.submodules.mlp)[0] is stock.MoELayer
    assert swapped.submodules.mlp.module is MoELayer
    assert swapped.submodules.mlp.submodules.experts is experts.GroupedMLP
    assert swapped.submodules.self_attention == spec.submodules.self_attention
    assert swap_moe(swapped) == swapped


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (gpt_layer_specs.get_gpt_layer_local_spec, "no MoE layer to replace"),
        (lambda: spec_with(router=torch.nn.Identity), "only Megatron's TopKRouter"),
        (lambda: spec_with(experts=torch.nn.Identity), "only Megatron's own experts and linears.*Identity"),
        (lambda: spec_with(experts=OTHER_LINEARS), "only Megatron's own experts and linears.*Linear"),
    ],
)
def test_swap_moe_ignores_nothing(spec, message):
    with pytest.raises(ValueError, match=message):
        swap_moe(spec())


def test_megatron_knows_the_experts_by_their_class():
    assert issubclass(experts.GroupedMLP, stock_experts.SequentialMLP)
    assert issubclass(experts.SequentialMLP, stock_experts.SequentialMLP)
    assert issubclass(experts.TEGroupedMLP, stock_experts.TEGroupedMLP)


def _mixed_block():
    start()
    gpt = build_gpt(make_config(num_layers=4, moe_layer_freq=2), ours=True)
    return [(layer.is_moe_layer, isinstance(layer.mlp, MoELayer)) for layer in gpt.decoder.layers]


def test_a_block_keeps_its_dense_layers():
    assert run_on(1, _mixed_block) == [[(True, True), (False, False)] * 2]


def _hybrid_model():
    """The stack's own spec, with its MoE layer's parts from torch so that it runs without Transformer Engine."""
    package, model, name = (
        ("hybrid", "HybridModel", "hybrid_stack_spec") if since("0.18") else ("mamba", "MambaModel", "mamba_stack_spec")
    )
    spec = import_module((f"megatron.core.models.{package}.{package}_layer_specs", name))
    assert swap_moe(spec).submodules.moe_layer.submodules.mlp.module is MoELayer

    start()
    config, results = make_config(moe_aux_loss_coeff=0.1, add_bias_linear=False), []
    local, layer = stock_spec(config).submodules, spec.submodules.moe_layer
    parts = dataclasses.replace(layer.submodules, mlp=local.mlp, pre_mlp_layernorm=local.pre_mlp_layernorm)
    stack = dataclasses.replace(spec.submodules, moe_layer=dataclasses.replace(layer, submodules=parts))
    spec = dataclasses.replace(spec, submodules=stack, params={"post_layer_norm": False})
    build = import_module((f"megatron.core.models.{package}.{package}_model", model))
    pattern = {"hybrid_layer_pattern" if since("0.17") else "hybrid_override_pattern": "EE"}
    ours, theirs = (build(config, each, 32, 8, **pattern).to(device()) for each in (swap_moe(spec), spec))
    ours.load_state_dict(theirs.state_dict())
    tokens = torch.randint(32, (2, 8)).to(device())
    for each in (ours, theirs):
        each(tokens, None, None, labels=tokens).sum().backward()
        results.append(gradients(each))
    assert_near(*results)
    return [type(layer.mlp) for layer in ours.decoder.layers]


def test_a_hybrid_models_spec():
    assert run_on(1, _hybrid_model) == [[MoELayer] * 2]


def _block_from_a_swapped_function():
    start()
    function = swap_moe(partial(gpt_layer_specs.get_gpt_decoder_block_spec, use_transformer_engine=False))
    assert "vp_stage" in inspect.signature(function).parameters
    block = function(make_config(num_layers=4, moe_layer_freq=2), vp_stage=None)
    return [open_slot(layer.submodules.mlp)[0] is MoELayer for layer in block.layer_specs]


def test_swap_moe_takes_a_function_that_returns_a_spec():
    assert run_on(1, _block_from_a_swapped_function) == [[True, False] * 2]


def test_swap_moe_takes_a_slot_for_a_spec_though_it_can_be_called():
    assert swap_moe(stock_spec(make_config()).submodules.mlp).module is MoELayer


@pytest.mark.parametrize(
    ("fields", "kept", "refused"),
    [
        ({"fp8": "hybrid"}, (True, False), "experts"),
        ({"moe_token_dispatcher_type": "flex"}, (False, True), "dispatcher"),
    ],
)
def test_fp8_keeps_stocks_experts_and_flex_its_dispatcher(fields, kept, refused):
    config = make_config()
    vars(config).update(fields)

    def choice(**options):
        chosen = swap_moe(stock_spec(config), **options).submodules.mlp.submodules
        return bool(chosen.why_stock_experts(config)), bool(chosen.why_stock_dispatcher(config))

    assert choice() == kept
    with pytest.raises(ValueError, match=f"{refused}='moekit' does not support {next(iter(fields))}"):
        choice(**{refused: "moekit"})


def _with_a_packages_experts(package):
    start()
    sizes = {"hidden_size": 64, "moe_ffn_hidden_size": 64, "add_bias_linear": False, "use_cpu_initialization": False}
    fields = sizes | {
        "bf16": True,
        "params_dtype": torch.bfloat16,
        "moe_router_dtype": "fp32",
        "moe_grouped_gemm": True,
    }
    if package == "grouped_gemm":
        config, context = make_config(**fields), nullcontext
        spec = gpt_layer_specs.get_gpt_layer_local_spec(8, moe_grouped_gemm=True, moe_use_legacy_grouped_gemm=True)
    else:
        config = make_config(**fields, fp8="hybrid", fp8_recipe="tensorwise", transformer_impl="transformer_engine")
        spec, context = (
            gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(8, True),
            partial(get_fp8_context, config),
        )
    ours, theirs = build_layer(swap_moe(spec, experts="stock"), config), build_layer(spec, config)
    ours.load_state_dict(theirs.state_dict())
    x, results = randn(64, 2, 64, dtype=torch.bfloat16), []
    for layer in (ours, theirs):
        with context():
            y, _ = layer(x)
        y.backward(x)
        results.append({"y": y, **gradients(layer)})
    assert_near(*results, torch.bfloat16)


@pytest.mark.parametrize("package", ["transformer_engine", "grouped_gemm"])
def test_a_packages_experts_behind_our_dispatcher(package):
    least = (8, 9) if package == "transformer_engine" else (8, 0)
    usable = importlib.util.find_spec(package) and not (package == "grouped_gemm" and since("0.17"))
    if not (usable and torch.cuda.is_available() and torch.cuda.get_device_capability() >= least):
        pytest.skip(f"needs {package}, a megatron-core that uses it, and a GPU that it runs on")
    run_on(1, _with_a_packages_experts, package)


def _experts_class(in_spec):
    start()
    config = make_config(moe_grouped_gemm=not in_spec)
    return type(build_layer(get_gpt_layer_local_spec(8, moe_grouped_gemm=in_spec), config).experts)


def test_the_spec_chooses_the_experts_and_outranks_the_config():
    assert run_on(1, _experts_class, True) == [experts.GroupedMLP]
    assert run_on(1, _experts_class, False) == [experts.SequentialMLP]


def _limited(**fields):
    """A config for which the spec functions once built another model than stock's."""
    start(2)
    return make_config(2, **{"moe_router_topk": 3, "moe_router_topk_limited_devices": 1} | fields)


def _defaults_beside_stocks():
    config = _limited(moe_router_load_balancing_type="seq_aux_loss", moe_aux_loss_coeff=1.0)
    theirs = build_layer(stock_spec(config), config)
    theirs.router.bias.data.normal_()
    x, dy = randn(32, 1, 16), randn(32, 1, 16)
    documents = PackedSeqParams(qkv_format="thd", cu_seqlens_q=torch.tensor([0, 5, 32], device=device()))
    packed = {"packed_seq_params": documents} if since("0.20") else {}
    expected = run(theirs, x, dy, **packed)
    for ours in (build_layer(get_gpt_layer_local_spec(num_moe_experts=8), config), MoELayer(config, layer_number=1)):
        ours.to(device()).load_state_dict(theirs.state_dict())
        assert_near(run(ours, x, dy, **packed), expected)
        theirs.load_state_dict(ours.state_dict())


def test_the_spec_functions_build_stocks_model_by_default():
    run_on(2, _defaults_beside_stocks)
    with pytest.raises(ValueError, match="num_experts=4 and num_moe_experts=8"):
        get_gpt_layer_local_spec(4, num_moe_experts=8)


def _stored_with_other_defaults(folders, fields, old, refusal):
    config = _limited(**fields)
    x = randn(32, 1, 16)

    def build(**keywords):
        return build_layer(get_gpt_layer_local_spec(8, **keywords), config)

    def load(layer, source):
        if isinstance(source, str):
            source = dist_checkpointing.load(layer.sharded_state_dict(), source)
        layer.load_state_dict(source, strict=False)  # as Megatron's loop does on its second try
        return layer(x)[0]

    for keywords, folder in zip((old, {}), folders, strict=True):
        saved = build(**keywords)
        dist_checkpointing.save(saved.sharded_state_dict(), folder)
        dist.barrier()
        for source in (folder, saved.state_dict()):
            assert_near(load(build(**keywords), source), saved(x)[0])
            if keywords:
                with pytest.raises(ValueError, match=refusal):
                    load(build(), source)

    with pytest.raises(ValueError, match=refusal):
        load(build(), dict(build(**old).state_dict()))  # which has lost its version
    dist.barrier()
    if dist.get_rank() == 0:  # another save into the folder of the default model
        for path in (*Path(folder).glob("*.distcp"), *Path(folder).glob("*metadata*")):
            path.unlink()
    dist.barrier()
    dist_checkpointing.save(build(**old).sharded_state_dict(), folder)
    dist.barrier()
    with pytest.raises(ValueError, match=refusal):
        load(build(), folder)


@pytest.mark.parametrize(
    ("fields", "old", "refusal"),
    [
        ({"moe_router_topk_limited_devices": None}, {"router_bias": False}, "Pass router_bias=False"),
        ({"add_bias_linear": False}, {"group_score": "max"}, 'Pass group_score to the spec function: "max"'),
    ],
)
def test_what_the_earlier_defaults_stored_is_refused_with_the_keyword_to_pass(tmp_path_factory, fields, old, refusal):
    run_on(
        2, _stored_with_other_defaults, [str(tmp_path_factory.mktemp("old")) for _ in range(2)], fields, old, refusal
    )


def _te_layout():
    start()
    config = make_config(num_moe_experts=2)
    ours, reference = build_layer(swap_moe(te_grouped_spec()), config), build_layer(stock_spec(config), config)
    weights = {}
    for name, parameter in reference.named_parameters():
        parameter.data.copy_(randn(*parameter.shape))
        parts = name.split(".")
        weights[f"experts.{parts[3]}.{parts[4]}{parts[2]}" if parts[0] == "experts" else name] = parameter
    ours.load_state_dict(weights)
    x = randn(6, 2, 16)
    assert_near(ours(x)[0], reference(x)[0])
    return list(ours.experts.state_dict())


def test_under_transformer_engines_grouped_spec_parameters_take_its_names():
    names = ["weight0", "bias0", "weight1", "bias1", "_extra_state"]
    assert run_on(1, _te_layout) == [[f"{linear}.{name}" for linear in ("linear_fc1", "linear_fc2") for name in names]]


def _against_transformer_engine(grouped):
    start()
    config = make_config(transformer_impl="transformer_engine", use_cpu_initialization=False)
    ours = build_layer(get_gpt_layer_with_transformer_engine_spec(8, grouped), config)
    theirs = build_layer(gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(8, grouped), config)
    ours.load_state_dict(theirs.state_dict())
    x = randn(16, 2, 16)
    assert_near(ours(x)[0], theirs(x)[0], torch.float16)  # Transformer Engine multiplies fp32 in TF32
    return [name for name, _ in ours.named_parameters()] == [name for name, _ in theirs.named_parameters()]


@pytest.mark.parametrize("grouped", [True, False])
def test_transformer_engine_spec_matches_stock_or_says_what_is_missing(grouped):
    if HAVE_TE and device().type == "cuda":
        assert all(run_on(1, _against_transformer_engine, grouped))
    elif HAVE_TE:
        assert get_gpt_layer_with_transformer_engine_spec(8, grouped).submodules.mlp.module is MoELayer
    else:
        with pytest.raises(ImportError, match="needs Transformer Engine"):
            get_gpt_layer_with_transformer_engine_spec(8, grouped)
