"""A cached check runs again after each kind of change to what it has read, and only then."""

import pytest
import torch
from torch import nn

from moekit.megatron.hook_detection import cached_check, depends_on, has_hook, has_parameter, hidden_method

CHANGES = {
    "an attribute is set": lambda linear: setattr(linear, "in_features", 3),
    "an attribute is deleted": lambda linear: delattr(linear, "in_features"),
    "an attribute appears": lambda linear: setattr(linear, "missing", 1),
    "the class is another": lambda linear: setattr(linear, "__class__", nn.Bilinear),
    "a hook is added": lambda linear: linear.register_forward_hook(print),
    "forward is replaced": lambda linear: setattr(linear, "forward", print),
    "a method is hidden": lambda linear: setattr(linear, "extra_repr", print),
    "an empty place gets a parameter": lambda linear: setattr(linear, "bias", nn.Parameter(torch.zeros(2))),
    "a parameter appears": lambda linear: setattr(linear, "scale", nn.Parameter(torch.zeros(2))),
    "a parameter is deleted": lambda linear: delattr(linear, "weight"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_check_runs_once_for_each_change(change):
    runs = []

    @cached_check
    def check(model):
        runs.append(None)
        for linear in model:
            depends_on(linear, "in_features", "missing")
            has_hook(linear)
            hidden_method(linear, ("extra_repr",))
            for name in ("weight", "bias", "scale"):
                has_parameter(linear, name)
        return len(runs)

    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    assert [check(model), check(model)] == [1, 1]
    CHANGES[change](model[1])
    assert [check(model), check(model)] == [2, 2]
