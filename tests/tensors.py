"""Test data on the test's device, and comparisons."""

from contextlib import contextmanager

import torch

from tests.ranks import device

# The largest error that rounding explains, as a share of the largest expected value.
ROUNDING = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def randn(*shape, dtype=torch.float32, grad=False):
    """Drawn on the CPU, so that a seed gives the same numbers on every device."""
    return torch.randn(shape).to(device(), dtype).requires_grad_(grad)


def tensor(values, **options):
    return torch.tensor(values, device=device(), **options)


def assert_near(actual, expected, dtype=torch.float32, what=""):
    """Equal but for the rounding of `dtype`. Takes tensors, or dictionaries of them."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected), f"{list(actual)} != {list(expected)}"
        for name in expected:
            assert_near(actual[name], expected[name], dtype, f"{what} {name}")
        return
    actual, expected = (torch.as_tensor(each, dtype=torch.float64).detach().cpu() for each in (actual, expected))
    scale = float(expected.abs().max()) if expected.numel() else 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=ROUNDING[dtype] * scale, msg=lambda m: f"{what}: {m}")


def gradients(module):
    return {name: parameter.grad for name, parameter in module.named_parameters() if parameter.requires_grad}


@contextmanager
def poisoned_memory():
    """In this mode torch fills each tensor that it leaves uninitialised with NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
