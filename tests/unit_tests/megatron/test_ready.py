"""The spec that a launcher imports by name follows every flag, or refuses it by name."""

import ast
import inspect
import textwrap
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec_for_backend
from megatron.core.transformer.spec_utils import import_module

from moekit.megatron import MoELayer, ready
from tests.environment import since
from tests.megatron_setup import make_config, start
from tests.ranks import device, run_on_cpu
from tests.tensors import assert_near

FOLLOWED = [
    {"moe_layer_freq": [1, 1]},
    {"qk_layernorm": True},
    {"qk_layernorm": True, "normalization": "RMSNorm"},
    {"qk_l2_norm": True},
]
REFUSED = [
    ("moe_layer_freq", 2),
    ("moe_layer_freq", [0, 1]),
    ("multi_latent_attention", True),
    ("experimental_attention_variant", "dsa"),
    ("heterogeneous_block_specs", True),
    ("use_kitchen", True),
    ("num_moe_experts", None),
    ("transformer_impl", "inference_optimized"),
]
REFUSED_WITH_TRANSFORMER_ENGINE = [
    ("transformer_impl", "local"),
    ("moe_grouped_gemm", False),
    ("moe_use_legacy_grouped_gemm", True),
]
# Why the rest of what stock's builders read cannot change an MoE layer's spec.
NO_BEARING = {
    "the builders' words for the config, or for fields that are tested here": (
        "config",
        "transformer",
        "num_experts",
        "use_transformer_engine",
    ),
    "Megatron deals one layer's spec out to the stages itself": (
        "num_layers",
        "pipeline_model_parallel_layout",
        "pp_rank",
        "vp_stage",
    ),
    "details of features that are refused": (
        "kitchen_attention_backend",
        "mla_down_proj_fusion",
        "use_kitchen_attention",
    ),
    "for dense MLPs": ("use_grouped_gemm_for_dense_mlp", "use_te_op_fuser"),
    "unused by the builders": ("fp8",),
    "read from the config when the layer is built, as a test below shows": ("use_te_activation_func",),
    "ModelOpt's choice of a default spec, which any --spec outranks": (
        "restore_modelopt_state",
        "transformations",
        "use_arbitrary_attention_mask",
    ),
}


def _gpt_from_the_ready_spec(config):
    return GPTModel(config, import_module(("moekit.megatron.ready", "gpt_layer_spec")), 32, 8).to(device())


def _beside_stock(fields):
    start()
    config = make_config(add_bias_linear=False, **fields)
    ours = _gpt_from_the_ready_spec(config)
    assert type(ours.decoder.layers[0].mlp) is MoELayer
    block = gpt_layer_specs.get_gpt_decoder_block_spec(config, False, config.normalization, config.qk_l2_norm)
    theirs = GPTModel(config, block, 32, 8).to(device())
    assert list(dict(ours.named_parameters())) == list(dict(theirs.named_parameters()))
    ours.load_state_dict(theirs.state_dict())
    tokens = torch.arange(8, device=device())[None]
    assert_near(ours(tokens, tokens, None), theirs(tokens, tokens, None))


@pytest.mark.parametrize("fields", FOLLOWED, ids=str)
def test_it_follows_the_config(fields):
    run_on_cpu(1, _beside_stock, fields)


def test_without_transformer_engine_the_default_implementation_means_local():
    run_on_cpu(1, _beside_stock, {"transformer_impl": "transformer_engine"})


def _refuses(name, value, with_transformer_engine=False):
    start()
    config = make_config()
    if with_transformer_engine:
        vars(config).update(transformer_impl="transformer_engine", moe_grouped_gemm=True)
    setattr(config, name, value)
    # The refusal comes before anything of Transformer Engine's would be built.
    installed = mock.patch.object(ready, "HAVE_TE", True) if with_transformer_engine else nullcontext()
    with installed, pytest.raises(ValueError, match=f"cannot follow {name}=[^=]*Give swap_moe"):
        ready.gpt_layer_spec.submodules.self_attention.module(config, None)


@pytest.mark.parametrize(("name", "value"), REFUSED)
def test_it_refuses_other_layers(name, value):
    run_on_cpu(1, _refuses, name, value)


@pytest.mark.parametrize(("name", "value"), REFUSED_WITH_TRANSFORMER_ENGINE)
def test_with_transformer_engine_it_refuses_another_order_of_parameters(name, value):
    run_on_cpu(1, _refuses, name, value, with_transformer_engine=True)


def _building_a_model_is_refused():
    start()
    with pytest.raises(ValueError, match="cannot follow moe_layer_freq=2"):
        _gpt_from_the_ready_spec(make_config(moe_layer_freq=2))


def test_the_refusal_comes_as_a_model_is_built():
    run_on_cpu(1, _building_a_model_is_refused)


def test_grouped_gemm_without_transformer_engine_is_refused_where_it_means_legacy_experts():
    if since("0.17"):
        run_on_cpu(1, _beside_stock, {"moe_grouped_gemm": True})
    else:
        run_on_cpu(1, _refuses, "moe_grouped_gemm", True)


def _with_apex_rms_norm_is_refused():
    class ApexNorm: ...

    with mock.patch.object(ready.gpt_layer_spec.submodules, "input_layernorm", ApexNorm):
        _refuses("normalization", "RMSNorm")


def test_it_refuses_a_normalization_that_needs_another_class_of_norm():
    run_on_cpu(1, _with_apex_rms_norm_is_refused)


def test_stocks_moe_spec_is_the_same_with_transformer_engines_activation():
    backend = LocalSpecProvider()
    backend.activation_func = lambda: "the activation"  # as Transformer Engine's back end has one
    on, off = (get_moe_module_spec_for_backend(backend, 8, use_te_activation_func=each) for each in (True, False))
    assert "the activation" in repr(off)
    assert repr(on) == repr(off)


def _fields_read_by(function):
    """Each `name` in `config.name` and `getattr(config, "name", ...)`."""
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
        match node:
            case ast.Attribute(value=ast.Name(id="config" | "transformer_cfg"), attr=name):
                yield name
            case ast.Attribute(value=ast.Attribute(attr="transformer"), attr=name):
                yield name
            case ast.Call(func=ast.Name(id="getattr"), args=[_, ast.Constant(value=name), *_]):
                yield name


def test_everything_that_stocks_builders_read_is_accounted_for():
    """If this fails, make `ready.py` follow or refuse the new name, or say in `NO_BEARING` why it need not."""
    builders = [
        gpt_layer_specs.get_gpt_decoder_block_spec,
        gpt_layer_specs.get_gpt_decoder_layer_specs,
    ]
    for kind in ("local", "with_transformer_engine"):  # 0.21's spec functions pass all on to those for submodules
        spec_function = getattr(gpt_layer_specs, f"get_gpt_layer_{kind}_spec")
        builders.append(getattr(gpt_layer_specs, f"get_gpt_layer_{kind}_submodules", spec_function))
    if since("0.21"):
        builders.append(import_module(("megatron.training.models.gpt", "default_layer_spec")))

    read = {name for each in builders for name in (*inspect.signature(each).parameters, *_fields_read_by(each))}
    tested = {name for fields in FOLLOWED for name in fields} | dict(REFUSED + REFUSED_WITH_TRANSFORMER_ENGINE).keys()
    assert {"qk_layernorm", "moe_layer_freq"} <= read
    assert read - tested - {name for names in NO_BEARING.values() for name in names} == set()
