"""Checks that fail in known ways, in a module that the doctor's process can import."""

import os
from functools import partial
from itertools import count
from unittest.mock import patch

import torch
import torch.distributed as dist

from moekit.cli.doctor import layer
from moekit.cli.doctor.checks import Check
from moekit.cli.doctor.checks import all_checks as real_checks
from moekit.kernels.experts import grouped_mm
from moekit.router.router import Router
from moekit.token_dispatcher.base import LocalDispatcher


def all_checks(device):
    real = real_checks(device)
    two_ranks = real["all-to-all: two ranks over gloo"]
    return {
        "values": Check(partial(_with_a_drifting_gradient, real["grouped_mm: layer against float64"].run)),
        "bits": Check(partial(_with_a_drifting_gradient, real["grouped_mm: same bits each time"].run)),
        "second rank": two_ranks._replace(run=partial(_with_wrong_sums_on_rank_1, two_ranks.run)),
        "crash": Check(partial(os._exit, 9)),
        "last": Check(partial(str, "a remark")),
    }


def _with_a_drifting_gradient(check):
    backward = grouped_mm.backward
    calls = count(1)

    def drifting(*arguments):
        gradients = backward(*arguments)
        return gradients._replace(weight2=gradients.weight2 * (1 + next(calls) / 10))

    grouped_mm.backward = drifting
    check()


def _with_wrong_sums_on_rank_1(check):
    """Only that rank's output is wrong, so rank 0 finds nothing."""

    def doubled(run, *arguments):
        y = run(*arguments)
        return y + y.detach() * dist.get_rank()

    with _around(layer.RoutedExperts, "__call__", doubled):
        check()


def _around(owner, name, flaw):
    """Within this context, a call of that function goes to `flaw(function, *arguments)`."""
    function = getattr(owner, name)
    return patch.object(owner, name, lambda *arguments, **options: flaw(function, *arguments, **options))


# Each of the following returns a context in which something is broken.


def rounded_logits():
    return _around(Router, "logits", lambda logits, *arguments: logits(*arguments).bfloat16().float())


def rounded_logits_in_inference():
    def flaw(logits, *arguments):
        return logits(*arguments) if torch.is_grad_enabled() else logits(*arguments).bfloat16().float()

    return _around(Router, "logits", flaw)


def large_router_gradients():
    def flaw(logits, *arguments):
        right = logits(*arguments)
        return right + (right - right.detach()) / 10

    return _around(Router, "logits", flaw)


def router_reads_padding():
    return _around(Router, "logits", lambda logits, router, x, padding: logits(router, x))


def _on_main_grads(flaw):
    """`flaw(parameter)` follows the backward pass, for each expert's `weight2`."""

    def with_hooks(fused_experts, x, ids, weights, experts, options):
        for parameter in experts.weight2:
            parameter.before = parameter.main_grad.clone()
            parameter.register_hook(lambda _, parameter=parameter: flaw(parameter))
        return fused_experts(x, ids, weights, experts, options)

    return _around(layer, "fused_experts", with_hooks)


def overwritten_main_grad():
    def flaw(parameter):
        parameter.main_grad -= parameter.before

    return _on_main_grads(flaw)


def rounded_main_grad():
    def flaw(parameter):
        parameter.main_grad.copy_(parameter.main_grad.bfloat16())

    return _on_main_grads(flaw)


def unmarked_main_grad():
    return _on_main_grads(lambda parameter: setattr(parameter, "grad_added_to_main_grad", False))


def dropped_group():
    return patch.object(layer, "all_to_all_dispatcher", lambda *_: LocalDispatcher())


def shifted_rows():
    def flaw(all_to_all, output, rows, *arguments, **options):
        return all_to_all(output, rows.roll(1, dims=0), *arguments, **options)

    return _around(dist, "all_to_all_single", flaw)
