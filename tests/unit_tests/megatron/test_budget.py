"""`moe_expert_rank_capacity_factor`, under the wrapper with which Megatron's training loop runs a step again."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from megatron.core.full_cuda_graph import FullCudaGraphWrapper
from megatron.core.transformer import TransformerConfig

from moekit import collect_stats
from moekit.megatron import install, swap_moe
from moekit.moe import experts
from tests.environment import needs_megatron, since
from tests.megatron_setup import SEQUENCE, Training, build_gpt, build_layer, make_config, start, stock_spec
from tests.ranks import device, run_on, run_on_cpu
from tests.recorded_graphs import megatron_graphs
from tests.tensors import assert_near, randn
from tests.unit_tests.megatron.test_gpt import DEEPSEEK, FIELDS
from tests.unit_tests.megatron.test_graphs import PARTIAL, graphed_config, replays_in

ROUTES = 2 * SEQUENCE * 2  # of a rank's micro-batch


def _three_steps(ep, factor):
    """How often each step ran, and the sizes that the experts were given for their buffers."""
    from megatron.core.transformer.moe.paged_stash import PagedStashRunner

    start(ep)
    stock = build_gpt(make_config(ep, **FIELDS), ours=False)
    with install():
        config = make_config(ep, **FIELDS, moe_expert_rank_capacity_factor=factor)
    ours = build_gpt(config, ours=True)
    ours.load_state_dict(stock.state_dict())
    bounded, plain = Training(ours), Training(stock)
    real_schedule, runs = bounded.schedule, []

    def schedule(**arguments):
        runs[-1] += 1
        return real_schedule(**arguments)

    bounded.schedule = PagedStashRunner(config, False, bounded.models, bounded.optimizer, schedule)
    bounded.schedule.moe_layers.pop()  # as it misses the layers in a hybrid model's MTP stack
    sizes = set()
    for step in range(3):
        runs.append(0)
        with patch.object(experts, "fused_experts", wraps=experts.fused_experts) as op:
            actual, expected = bounded.step(step), plain.step(step)
        sizes |= {call.args[-1] for call in op.call_args_list}
        names = expected if runs[-1] == 1 else ("loss", "grad_norm")  # Megatron's log keeps the first run too
        assert_near(*({name: each[name] for name in names} for each in (actual, expected)), what=f"step {step}")
    return runs, sizes


@pytest.mark.parametrize(
    ("ep", "factor", "runs", "sizes"),
    [(2, 1.75, 1, {ROUTES * 7 // 4}), (2, 0.75, 2, {ROUTES * 3 // 4, 2 * ROUTES}), (1, 0.5, 2, {ROUTES // 2, None})],
)
def test_buffers_are_bounded_and_no_step_that_counts_drops_a_route(ep, factor, runs, sizes):
    if since("0.18"):
        assert run_on(ep, _three_steps, ep, factor) == [([runs] * 3, sizes)] * ep
    else:
        assert not hasattr(TransformerConfig, "moe_expert_rank_capacity_factor")


def _overflow_in_a_replayed_step():
    from megatron.core.transformer.moe.paged_stash import PagedStashRunner

    start(2)
    fields = {"moe_router_bias_update_rate": 0}
    stock = build_gpt(make_config(2, **FIELDS | DEEPSEEK | fields), ours=False)
    with megatron_graphs():
        config = graphed_config(2, "full_iteration", [], **fields, moe_expert_rank_capacity_factor=1.75)
        ours = build_gpt(config, ours=True)
        ours.load_state_dict(stock.state_dict())
        bounded, plain = Training(ours), Training(stock)
        schedule = FullCudaGraphWrapper(bounded.schedule, cuda_graph_warmup_steps=1)
        bounded.schedule = PagedStashRunner(config, False, bounded.models, bounded.optimizer, schedule)
        for step in range(4):
            for gpt in (ours, stock):
                gpt.decoder.layers[0].mlp.router.expert_bias[:2] = 9 * (step == 2)  # then rank 0 gets every route
            actual = replays_in(bounded.step, step) if step else bounded.step(step)
            assert_near(actual["grad_norm"], plain.step(step)["grad_norm"], what=f"step {step}")


@needs_megatron("0.18")
def test_a_replayed_step_that_overflows_runs_again():
    run_on(2, _overflow_in_a_replayed_step)


def _overflow_in_a_loop_of_ones_own(ep, etp, recompute):
    """All routes go to the first two experts, whose rank has room for as many as one rank sends."""
    start(ep, etp=etp)
    fields = {"recompute_granularity": "selective", "recompute_modules": ["moe"]} if recompute else {}
    with install():
        config = make_config(ep, **fields, add_bias_linear=False, moe_expert_rank_capacity_factor=1.0)
    unbounded = make_config(ep, **fields, add_bias_linear=False)
    layer, dropless = (build_layer(swap_moe(stock_spec(each)), each) for each in (config, unbounded))
    dropless.load_state_dict(layer.state_dict())
    x = randn(8, 1, 16).requires_grad_()
    even = (torch.arange(16, device=device()) * 4 + torch.arange(16, device=device()) // 2).view(8, 2) % 8
    skewed = torch.arange(2, device=device()).expand(8, 2)

    def step(model, ids):
        with torch.no_grad():
            model.router.weight.copy_(torch.eye(8, 16))
            x[..., :8] = torch.zeros(8, 8, device=device()).scatter(1, ids, 1.0)[:, None]
        y, _ = model(x)
        y.sum().backward()
        return y

    for _ in range(2):
        assert_near(step(layer, even), step(dropless, even))
    assert collect_stats(layer)[0].dropped == 0
    y = step(layer, skewed)
    (stats,) = collect_stats(layer)
    is_served = dist.get_rank() < etp
    assert_near(y, step(dropless, skewed) * is_served)
    assert (stats.dropped, int(stats.tokens_per_expert.sum())) == ((0, 16) if is_served else (16, 0))
    with pytest.raises(RuntimeError, match="more routes than moe_expert_rank_capacity_factor allows"):
        step(layer, even)
    layer.token_dispatcher.reset_over_budget()
    assert_near(step(layer, even), step(dropless, even))


@needs_megatron("0.18")
@pytest.mark.parametrize(("ep", "etp", "recompute"), [(2, 1, False), (2, 1, True), (2, 2, False)])
def test_an_overflow_that_nobody_handles_is_counted_and_fails_the_next_call_on_all_ranks(ep, etp, recompute):
    """On a GPU the failure is the device's, after which the process cannot go on."""
    run_on_cpu(ep * etp, _overflow_in_a_loop_of_ones_own, ep, etp, recompute)


def _unhandled_overflow_in_a_replayed_step():
    start(2)
    with megatron_graphs():  # whose graphs refuse a read on the host
        config = graphed_config(
            2, "full_iteration", [], moe_router_bias_update_rate=0, moe_expert_rank_capacity_factor=1.75
        )
        training = Training(build_gpt(config, ours=True))
        training.schedule = FullCudaGraphWrapper(training.schedule, cuda_graph_warmup_steps=1)
        for step in range(3):
            training.step(step)
        training.gpt.decoder.layers[0].mlp.router.expert_bias[:2] = 9
        with pytest.raises(RuntimeError, match="more routes than moe_expert_rank_capacity_factor allows"):
            training.step(3)
        training.gpt.decoder.layers[0].mlp.token_dispatcher.reset_over_budget()


@needs_megatron("0.18")
def test_it_fails_with_no_host_sync():
    run_on_cpu(2, _unhandled_overflow_in_a_replayed_step)


def _refusals():
    start(2)

    def build(impl, scopes, **swap):
        config = graphed_config(2, impl, scopes, moe_expert_rank_capacity_factor=1.5)
        swap_moe(stock_spec(config), **swap).submodules.mlp(config=config)

    for impl in ("local", "transformer_engine"):
        build(impl, PARTIAL)
        for scopes in (["moe"], []):
            with pytest.raises(ValueError, match="would replay the bound"):
                build(impl, scopes)
    with pytest.raises(ValueError, match=r"capacity_factor needs moekit's dispatcher.* dispatcher='stock' was asked"):
        build("none", [], dispatcher="stock")


@needs_megatron("0.18")
def test_a_bound_that_could_not_be_kept_or_lifted_is_refused():
    run_on(2, _refusals)
