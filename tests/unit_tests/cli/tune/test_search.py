import math
import os
from functools import partial

import pytest
import torch

from moekit.cli.launcher import launch
from moekit.cli.tune import search, store
from moekit.cli.tune.trials import Outcome, Trial
from moekit.io.messages import RunError
from moekit.kernels.triton import tuned
from moekit.kernels.triton.tiles import ROW_GEMMS, Tile, default_tiling

DEFAULT = default_tiling(90, torch.bfloat16, 1000)
WIDE = Tile(128, 256, 64, 8, 4)
SHORT = Tile(64, 64, 64, 4, 4)
KEY = tuned.Key("card", "3.6", "bfloat16", 32, 16, True, 100)


def winners(*timed):
    return search.winners(
        DEFAULT, dict.fromkeys(search.trials_of(DEFAULT), 1.0) | {Trial(*each[:2]): each[2] for each in timed}
    )


def test_a_candidate_has_to_beat_the_default_by_more_than_noise():
    assert winners(("up", WIDE, 0.99), ("down", WIDE, 0.9)) == DEFAULT._replace(down=WIDE)


def test_the_row_gemms_change_their_height_together_or_not_at_all():
    three = [(gemm, SHORT, 0.8) for gemm in ROW_GEMMS[:3]]
    assert winners(*three) == winners(*three, ("dx", SHORT, 2.0)) == DEFAULT
    assert winners(*three, ("dx", SHORT, 1.2)) == DEFAULT._replace(**dict.fromkeys(ROW_GEMMS, SHORT))


def test_there_is_no_winner_while_a_gemm_has_no_tile():
    assert search.winners(DEFAULT, dict.fromkeys(search.trials_of(DEFAULT)[1:], 1.0)) is None


def test_the_defaults_come_first_and_tma_only_where_a_card_has_it():
    for architecture in (80, 89, 90, 100):
        default = default_tiling(architecture, torch.bfloat16, 1000)
        trials = search.list_trials(default, architecture, torch.bfloat16, 1000)
        assert trials[:6] == search.trials_of(default)
        assert any(trial.tile.persistent for trial in trials) == (architecture >= 90)


def _crashes_on_down(activity, trials, worker):
    for trial in trials:
        worker.announce(activity)
        if trial.gemm == "down":
            os._exit(7)
        yield Outcome(trial, 1.0)


def test_a_crash_costs_its_candidate_alone(monkeypatch):
    monkeypatch.setattr(search, "launch", partial(launch, threads=1, fork=True))
    trials = search.trials_of(DEFAULT)[:3]
    outcomes = list(search.try_all(partial(_crashes_on_down, "a candidate"), trials, math.inf))
    assert [each[1:] for each in outcomes] == [(1.0, ""), (None, "its process ended with status 7"), (1.0, "")]
    with pytest.raises(RunError, match="Tuning stopped: its process ended with status 7"):
        list(search.try_all(partial(_crashes_on_down, "memory"), trials, math.inf))


def test_storing_keeps_other_entries_and_a_damaged_file(tmp_path):
    file = tmp_path / "new folder" / "tiles.json"
    entries = {KEY: DEFAULT._replace(up=WIDE), KEY._replace(card="another"): DEFAULT}
    for key, tiling in [(KEY, DEFAULT), *entries.items()]:
        store.add(file, key, tiling)
    assert tuned.read(file) == entries

    file.write_text("my notes")
    store.check_writable(file)
    store.add(file, KEY, DEFAULT)
    assert tuned.read(file) == {KEY: DEFAULT}
    assert file.with_name("tiles.json.damaged-1").read_text() == "my notes"


def test_a_file_that_cannot_take_the_winners_is_refused_before_the_work(tmp_path):
    newer = tmp_path / "newer.json"
    newer.write_text('{"format": "moekit-tiles", "format_version": 2}')
    for file, message in (
        (newer, "format version 2"),
        (tmp_path, "not a file"),
        (newer / "tiles.json", "Cannot write"),
    ):
        with pytest.raises(RunError, match=message):
            store.check_writable(file)
