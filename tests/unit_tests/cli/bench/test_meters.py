from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from moekit.cli.bench.meters import held_bytes, peak_bytes
from tests.ranks import close_all, device, run_on

MIB = 2**20


def test_held_is_what_backward_needs():
    x = torch.ones(64, 32, device=device(), requires_grad=True)
    weight = torch.ones(128, 32, device=device(), requires_grad=True)

    def forward(x):
        return (x @ weight.T + 1).sin().sum(1)  # the product keeps x, and the sine its [64, 128] input

    forward(x)  # on a GPU the first product allocates a workspace
    assert held_bytes(forward, x, [weight]) == 4 * (64 * 32 + 64 * 128)


def test_held_includes_what_is_kept_outside_autograd():
    kept = []

    def forward(x):
        kept.append(torch.from_numpy(np.ones(1000, np.uint8)))
        return x + 1

    assert held_bytes(forward, torch.ones(8, requires_grad=True), []) == 1000


@torch.library.custom_op("moekit_tests::wasteful", mutates_args=())
def wasteful(x: torch.Tensor) -> torch.Tensor:
    """48 MiB from torch and 40 from NumPy in another thread at once, and then 64 alone."""
    with ThreadPoolExecutor(1) as pool:
        both = torch.ones(48 * MIB, dtype=torch.uint8), pool.submit(np.ones, 40 * MIB, np.uint8).result()
    del both
    torch.ones(64 * MIB, dtype=torch.uint8)
    return x.clone()


def _peak_after_a_higher_one():
    wasteful(torch.ones(1))
    torch.ones(160 * MIB, dtype=torch.uint8)
    return peak_bytes(lambda: wasteful(torch.ones(1)), torch.device("cpu"))


def test_peak_sees_inside_ops_and_forgets_earlier_peaks():
    close_all()  # for a new process. In a heap that other tests have left with large holes, freed blocks stay resident
    (peak,) = run_on(1, _peak_after_a_higher_one)
    if peak is None:
        pytest.skip("this kernel cannot reset its high-water mark")
    assert peak / MIB == pytest.approx(88, abs=6)


def test_peak_counts_memory_that_malloc_had_kept():
    def step():
        return [np.ones(2**15, np.uint8) for _ in range(1024)]

    blocks = step()
    last = blocks[::64]  # these pin the heap, so freeing the rest does not shrink it
    del blocks
    peak = peak_bytes(step, torch.device("cpu"))
    del last
    if peak is None:
        pytest.skip("this kernel cannot reset its high-water mark")
    assert peak / MIB == pytest.approx(32, abs=6)
