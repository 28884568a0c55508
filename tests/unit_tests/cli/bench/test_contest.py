from dataclasses import replace
from itertools import groupby

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from moekit.cli.bench.command import check_outcome
from moekit.cli.bench.contenders import CONTENDERS, choose_contenders
from moekit.cli.bench.contenders.base import Contender
from moekit.cli.bench.contenders.ours import MoekitLayer, moekit_layer
from moekit.cli.bench.contest import Contest
from moekit.cli.bench.problem import Problem, margins, route
from moekit.cli.bench.workloads import Workload
from moekit.cli.launcher import Rank
from moekit.config import BACKENDS
from moekit.io.messages import RunError
from tests.unit_tests.cli.bench import flawed

ALONE = Rank(torch.device("cpu"))
SMALL = Workload("small", tokens=48, hidden_size=32, expert_size=16, experts=8, top_k=2)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_each_wrong_result_is_caught_and_not_timed(dtype):
    faults = {
        flawed.loses_a_token: "the output is off",
        flawed.nan_in_inference: "the output without gradients is off by nan",
        flawed.no_input_gradient: "the input's gradient",
        flawed.scales_the_router_gradient: "the router's gradient",
        flawed.swaps_two_experts_gradients: "weight1's gradient",
        flawed.skips_a_column_of_gradient: "weight2's gradient",
    }
    result = Contest(replace(SMALL, dtype=dtype), ALONE).run(list(map(flawed.contender, faults)), seconds=0)
    for row, fault in zip(result.rows, faults.values(), strict=True):
        assert (row.status, row.forward, row.with_backward) == ("wrong", None, None)
        assert row.reason.startswith(fault)
    with pytest.raises(RunError, match="Wrong results from loses_a_token, nan_in_inference"):
        check_outcome([result])


@pytest.mark.parametrize(
    "changes",
    [
        {"tokens": 1, "dtype": "bf16"},
        {"top_k": 1, "dtype": "fp16"},
        {"top_k": 8, "hidden_size": 7, "expert_size": 3},
        {"experts": 16, "top_k": 4, "groups": 4, "kept_groups": 2, "routing": "skewed"},
    ],
    ids=str,
)
def test_right_results_pass(changes):
    (row,) = Contest(replace(SMALL, **changes), ALONE).run(choose_contenders(["moekit-cpu"]), seconds=0).rows
    assert (row.status, row.reason) == ("ok", None)


@pytest.mark.parametrize(("steady", "turns"), [(False, "abab"), (True, "abababab")])  # ab ba ab, once or twice
def test_steps_take_turns_and_start_without_gradients(steady, turns):
    steps = []

    class Watched(MoekitLayer):
        def step(self, training):
            assert torch.is_grad_enabled() == self.module.training == training
            assert all(tensor.grad is None for tensor in (self.x, *self.module.parameters()))
            steps.append((self, training))
            return super().step(training)

    pair = [Contender(name, "moekit", lambda problem: Watched(problem, "cpu")) for name in "ab"]
    Contest(SMALL, ALONE).run(pair, seconds=0, steady=steady)
    timed = [layer for layer, training in steps[4:] if training][:-2]  # without the checks and the peaks
    first = steps[0][0]
    assert "".join(letter for letter, _ in groupby("ab"[layer is not first] for layer in timed)) == turns


def test_every_back_end_is_a_contender():
    assert [each.name for each in choose_contenders(["moekit"])] == [f"moekit-{b}" for b in BACKENDS if b != "auto"]
    assert choose_contenders() == list(CONTENDERS)


@pytest.mark.parametrize(("backend", "reason"), [("triton", "interpreter is never timed"), ("abacus", "'abacus'")])
def test_a_back_end_that_cannot_run_says_why(backend, reason):
    contender = Contender(backend, "moekit", lambda problem: moekit_layer(problem, backend))
    result = Contest(SMALL, ALONE).run([contender], seconds=0)
    assert result.rows[0].status == "missing"
    assert reason in result.rows[0].reason
    with pytest.raises(RunError, match="No contender could be measured"):
        check_outcome([result])


@pytest.mark.parametrize(("tokens", "rows"), [(48, 96), (1, 2), (7, 8)])
def test_the_bound_does_the_flops_that_it_reports(tokens, rows):
    workload = replace(SMALL, tokens=tokens)
    (contender,) = choose_contenders(["bmm"])
    bound = contender.build(Problem(workload, ALONE))
    (row,) = Contest(workload, ALONE).run([contender], seconds=0, steady=True).rows
    for training, figures, gemms in ((False, row.forward, 1), (True, row.with_backward, 3)):
        with bound.active(training), FlopCounterMode(display=False) as counter:
            bound.step(training)
        assert counter.get_total_flops() == gemms * 2 * rows * (32 * 32 + 16 * 32)
        for timed in (figures, figures.steady):
            assert timed.tflops * timed.seconds * 1e12 == pytest.approx(counter.get_total_flops())


def test_group_limited_routing_on_paper():
    """The best expert, 0, is in a group that scores 9 + 0, behind 5 + 6."""
    workload = replace(SMALL, experts=4, groups=2, kept_groups=1)
    logits = torch.tensor([[9.0, 0.0, 5.0, 6.0]])
    ids, weights = route(logits, workload)
    assert ids.tolist() == [[3, 2]]
    assert weights[0].tolist() == pytest.approx([0.7311, 0.2689], abs=1e-4)
    assert margins(logits, workload).tolist() == [2.0]


def test_no_token_is_near_a_tie():
    problem = Problem(replace(SMALL, tokens=8192, experts=256, top_k=8), ALONE)
    best = (problem.x @ problem.router.T).topk(9).values
    assert (best[:, 7] - best[:, 8]).min() > 9e-4


def test_skewed_routing_overloads_an_expert_and_balanced_does_not():
    workload = replace(SMALL, tokens=2048, hidden_size=256, experts=32)
    balanced, skewed = (Contest(replace(workload, routing=r), ALONE).run([], 0) for r in ("balanced", "skewed"))
    assert balanced.busiest_expert < 1.5
    assert skewed.busiest_expert > 4
