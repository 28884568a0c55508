"""Forward-mode and second derivatives, and `torch.func`: right on the reference layer, and refused by the others."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad, functional

from tests.ranks import run_on
from tests.tensors import assert_near
from tests.unit_tests.moe.habits import BIASED, make_layer, side_effects, step, tokens

REFERENCE = {"moe_grouped_gemm": False, "params_dtype": torch.float64}
STEP = 1e-6
# Forward mode would script some of torch's own rules, which it cannot do under the ranks' `cpu_host`.
WITHOUT_SCRIPTS = mock.patch.dict(os.environ, PYTORCH_JIT="0")


def in_forward_mode(layer, x, direction):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, direction))).tangent


JVPS = {
    "by two backward passes": lambda layer, x, direction: functional.jvp(layer, x, direction)[1],
    "torch.func": lambda layer, x, direction: torch.func.jvp(layer, (x,), (direction,))[1],
    "dual tensors": in_forward_mode,
}


def by_differences(function, x, direction):
    return (function(x + STEP * direction) - function(x - STEP * direction)) / (2 * STEP)


def setting(fields):
    layer = make_layer(dist.group.WORLD if dist.get_world_size() > 1 else None, **fields)
    return layer, *(tokens(seed=seed, dtype=layer.config.params_dtype).detach() for seed in (0, 1))


@WITHOUT_SCRIPTS
def _jvp(fields):
    layer, x, direction = setting(REFERENCE | fields)
    expected = by_differences(layer, x, direction)
    assert_near({name: jvp(layer, x, direction) for name, jvp in JVPS.items()}, dict.fromkeys(JVPS, expected))


def _second_derivative(fields):
    layer, x, direction = setting(REFERENCE | fields | {"moe_aux_loss_coeff": 0})
    wanted = [layer.router.weight, layer.experts.weight1]

    def first(x):
        x = x.detach().requires_grad_()
        return torch.cat([each.flatten() for each in torch.autograd.grad(layer(x).square().sum(), [x, *wanted])])

    x.requires_grad_()
    (dx,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
    second = torch.autograd.grad((dx * direction).sum(), [x, *wanted])
    assert_near(torch.cat([each.flatten() for each in second]), by_differences(first, x, direction))


def _func_grad(fields):
    (layer, *_), (plain, *_) = (
        setting({"moe_grouped_gemm": False, "moe_z_loss_coeff": 0.1} | fields) for _ in range(2)
    )
    expected = step(plain)

    def loss(parameters, x):
        return torch.func.functional_call(layer, parameters, x).square().sum()

    grads, dx = torch.func.grad(loss, (0, 1))(dict(layer.named_parameters()), tokens())
    assert_near({"y": expected["y"], "dx": dx, **grads, **side_effects(layer)}, expected)


@pytest.mark.parametrize("check", [_jvp, _second_derivative, _func_grad])
@pytest.mark.parametrize(
    ("ranks", "fields"),
    [
        (1, {"moe_router_pre_softmax": True, "moe_router_load_balancing_type": "seq_aux_loss"}),
        (1, BIASED | {"moe_expert_capacity_factor": 0.8, "moe_shared_expert_intermediate_size": 4}),
        (2, {}),
        (2, {"moe_token_dispatcher_type": "allgather", "moe_router_load_balancing_type": "global_aux_loss"}),
    ],
)
def test_the_reference_layer(check, ranks, fields):
    run_on(ranks, check, fields)


@WITHOUT_SCRIPTS
def _refusals(fields, message):
    layer, x, direction = setting(fields)
    for derivative in (*JVPS.values(), lambda layer, x, _: torch.func.grad(lambda x: layer(x).sum())(x)):
        with pytest.raises(NotImplementedError, match=message):
            derivative(layer, x, direction)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("fields", "message"),
    [({}, "Use moe_grouped_gemm=False"), ({"moe_grouped_gemm": False, "max_rows_per_pass": 7}, "max_rows_per_pass")],
)
def test_the_other_paths_refuse(ranks, fields, message):
    run_on(ranks, _refusals, fields, message)
