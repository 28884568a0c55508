"""`moe_expert_rank_capacity_factor`, under the wrapper with which Megatron's training loop runs a step again."""

from unittest.mock import patch

import pytest
from megatron.core.transformer import TransformerConfig

from moekit.megatron import install
from moekit.megatron.compat import IS_NEW
from moekit.moe import experts
from tests.megatron_setup import SEQUENCE, Training, build_gpt, make_config, start
from tests.ranks import run_on
from tests.tensors import assert_near
from tests.unit_tests.megatron.test_gpt import FIELDS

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
    if IS_NEW:
        assert run_on(ep, _three_steps, ep, factor) == [([runs] * 3, sizes)] * ep
    else:
        assert not hasattr(TransformerConfig, "moe_expert_rank_capacity_factor")
