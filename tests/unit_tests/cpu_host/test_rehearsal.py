"""What a rehearsal does to a GPU recipe's settings and specs. tests/integration has it in Megatron's loop."""

import argparse
import dataclasses

import pytest
from megatron.core.transformer import TransformerConfig

from moekit.cpu_host.rehearsal import loop_on_cpu, rehearsal
from moekit.cpu_host.settings import REFUSED, REPLACED, fit_to_cpu
from tests.environment import needs_megatron
from tests.megatron_setup import make_config


def test_settings_for_gpus_are_replaced_and_told_once():
    lines = []
    with rehearsal(lines.append, replaced=["Apex hidden"]):
        for _ in range(2):
            config = make_config(transformer_impl="transformer_engine", moe_permute_fusion=True, qk_layernorm=True)
    assert config.transformer_impl == "transformer_engine"
    assert (config.moe_permute_fusion, config.qk_layernorm) == (False, True)
    (line,) = lines
    assert line.endswith("Apex hidden, moe_permute_fusion=False")
    assert make_config(persist_layer_norm=True).persist_layer_norm


@pytest.mark.parametrize(
    ("name", "value"),
    [("fp8", "hybrid"), ("exp_avg_dtype", "bf16"), ("context_parallel_size", 2)],
)
def test_what_cannot_be_replaced_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"no GPU.*{name}={value!r}"):
        fit_to_cpu(argparse.Namespace(**{name: value}))


@needs_megatron("0.21")
def test_megatrons_own_batch_invariance_is_refused_by_name():
    from megatron.training import arguments

    with loop_on_cpu(print), pytest.raises(ValueError, match=r"no GPU.*--batch-invariant-mode"):
        arguments.validate_args(argparse.Namespace(batch_invariant_mode=True))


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
    assert "transformer_impl" not in fit_to_cpu(defaults)
