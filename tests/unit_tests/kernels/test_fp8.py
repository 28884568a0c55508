"""Rows as FP8, against the format's definition in float64."""

import pytest
import torch

from moekit.kernels.permute import fp8
from tests.ranks import device
from tests.tensors import poisoned_memory, randn, tensor

E4M3 = torch.tensor([m / 512 if e == 0 else (8 + m) * 2.0 ** (e - 10) for e in range(16) for m in range(8)][:-1])


def by_definition(x):
    """Each tile of 128 over its power of two, to the nearest e4m3 value. Of two as near, the one with the even code."""
    tiles = []
    for tile in x.detach().cpu().double().split(128, dim=1):
        scale = (tile.abs().amax(1, keepdim=True) / 448).log2().ceil().clamp(min=-117).exp2()
        distances = ((tile / scale).abs()[..., None] - E4M3.double()).abs()
        nearest = distances == distances.amin(2, keepdim=True)
        codes = (nearest * (2 - torch.arange(len(E4M3)) % 2)).argmax(2)
        rounded = E4M3.double()[codes] * tile.sign() * scale
        tiles.append(rounded.where(tile.isfinite().all(1, keepdim=True), torch.nan))
    top = torch.finfo(x.dtype).max
    return torch.cat(tiles, dim=1).clamp(-top, top).to(x)


def round_trip(backend, x, row_to_token=None):
    with poisoned_memory():
        packed = fp8.quantise_rows(x, row_to_token, backend)
        assert torch.equal(packed, fp8.quantise_rows(x, row_to_token))
        return fp8.restore_rows(packed, x.shape[1], x.dtype, backend)


both = pytest.mark.parametrize("backend", ["cpu", "triton"])
dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


@both
def test_the_worked_example(backend):
    assert round_trip(backend, tensor([[3, 0.1, -1.3]])).tolist() == [[3, 0.1015625, -1.25]]


@both
@dtypes
@pytest.mark.parametrize("width", [1, 128, 300])
def test_any_width_and_size(backend, dtype, width):
    torch.manual_seed(width)
    sizes = torch.randint(-18, 1, (19, width)) + torch.randint(-20, 10, (19, 1))
    x = (randn(19, width) * sizes.exp2().to(device())).to(dtype)
    x[0] = 0
    x[1, 0] = torch.finfo(dtype).max  # which rounds up past the top
    x[2] = torch.finfo(dtype).smallest_normal * 600
    row_to_token = torch.randint(19, (23,)).int().to(device())
    assert torch.equal(round_trip(backend, x), by_definition(x))
    assert torch.equal(round_trip(backend, x, row_to_token), by_definition(x)[row_to_token])
    assert round_trip(backend, x[:0]).shape == (0, width)


@both
def test_every_value_and_every_tie(backend):
    values = torch.cat([E4M3, (E4M3[1:] + E4M3[:-1]) / 2])
    x = torch.stack([values, -values, torch.full_like(values, 448)], dim=1).to(device())
    assert torch.equal(round_trip(backend, x), by_definition(x))


@both
@dtypes
def test_what_is_not_finite_spoils_only_its_own_tile(backend, dtype):
    x = randn(4, 200, dtype=dtype)
    x[0, 3], x[1, 130], x[2, 0] = torch.nan, torch.inf, -torch.inf
    spoilt = round_trip(backend, x).isnan()
    assert spoilt.sum(1).tolist() == [128, 72, 128, 0]
    assert torch.equal(spoilt, by_definition(x).isnan())
