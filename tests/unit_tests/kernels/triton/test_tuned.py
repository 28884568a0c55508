"""Which tiles a call gets, with and without a file of tuned ones."""

import json
import warnings

import pytest
import torch

from moekit import expert_mlp
from moekit.kernels import backends
from moekit.kernels.experts.activations import Activation
from moekit.kernels.experts.operands import Call, ExpertWeights
from moekit.kernels.experts.triton import choice, tiles, tuned
from moekit.kernels.experts.triton.choice import ExpertsCase
from moekit.kernels.experts.triton.tiles import hopper_tiling
from moekit.kernels.permute.permutation import sort_in_torch
from tests.ranks import device
from tests.tensors import randn
from tests.unit_tests.kernels.definition import make_inputs

BF16 = torch.bfloat16
DEFAULT = tiles.default_tiling(tiles.architecture(device()), BF16, 100)
TUNED = DEFAULT._replace(dw1=tiles.Tile(64, 128, 32, 4, 3))


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEKIT_TILES", str(tmp_path / "tiles.json"))
    backends.forget_choices()
    yield tmp_path / "tiles.json"
    backends.forget_choices()


def chosen(load, hidden=32):
    experts = ExpertWeights(randn(2, 32, hidden, dtype=BF16), randn(2, hidden, 16, dtype=BF16))
    ids = torch.zeros(load, 2, dtype=torch.int64, device=device())
    x = randn(load, hidden, dtype=BF16)
    return choice.choose_tiling(
        Call(x, randn(load, 2), experts, sort_in_torch(ids, 2, 2 * load), Activation("silu", True))
    )


def content(tiling=TUNED, portable=None, **changes):
    return tuned.as_text(
        {tuned.Key.on(device(), BF16, 32, 16, True, 100)._replace(**changes): tuned.Entry(tiling, portable or tiling)}
    )


def test_the_row_tile_follows_the_rows_per_expert():
    assert [chosen(load).up.rows for load in (1, 8, 9, 48, 49, 5000)] == [16, 16, 64, 64, 128, 128]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_entry_serves_its_shape_within_a_factor_of_two(file, encoding):
    file.write_text(content(), encoding=encoding, newline="\r\n")
    with warnings.catch_warnings(action="error"):
        assert [chosen(load) for load in (49, 50, 100, 200, 201)] == [DEFAULT, TUNED, TUNED, TUNED, DEFAULT]
        assert chosen(100, hidden=48) == DEFAULT


@pytest.mark.parametrize("changes", [{"card": "another"}, {"dtype": "float16"}, {"gated": False}], ids=str)
def test_other_entries_are_passed_over_in_silence(file, changes):
    file.write_text(content(**changes))
    with warnings.catch_warnings(action="error"):
        assert chosen(100) == DEFAULT


def test_tuned_tiles_that_fail_their_first_use_are_traced_to_the_file(file, monkeypatch):
    file.write_text(content())
    monkeypatch.setattr(backends, "on_gpu", lambda device: True)
    monkeypatch.setattr(backends, "find_problem", lambda case, _: "went wrong" if type(case) is ExpertsCase else None)
    ids, inputs = make_inputs(100, 32, 16, experts=2, dtype=BF16)
    with pytest.warns(UserWarning, match="went wrong. Its tiles are from .*tiles.json"):
        expert_mlp(expert_ids=ids, **inputs)


def test_format_version_1_is_read(file):
    key = tuned.Key.on(device(), BF16, 32, 16, True, 100)
    tile = {"rows": 64, "columns": 64, "inner": 64, "warps": 4, "stages": 4, "registers": 255, "persistent": False}
    entry = {"card": key.card, "triton": key.triton, "dtype": "bfloat16", "hidden_size": 32, "expert_size": 16}
    entry |= {
        "gated": True,
        "rows_per_expert": 100,
        "tiles": dict.fromkeys(["up", "down", "down_backward", "dx"], tile),
    }
    entry["tiles"] |= dict.fromkeys(["dw1", "dw2"], tile | {"columns": 128, "inner": 32, "stages": 3})
    file.write_text(json.dumps({"format": "moekit-tiles", "format_version": 1, "entries": [entry]}))
    assert chosen(100) == (tiles.Tile(64, 64, 64, 4, 4),) * 4 + (tiles.Tile(64, 128, 32, 4, 3),) * 2


@pytest.mark.skipif(tiles.architecture(device()) < 90, reason="older cards had no persistent tiles")
def test_a_persistent_tile_of_version_1_gives_way_and_the_other_tiles_stay(file):
    stored = json.loads(content()) | {"format_version": 1}
    (entry,) = stored["entries"]
    for tile in entry["tiles"].values():
        tile["persistent"] = False
    persistent = {"rows": 128, "inner": 64, "warps": 8, "stages": 4, "registers": 255, "persistent": True}
    entry["tiles"] |= {"up": persistent | {"columns": 128}, "down_backward": persistent | {"columns": 64}}
    file.write_text(json.dumps(stored))
    with warnings.catch_warnings(action="error"):
        assert chosen(100) == TUNED._replace(
            up=tiles.Tile(128, 256, 64, 8, 4), down_backward=tiles.Tile(128, 64, 64, 8, 4, 128)
        )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: content()[:200], "not valid JSON"),
        (lambda: "", "not valid JSON"),
        (lambda: "[]", "should hold a JSON object"),
        (lambda: "{}", "not written by moekit tune"),
        (lambda: content().replace('"format_version": 2', '"format_version": 3'), "format version 3"),
        (lambda: content(hopper_tiling(True)), "damaged entry"),
        (lambda: content(hopper_tiling(True), hopper_tiling(False)), "another version"),
        (lambda: content().replace("format_version", "version"), "no format version"),
        (lambda: content().replace('"dw2"', '"dw3"'), "damaged entry"),
        (lambda: content(rows_per_expert="many"), "rows_per_expert is 'many'"),
        (lambda: content().replace('"rows": 128', '"rows": 128.0'), "rows is 128.0"),
        (lambda: content(triton="1.0"), "another version"),
        (lambda: content(DEFAULT._replace(up=DEFAULT.up._replace(columns=48))), "another version"),
        (lambda: content(DEFAULT._replace(up=tiles.Tile(64, 64, 64, 4, 4))), "another version"),
    ],
)
def test_a_damaged_or_stale_file_costs_one_warning(file, damage, message):
    file.write_text(damage())
    with pytest.warns(UserWarning, match=f"{message}.*default tiles") as caught:
        assert [chosen(load) for load in (100, 120)] == [DEFAULT] * 2
    assert len(caught) == 1
    assert file.read_text() == damage()
