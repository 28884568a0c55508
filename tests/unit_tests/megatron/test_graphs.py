"""Megatron's own graph manager, layers and wrappers around moekit's layer. On a CPU the graphs are recorded ones."""

from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from megatron.core.full_cuda_graph import FullCudaGraphWrapper
from megatron.core.transformer import cuda_graphs
from megatron.core.transformer.transformer_layer import MoETransformerLayer, TransformerLayer

import moekit
from moekit.megatron import install, swap_moe
from moekit.megatron.compat import GRAPH_SCOPES_FIELD, pop_logged_losses
from tests.environment import needs_megatron, since
from tests.megatron_setup import SEQUENCE, Training, build_gpt, make_config, slow_paths, start, stock_spec
from tests.ranks import device, run_on
from tests.recorded_graphs import megatron_graphs
from tests.tensors import assert_near, randn
from tests.unit_tests.megatron.test_gpt import BF16, DEEPSEEK, FIELDS, SMALL_BUCKETS
from tests.unit_tests.megatron.test_models import GLOBAL, HASH, MICRO

PARTIAL = ["moe_router", "moe_preprocess"]
LATENT = {"moe_latent_size": 8, "add_bias_linear": True, "moe_shared_expert_intermediate_size": None}
OVERLAPPED = {"moe_shared_expert_overlap": True}
BY_QUANTILES = {"moe_router_enable_expert_bias": False, "moe_aux_loss_coeff": 0.0}
# Stock's expert bias would count the filling.
PADDED = {"moe_expert_capacity_factor": 1.0, "moe_pad_expert_input_to_capacity": True, "moe_router_bias_update_rate": 0}
BIASES = ("expert_bias", "qb_beta")
RECOMPUTE = {"recompute_granularity": "selective", "recompute_modules": ["moe"]}


def graphed_config(ep, impl, scopes, **fields):
    """`install` lets a dropless layer have the scope `moe`."""
    if impl == "full_iteration" and not since("0.18"):
        impl, scopes = "local", [impl]
    graphs = {"cuda_graph_impl": impl, GRAPH_SCOPES_FIELD: list(scopes), "cuda_graph_warmup_steps": 1}
    with install():
        return make_config(ep, **FIELDS | DEEPSEEK | fields, **graphs)


def replays_in(function, *args):
    """Its result. It must replay a graph."""
    with patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay) as replay:
        result = function(*args)
    assert replay.called
    return result


def statistics(model):
    return [{"counts": each.tokens_per_expert, "aux": each.aux_loss} for each in moekit.collect_stats(model)]


def _trains_as_stock(ep, impl, scopes, fields, swap):
    start(ep)
    stock = build_gpt(make_config(ep, **FIELDS | DEEPSEEK | fields), ours=False)
    with megatron_graphs():
        ours = build_gpt(graphed_config(ep, impl, scopes, **fields), True, MoETransformerLayer, **swap)
        ours.load_state_dict(stock.state_dict())
        graphed, eager = Training(ours), Training(stock)
        if impl == "full_iteration":
            graphed.schedule = FullCudaGraphWrapper(graphed.schedule, cuda_graph_warmup_steps=1)
        actual = [graphed.step(0), *(replays_in(graphed.step, step) for step in (1, 2, 3))]
    for step, results in enumerate(actual):
        assert_near(results, eager.step(step), what=f"step {step}")
    assert slow_paths() == []
    assert_near(*({name: each for name, each in gpt.named_buffers() if name.endswith(BIASES)} for gpt in (ours, stock)))
    return {int(each.tokens_per_expert.sum()) + each.dropped for each in moekit.collect_stats(ours)}


@pytest.mark.parametrize(
    ("ep", "impl", "scopes", "fields", "swap"),
    [
        (1, "local", PARTIAL, {}, {}),
        (2, "local", PARTIAL, OVERLAPPED, {}),
        (2, "local", PARTIAL, {}, {"max_rank_load": 1.0, "ranks_per_node": 1, "max_rows_per_pass": 9}),
        pytest.param(2, "local", PARTIAL, RECOMPUTE, {}, marks=needs_megatron("0.18")),
        (2, "local", PARTIAL, PADDED, {}),
        (2, "local", PARTIAL, {}, {"experts": "stock"}),
        pytest.param(
            2, "local", PARTIAL, {}, {"dispatcher": "stock"}, marks=needs_megatron("0.18")
        ),  # 0.16.1 reads on the host
        pytest.param(2, "local", ["moe"], BY_QUANTILES | MICRO, {}, marks=needs_megatron("0.19")),
        pytest.param(2, "local", PARTIAL, BY_QUANTILES | GLOBAL, {}, marks=needs_megatron("0.21")),
        (1, "local", ["moe"], {}, {}),
        (2, "local", ["moe"], {}, {}),
        (1, "full_iteration", [], {}, {}),
        (2, "full_iteration", [], RECOMPUTE, {}),
        (2, "local", PARTIAL, {}, {"overlap_chunks": 2}),
        (2, "local", ["moe"], {}, {"overlap_chunks": 2}),
    ],
    ids=str,
)
def test_four_training_steps_match_eager_stock(ep, impl, scopes, fields, swap):
    counts = run_on(ep, _trains_as_stock, ep, impl, scopes, fields, swap)
    assert counts == [{4 * 2 * 2 * SEQUENCE * 2}] * ep  # each route once


def _with_fused_accumulation(layout, scopes, options, swap):
    start(2, **layout)
    stock = build_gpt(make_config(2, **FIELDS | DEEPSEEK), ours=False)
    with megatron_graphs():
        ours = build_gpt(graphed_config(2, "local", scopes), True, MoETransformerLayer, **swap)
        ours.load_state_dict(stock.state_dict())
        graphed, eager = Training(ours, **options), Training(stock, **options)
        ours.config.gradient_accumulation_fusion = True  # only now, since stock's linears would need Apex
        actual = [graphed.step(0), *(replays_in(graphed.step, step) for step in (1, 2))]
    for step, results in enumerate(actual):
        assert_near(results, eager.step(step), what=f"step {step}")


@pytest.mark.parametrize(
    ("layout", "scopes", "options", "swap"),
    [
        ({"pp": 2}, PARTIAL, {}, {"max_rank_load": 1.0}),
        ({}, ["moe"], SMALL_BUCKETS, {"backend": "grouped_mm"}),  # the cpu back end would read on the host
    ],
    ids=["pipeline", "two replicas"],
)
def test_replayed_gradients_reach_main_grad(layout, scopes, options, swap):
    run_on(4, _with_fused_accumulation, layout, scopes, options, swap)


def _watch_warm_up(*_):
    pass


_watch_warm_up.__module__ = "transformer_engine.pytorch.graph"


class _ForCapture(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, padding):
        with ExitStack() as hooks:
            if not torch.cuda.is_current_stream_capturing():  # Transformer Engine watches its warm-up in this way
                for module in self.layer.modules():
                    hooks.enter_context(module.register_forward_hook(_watch_warm_up))
            return self.layer._te_cuda_graph_capture(x, padding_mask=padding)


def capture_as_transformer_engine(layer, stack):
    """torch's `make_graphed_callables` is the ancestor of Transformer Engine's, and takes no keyword arguments."""
    samples = torch.ones(5, 2, 16, device=device(), requires_grad=True), randn(2, 5) > 9
    cuda_graphs._set_capture_start()
    try:
        graph = torch.cuda.make_graphed_callables(_ForCapture(layer), samples, 2, allow_unused_input=True)
    finally:
        cuda_graphs._set_capture_end()
    pop_logged_losses(in_place=True)  # as Megatron does after a capture
    setattr(layer, "te_cuda_graphs" if since("0.21") else "cuda_graphs", [graph])

    def arguments(x, padding_mask=samples[1], **_):
        return (x, padding_mask), {}

    stack.enter_context(patch.object(layer, "_get_te_cuda_graph_replay_args", arguments))


def transformer_layer(config, **swap):
    spec = swap_moe(stock_spec(config), **swap)
    kind = MoETransformerLayer if config.cuda_graph_impl == "local" else TransformerLayer
    layer = kind(config, spec.submodules).to(device())
    layer.is_first_layer = layer.is_last_layer = True
    for parameter in layer.parameters():
        parameter.main_grad = torch.zeros_like(parameter)
    return layer


def step(layer, seed, padded):
    torch.manual_seed(10 * seed + dist.get_rank())
    x = randn(5, 2, 16, grad=True)
    inputs = {"padding_mask": randn(2, 5) > 0.5} if padded else {}
    if getattr(layer.mlp.router, "tid2eid", None) is None:
        layer.mlp.router.expert_bias[:2] = 9 * (seed == 2)  # then every token goes to rank 0
    else:
        inputs["input_ids"] = torch.randint(HASH["hash_moe_vocab_size"], (2, 5)).to(device())
    y, _ = layer(x, attention_mask=None, **inputs)
    y.backward(randn(*y.shape))
    results = {"y": y.detach().clone(), "dx": x.grad}
    if (load := layer.mlp.router.local_tokens_per_expert) is not None:
        results["load"] = load.clone()
    for name, parameter in layer.named_parameters():
        results[name] = parameter.main_grad + (0 if parameter.grad is None else parameter.grad)
        parameter.main_grad.zero_()
        parameter.grad = None
    return results | {name: sums for name, sums in sorted(pop_logged_losses(in_place=True).items()) if sums.any()}


def _one_layer(ep, impl, scopes, fields, swap):
    start(ep)
    padded = since("0.20") or impl == "local"  # 0.16.1 gives Transformer Engine's graphs no mask
    eager = transformer_layer(make_config(ep, **FIELDS | DEEPSEEK | fields))
    for parameter in eager.mlp.parameters():
        parameter.data.add_(0.1)  # so that padding would show a bias
    with megatron_graphs(), ExitStack() as stack:
        graphed = transformer_layer(graphed_config(ep, impl, scopes, **fields), **swap)
        graphed.load_state_dict(eager.state_dict())
        actual = [step(graphed, 0, padded)]
        if impl == "local":
            cuda_graphs.create_cudagraphs()
        else:
            capture_as_transformer_engine(graphed, stack)
        actual += [replays_in(step, graphed, seed, padded) for seed in (1, 2, 3)]
    for seed, results in enumerate(actual):
        assert_near(results, step(eager, seed, padded), what=f"step {seed}")
    assert_near(*(statistics(each)[0] for each in (graphed, eager)))
    assert slow_paths() == []  # or the warm-up has run other kernels than the capture


@pytest.mark.parametrize(
    ("ep", "impl", "scopes", "fields"),
    [
        (2, "local", PARTIAL, LATENT),
        pytest.param(2, "local", PARTIAL, HASH | {"moe_aux_loss_coeff": [0.1, 0.2]}, marks=needs_megatron("0.20")),
        (1, "transformer_engine", ["moe_router"], {}),
        (2, "transformer_engine", ["moe_router"], {"moe_latent_size": 8} | OVERLAPPED),
        (1, "transformer_engine", PARTIAL, OVERLAPPED),
        (2, "transformer_engine", PARTIAL, LATENT),
        (2, "transformer_engine", PARTIAL, {"moe_token_dispatcher_type": "allgather"}),
        (2, "transformer_engine", ["moe"], {}),
    ],
    ids=str,
)
def test_a_replayed_layer_with_padding_equals_an_eager_one(ep, impl, scopes, fields):
    run_on(ep, _one_layer, ep, impl, scopes, fields, {})


@pytest.mark.parametrize("scopes", [["moe_router"], pytest.param(PARTIAL, marks=needs_megatron("0.18"))], ids=str)
def test_transformer_engines_graphs_work_with_stocks_dispatcher(scopes):
    run_on(2, _one_layer, 2, "transformer_engine", scopes, {}, {"dispatcher": "stock"})


def _outputs_of_a_router_graph(impl):
    start(1)
    with megatron_graphs():
        layer = transformer_layer(graphed_config(1, impl, PARTIAL, **RECOMPUTE | {"recompute_modules": ["layernorm"]}))
        assert layer.recompute_pre_mlp_layernorm
        x = randn(5, 2, 16, grad=True)
        if impl == "local":
            outputs = layer._forward_mlp_router(x)
            layer.pre_mlp_norm_checkpoint.discard_output_and_register_recompute(x * 1)  # as the last graph does
        else:
            with patch.object(cuda_graphs, "_IS_GRAPH_CAPTURING", True):
                outputs = layer._te_cuda_graph_capture(x)
    return [each.untyped_storage().nbytes() > 0 for each in outputs]


@needs_megatron("0.21")  # older ones cannot recompute a norm without Transformer Engine
@pytest.mark.parametrize("impl", ["local", "transformer_engine"])
def test_a_recomputed_norm_frees_no_output_of_the_graph(impl):
    assert run_on(1, _outputs_of_a_router_graph, impl) == [[True] * 4]


def _dispatchers():
    start(2)
    chosen = {}
    for name, scopes, swap in (("attn", ["attn"], {}), ("moe", ["moe"], {}), ("all", [], {"experts": "stock"})):
        config = graphed_config(2, "transformer_engine", scopes)
        found = swap_moe(stock_spec(config), **swap).submodules.mlp(config=config).token_dispatcher
        chosen[name] = type(getattr(found, "dispatcher", found)).__name__
    config = graphed_config(2, "transformer_engine", ["moe"])
    with pytest.raises(ValueError, match=r"scope moe needs moekit's dispatcher.* dispatcher='stock' was asked for"):
        swap_moe(stock_spec(config), dispatcher="stock").submodules.mlp(config=config)
    with pytest.raises(ValueError, match="max_rank_load plans each micro-batch on the host"):
        swap_moe(stock_spec(config), max_rank_load=1.1).submodules.mlp(config=config)
    config = graphed_config(2, "transformer_engine", PARTIAL, moe_latent_size=8, **OVERLAPPED)
    with pytest.raises(ValueError, match="Unset moe_shared_expert_overlap"):
        swap_moe(stock_spec(config)).submodules.mlp(config=config)
    if not since("0.18"):
        config = graphed_config(2, "local", PARTIAL, **RECOMPUTE)
        with pytest.raises(ValueError, match="Take moe out of recompute_modules"):
            swap_moe(stock_spec(config)).submodules.mlp(config=config)
    with pytest.raises(AssertionError, match="only supported with drop-padding"):  # Megatron's check is back
        make_config(2, cuda_graph_impl="local", **{GRAPH_SCOPES_FIELD: ["moe"]})
    return chosen


def _checks_of_the_scope_moe():
    start(2)
    with pytest.raises(ValueError, match="scope moe does not work with overlap_moe_expert_parallel_comm"):
        graphed_config(2, "transformer_engine", ["moe"], overlap_moe_expert_parallel_comm=True, **BF16)
    if since("0.18"):
        offloading = {"fine_grained_activation_offloading": True, "offload_modules": ["moe_act"]}
        with pytest.raises(ValueError, match="scope moe does not work with fine_grained_activation_offloading"):
            graphed_config(2, "transformer_engine", ["moe"], **offloading)
    dropout = RECOMPUTE | {"recompute_modules": ["core_attn"], "attention_dropout": 0.1}
    assert graphed_config(2, "transformer_engine", ["moe"], **dropout).attention_dropout == 0.1
    with pytest.raises(AssertionError, match="attention dropout is not supported"):
        graphed_config(2, "transformer_engine", ["attn", "moe"], **dropout)


def test_the_scope_moe_is_relaxed_only_in_needing_no_dropped_tokens():
    run_on(2, _checks_of_the_scope_moe)


def test_the_scope_chooses_the_dispatcher():
    expected = {"attn": "AllToAllDispatcher", "moe": "StaticDispatcher", "all": "MoEAlltoAllTokenDispatcher"}
    assert run_on(2, _dispatchers) == [expected] * 2
