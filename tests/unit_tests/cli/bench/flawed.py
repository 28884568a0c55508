"""Contenders with known faults, in a module that ranks can import."""

import os
import signal
from functools import partial

import torch

from moekit.cli.bench.contenders.base import Contender
from moekit.cli.bench.contenders.ours import MoekitLayer


class Flawed(MoekitLayer):
    def __init__(self, problem, flaw):
        super().__init__(problem, "cpu")
        self.flaw = flaw

    def step(self, training):
        y = super().step(training).detach().clone()
        self.flaw(self, y, training)
        return y


def contender(flaw):
    return Contender(flaw.__name__, "peer", partial(Flawed, flaw=flaw))


def loses_a_token(layer, y, training):
    y[-1] = 0


def nan_in_inference(layer, y, training):
    if not training:
        y[0, 0] = torch.nan


def no_input_gradient(layer, y, training):
    layer.x.grad = None


def scales_the_router_gradient(layer, y, training):
    if training:
        layer.module.router.weight.grad *= 1.25


def swaps_two_experts_gradients(layer, y, training):
    if training:
        gradient = layer.module.experts.weight1.grad
        gradient[[0, 1]] = gradient[[1, 0]]


def skips_a_column_of_gradient(layer, y, training):
    if training:
        layer.module.experts.weight2.grad[-1, :, -1] = 0


def asks_for_too_much_on_the_last_rank(layer, y, training):
    if layer.problem.rank.index == layer.problem.workload.ep - 1:
        torch.empty(2**60, dtype=torch.uint8)


def is_killed_at_one_token(layer, y, training):
    if len(y) == 1:
        os.kill(os.getpid(), signal.SIGKILL)
