"""A micro-batch as Megatron runs it, for every contender. Stock's own layer vouches for the reference."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state

from moekit.cli.bench import extras
from moekit.cli.bench.contenders import choose_contenders, peers
from moekit.cli.bench.contenders.base import Contender
from moekit.cli.bench.contest import Contest
from moekit.cli.bench.problem import Problem
from moekit.cli.bench.workloads import Workload, make_workload
from moekit.cli.launcher import Rank
from tests.ranks import run_on_cpu
from tests.unit_tests.cli.bench import simulated_graphs

ALONE = Rank(torch.device("cpu"))
SMALL = Workload("small", tokens=48, hidden_size=32, expert_size=16, experts=8, top_k=2, duty="megatron")
LIMITED = {"experts": 16, "top_k": 4, "groups": 4, "kept_groups": 2, "routing": "skewed"}


def faults(workload, contenders, rank=ALONE):
    contest = Contest(workload, rank)
    return [contest.admit(each).reason for each in contenders]


def _on_ranks(workload, names):
    parallel_state.destroy_model_parallel()
    rank = Rank(torch.device("cpu"), dist.get_rank(), dist.group.WORLD if workload.ep > 1 else None)
    return faults(workload, choose_contenders(names), rank)


@pytest.mark.parametrize(
    "changes", [{}, {"dtype": "bf16"}, {"top_k": 1}, {"top_k": 8}, {"tokens": 1}, LIMITED, {"ep": 2}], ids=str
)
def test_stock_moekit_and_transformers_agree_with_the_reference(changes):
    workload = replace(SMALL, **changes)
    names = ["moekit-cpu", "megatron-sequential"] + ["transformers"] * (workload.ep == 1)
    assert run_on_cpu(workload.ep, _on_ranks, workload, names) == [[None] * len(names)] * workload.ep


def _parameters_after_a_step(name):
    parallel_state.destroy_model_parallel()
    layer = choose_contenders([name])[0].build(Problem(replace(SMALL, dtype="bf16"), ALONE))
    with layer.active(training=True):
        layer.step(training=True)
    found = [
        (each.shape, each.grad, each.main_grad.dtype, each.grad_added_to_main_grad)
        for each in layer.module.parameters()
    ]
    return sorted(found, key=lambda each: each[0])


@pytest.mark.parametrize("name", ["moekit-cpu", "transformers"])
def test_each_expert_has_its_own_weights_whose_gradients_skip_ddp_s_addition(name):
    router = ((8, 32), None, torch.float32, False)
    experts = [((32, 16), None, torch.float32, True)] * 8 + [((32, 32), None, torch.float32, True)] * 8
    assert run_on_cpu(1, _parameters_after_a_step, name) == [[router, *experts]]


class NoBalanceLoss(simulated_graphs.Plain):
    def has_balance_loss(self):
        return False


class Overwrites(simulated_graphs.Plain):
    def step(self, training):
        self.module[-1].main_grad.zero_()
        return super().step(training)


@pytest.mark.parametrize("changes", [{}, {"dtype": "bf16", "tokens": 512}, LIMITED], ids=str)
def test_a_contender_that_shirks_a_part_of_the_duty_is_wrong(changes):
    kinds = (simulated_graphs.Plain, NoBalanceLoss, Overwrites)
    contenders = [Contender(kind.__name__, "peer", partial(kind, cuda=None)) for kind in kinds]
    right, no_loss, overwrites = faults(replace(SMALL, **changes), contenders)
    assert right is None
    assert no_loss.startswith(("the input's gradient", "the router's gradient"))
    assert overwrites.startswith("weight2's gradient")


def test_a_replay_adds_to_main_grad_and_is_timed():
    cuda = simulated_graphs.SimulatedCuda()
    contender = Contender("simulated", "peer", partial(simulated_graphs.Plain, cuda=cuda))
    contest = Contest(SMALL, ALONE)
    result = contest.run([contender], seconds=0)
    with cuda.installed():
        for task in extras.remaining(result, ["replay"]):
            extras.carry_out(task, contender, contest.problem, contest.reference)
    assert result.rows[0].with_backward.replay.reason is None
    assert result.rows[0].with_backward.replay.seconds > 0


def like_sonicmoe(x, router_w, w1, b1, w2, b2, K, stream_id, activation_type, is_inference_mode_enabled, **routing):
    """The contract of sonic-moe 0.1.2's layer: `w1` is [2F, H, E] with alternating rows, and `w2` is [H, F, E]."""
    logits = F.linear(x, router_w)
    assert (logits.dtype, router_w.size(0)) == (torch.float32, w1.shape[2])
    assert logits.isfinite().all()
    chosen, ids = logits.topk(K)
    weights = chosen.softmax(1) if routing["is_softmax_over_topk"] else logits.softmax(1).gather(1, ids)
    z = torch.einsum("th,fhtk->tkf", x, w1[:, :, ids])
    y = torch.einsum("tkf,hftk,tk->th", F.silu(z[..., 0::2]) * z[..., 1::2], w2[:, :, ids], weights.to(x.dtype))
    return y, logits, ids.flatten().bincount(minlength=w1.shape[2]).int()


@pytest.mark.parametrize("duty", ["plain", "megatron"])
@pytest.mark.parametrize("changes", [{"dtype": "bf16"}, {"top_k": 1}, LIMITED], ids=str)
def test_sonicmoe_s_own_router_chooses_as_the_others_do(changes, duty, monkeypatch):
    monkeypatch.setattr(peers, "require_hopper", lambda problem: None)
    monkeypatch.setattr(peers, "require", lambda *_: SimpleNamespace(moe_TC_softmax_topk_layer=like_sonicmoe))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
    assert faults(replace(SMALL, **changes, duty=duty), choose_contenders(["sonicmoe"])) == [None]


def test_a_rank_s_share_has_the_gemms_of_the_whole_model_at_ep_8():
    share = make_workload("qwen3-30b-a3b-ep8", "cuda")
    whole = make_workload("qwen3-30b-a3b", "cuda", ep=8)
    for size in ("local_experts", "rows", "hidden_size", "expert_size"):
        assert getattr(share, size) == getattr(whole, size)
    assert share.as_megatron
