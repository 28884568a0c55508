"""Checks that fail in known ways, in a module that the doctor's process can import."""

import os
from functools import partial
from itertools import count

from moekit.cli.doctor import checks
from moekit.kernels import grouped_mm


def all_checks(device):
    values, bits = (each for name, each in checks.all_checks(device).items() if name.startswith("grouped_mm"))
    return {
        "values": partial(_with_a_drifting_gradient, values),
        "bits": partial(_with_a_drifting_gradient, bits),
        "crash": partial(os._exit, 9),
        "last": lambda: None,
    }


def _with_a_drifting_gradient(check):
    backward = grouped_mm.backward
    calls = count(1)

    def drifting(*arguments):
        gradients = backward(*arguments)
        return gradients._replace(weight2=gradients.weight2 * (1 + next(calls) / 10))

    grouped_mm.backward = drifting
    check()
