"""Each gate against its paper's definition, written out token by token in float64."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import moekit
from moekit.router.gates import GATES
from tests.ranks import device, run_on
from tests.tensors import assert_near, gradients, randn, tensor


def build(gate, experts=4, sequence_group=None, **fields):
    """Its logits are its input, if that is [T, E]."""
    fields = {"moe_aux_loss_coeff": 0.5, "params_dtype": torch.float64} | GATES[gate].fields | fields
    config = moekit.MoEConfig(hidden_size=experts, num_moe_experts=experts, **fields)
    router = GATES[gate].router(config, sequence_group=sequence_group).to(device())
    router.weight.data.copy_(torch.eye(experts))
    return router


@pytest.mark.parametrize("k", [2, 4])
def test_noisy(k):
    router, x = build("noisy", moe_router_topk=k), randn(9, 4, dtype=torch.float64)
    router.noise_weight.data.normal_()
    padding = torch.arange(9, device=device()) >= 7
    torch.manual_seed(1)
    ids, weights = router.route(x.masked_fill(padding[:, None], math.nan), padding)
    weights[:, 0].sum().backward()

    torch.manual_seed(1)
    clean, spread = x @ router.weight.T, F.softplus(x @ router.noise_weight.T) + 0.01
    noisy = (clean + torch.randn_like(clean) * spread)[:7]
    best = noisy.topk(k)
    importance = torch.zeros_like(noisy).scatter(1, best.indices, best.values.softmax(1)).sum(0)
    load = torch.zeros_like(importance)
    for token, expert in torch.cartesian_prod(torch.arange(7), torch.arange(4)).tolist():
        others = torch.cat([noisy[token, :expert], noisy[token, expert + 1 :]]).sort(descending=True).values
        margin = (clean[token, expert] - others[k - 1]) / spread[token, expert] if k < 4 else tensor(math.inf)
        load[expert] += (1 + torch.erf(margin / math.sqrt(2))) / 2
    losses = [((each - each.mean()) ** 2).mean() / each.mean() ** 2 for each in (importance, load)]
    expected = torch.autograd.grad(best.values.softmax(1)[:, 0].sum() + 0.5 * sum(losses), list(router.parameters()))

    assert torch.equal(ids[:7], best.indices)
    assert_near(gradients(router), dict(zip(("weight", "noise_weight"), expected, strict=True)), torch.float64)
    assert moekit.collect_stats(router)[0].gate_losses == pytest.approx(
        {"importance_loss": losses[0].item(), "load_loss": losses[1].item()}
    )
    assert torch.equal(router.eval().route(x).expert_ids, clean.topk(k).indices)


def test_switch():
    """Three tokens want expert 0, which has room for ceil(1.25 · 4 / 3) = 2."""
    router, x = build("switch", 3), tensor([[3.0, 1, 1], [1, 3, 1], [3, 1, 1], [6, 1, 1]]).log().double()
    ids, weights = router.route(x)
    assert ids.flatten().tolist() == [0, 1, 0, -1]
    noise = (weights[:3, 0] / 0.6 - 1).abs()
    assert 0 < noise.min() <= noise.max() < 0.4 * math.log(3) * 0.01  # the most that a jitter of 1% can do
    loss = 3 * (3 / 4 * (0.6 + 0.2 + 0.6 + 0.75) / 4 + 1 / 4 * (0.2 + 0.6 + 0.2 + 0.125) / 4)
    assert moekit.collect_stats(router)[0].aux_loss == pytest.approx(loss, rel=0.01)
    assert_near(router.eval().route(x).weights[:, 0], [0.6, 0.6, 0.6, 0.75])


def test_gshard_seats_all_first_choices_before_any_second():
    """A second expert as heavy as the first is never skipped. Each expert has room for 2."""
    x = tensor([[9, 9, 0, 0], [9, 9, 0, 0], [0, 9, 9, 0], [9, 0, 0, 9]], dtype=torch.float64)
    router = build("gshard")
    ids, weights = router.route(x)
    assert ids.tolist() == [[0, 1], [0, -1], [1, 2], [-1, 3]]
    assert_near(weights, (ids >= 0) / 2)

    (0 * weights.sum()).backward()
    loss = 4 * (tensor([3, 1, 0, 0]) / 4 * (x @ router.weight.T).softmax(1).mean(0)).sum()
    assert_near(router.weight.grad, torch.autograd.grad(0.5 * loss, router.weight)[0], torch.float64)
    assert moekit.collect_stats(router)[0].gate_losses == pytest.approx({"first_choice_loss": loss.item()})
    assert (router.eval().route(x).expert_ids >= 0).all()


def test_gshard_keeps_a_second_expert_with_twice_its_weight():
    x = tensor([[8.0, 2, 1, 1]]).log().double().expand(10_000, -1)
    kept = (build("gshard", moe_expert_capacity_factor=None).route(x).expert_ids >= 0).double().mean(0)
    assert kept.tolist() == pytest.approx([1, 2 * 0.2], abs=0.02)


def _gradient_of_the_losses(gate, split):
    """Each token is given the same noise, wherever it is."""
    torch.manual_seed(0)
    x, router = randn(8, 4, dtype=torch.float64), build(gate, sequence_group=dist.group.WORLD if split else None)
    noise = torch.randn_like(x)
    if split:
        x, noise = (each.chunk(2)[dist.get_rank()] for each in (x, noise))
    with mock.patch("torch.randn_like", return_value=noise):
        (0 * router.route(x).weights.sum()).backward()
    return gradients(router)


@pytest.mark.parametrize("gate", ["noisy", "gshard"])
def test_the_losses_of_a_split_sequence_are_those_of_the_whole(gate):
    first, second = run_on(2, _gradient_of_the_losses, gate, True)
    summed = {name: first[name].cpu() + second[name].cpu() for name in first}
    assert_near(summed, run_on(2, _gradient_of_the_losses, gate, False)[0], torch.float64)
