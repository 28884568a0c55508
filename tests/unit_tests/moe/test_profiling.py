"""The stages' ranges in torch.profiler."""

import pytest
import torch

import moekit
from tests.ranks import device
from tests.tensors import randn


def ranges_in(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return [event.name.removeprefix("moekit.") for event in events if event.name.startswith("moekit.")]


def make_layer():
    config = moekit.MoEConfig(
        hidden_size=6, num_moe_experts=4, moe_ffn_hidden_size=5, moe_shared_expert_intermediate_size=4
    )
    return moekit.MoELayer(config).to(device())


def test_each_stage_has_a_range_only_while_a_profiler_runs(monkeypatch):
    layer = make_layer()
    x = randn(5, 6)
    assert ranges_in(lambda: layer(x)) == ["route", "shared_expert", "dispatch", "experts", "combine"]
    monkeypatch.setattr(torch.profiler, "record_function", None)
    layer(x)


@pytest.mark.slow
def test_a_profiler_neither_breaks_a_graph_nor_compiles_it_again():
    torch.compiler.reset()
    layer = make_layer()
    layer.compile(backend="aot_eager", fullgraph=True)
    x = randn(5, 6)
    ranges_in(lambda: layer(x))
    with torch.compiler.set_stance("fail_on_recompile"):
        layer(x)
