"""What a rehearsal does to a GPU recipe's settings and specs. tests/integration has it in Megatron's loop."""

import argparse
import dataclasses

import pytest
import torch
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import MLATransformerConfig, TransformerConfig

from moekit.cpu_host.rehearsal import rehearsal
from moekit.cpu_host.settings import REFUSED, REPLACED, fit_to_cpu
from moekit.megatron import MoELayer, install
from tests.environment import needs_megatron
from tests.megatron_setup import make_config, start
from tests.ranks import run_on_cpu
from tests.tensors import assert_near, gradients

TOKENS = torch.arange(8)[None]
# From Transformer Engine's names to those of the local spec.
NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}


def test_settings_for_gpus_are_replaced_and_told_once():
    lines = []
    with rehearsal(lines.append, hidden=["Apex"]):
        for _ in range(2):
            config = make_config(transformer_impl="transformer_engine", moe_permute_fusion=True, qk_layernorm=True)
    assert (config.transformer_impl, config.moe_permute_fusion, config.qk_layernorm) == ("local", False, True)
    (line,) = lines
    assert line.endswith("Apex hidden, transformer_impl=local, moe_permute_fusion=False")
    assert make_config(transformer_impl="transformer_engine").transformer_impl == "transformer_engine"


@pytest.mark.parametrize(
    ("name", "value"),
    [("fp8", "hybrid"), ("exp_avg_dtype", "bf16"), ("context_parallel_size", 2)],
)
def test_what_cannot_be_replaced_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"no GPU.*{name}={value!r}"):
        fit_to_cpu(argparse.Namespace(**{name: value}))


def test_cuda_graphs_are_switched_off():
    settings = argparse.Namespace(cuda_graph_impl="local", moe_expert_rank_capacity_factor=1.5)
    assert (
        fit_to_cpu(settings) == vars(settings) == {"cuda_graph_impl": "none", "moe_expert_rank_capacity_factor": None}
    )


@needs_megatron("0.21")
def test_every_setting_is_one_of_megatrons_and_no_default_is_refused():
    from megatron.training.arguments import add_megatron_arguments

    defaults = add_megatron_arguments(argparse.ArgumentParser()).parse_args([])
    names = vars(defaults).keys() | {field.name for field in dataclasses.fields(TransformerConfig)}
    assert (REPLACED.keys() | REFUSED.keys()) - names == set()
    assert fit_to_cpu(defaults)["transformer_impl"] == "local"


def _local_names(tensors):
    for theirs, local in NORMS.items():
        tensors = {name.replace(theirs, local): tensor for name, tensor in tensors.items()}
    return tensors


def _transformer_engines_spec_beside_the_local_one(normalization):
    start()
    with rehearsal(lambda line: None):
        config = make_config(
            normalization=normalization, moe_layer_freq=[0, 1], qk_layernorm=True, add_bias_linear=False
        )
        models = [
            GPTModel(config, gpt_layer_specs.get_gpt_decoder_block_spec(config, uses_te), 32, 8)
            for uses_te in (True, False)
        ]
        stand_in, local = models
        for parameter in stand_in.parameters():
            parameter.data.normal_(std=0.5)  # or the norms' weights would all be 1
        assert "decoder.layers.0.mlp.linear_fc1.layer_norm_weight" in stand_in.state_dict()
        local.load_state_dict(_local_names(stand_in.state_dict()))
        for model in models:
            model(TOKENS, TOKENS, None, labels=TOKENS).sum().backward()
    assert_near(*(dict(sorted(_local_names(gradients(model)).items())) for model in models))


@needs_megatron("0.21")
@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
def test_a_spec_of_transformer_engines_computes_what_the_local_one_does(normalization):
    run_on_cpu(1, _transformer_engines_spec_beside_the_local_one, normalization)


def _hybrid_model():
    from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec
    from megatron.core.models.hybrid.hybrid_model import HybridModel

    start()
    with rehearsal(lambda line: None), install():
        config = make_config(num_layers=3, mtp_num_layers=1, add_bias_linear=False)
        model = HybridModel(config, hybrid_stack_spec, 32, 8, hybrid_layer_pattern="*E-/*E")
        model(TOKENS, TOKENS, None, labels=TOKENS).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    return sum(isinstance(module, MoELayer) for module in model.modules())


@needs_megatron("0.21")
def test_the_hybrid_stacks_own_spec_trains():
    assert run_on_cpu(1, _hybrid_model) == [2]


def _latent_attention():
    start()
    sizes = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_head_dim": 4, "qk_pos_emb_head_dim": 4, "v_head_dim": 6}
    with rehearsal(lambda line: None):
        config = MLATransformerConfig(num_layers=1, hidden_size=16, num_attention_heads=2, **sizes)
        model = GPTModel(config, gpt_layer_specs.get_gpt_layer_local_spec(multi_latent_attention=True), 32, 8).eval()
        logits, other = (model(tokens, TOKENS, None)[0] for tokens in (TOKENS, TOKENS.where(TOKENS != 4, 20)))
    assert_near(logits[:4], other[:4])
    assert not torch.allclose(logits[5:], other[5:])


def test_latent_attention_runs_and_is_causal():
    run_on_cpu(1, _latent_attention)
