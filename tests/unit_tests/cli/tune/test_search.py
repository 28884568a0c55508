import math
import os
import re
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from moekit.cli.bench.workloads import Workload
from moekit.cli.launcher import launch
from moekit.cli.tune import search, store
from moekit.cli.tune.run import tune_workload
from moekit.cli.tune.search import COMPILING, MOST_SECONDS, TRYING, TRYING_COMPILED, Outcome, Trial, limited, try_one
from moekit.io.messages import RunError
from moekit.kernels.experts.triton import tuned
from moekit.kernels.experts.triton.tiles import ROW_GEMMS, HopperTile, Tile, default_tiling, hopper_tiling

pytestmark = pytest.mark.any_version

DEFAULT = default_tiling(90, torch.bfloat16, 1000)
WIDE = Tile(128, 256, 64, 8, 4)
SHORT = Tile(64, 64, 64, 4, 4)
KEY = tuned.Key("card", "3.6", "bfloat16", 32, 16, True, 100)


def entry(tiling):
    return tuned.Entry(tiling, tiling)


def winners(*timed):
    return search.winners(
        DEFAULT, dict.fromkeys(search.trials_of(DEFAULT), 1.0) | {Trial(*each[:2]): each[2] for each in timed}
    )


def test_a_candidate_has_to_beat_the_default_by_more_than_noise():
    assert winners(("up", WIDE, 0.99), ("down", WIDE, 0.9)) == entry(DEFAULT._replace(down=WIDE))


def test_the_row_gemms_change_their_height_together_or_not_at_all():
    three = [(gemm, SHORT, 0.8) for gemm in ROW_GEMMS[:3]]
    assert winners(*three) == winners(*three, ("dx", SHORT, 2.0)) == entry(DEFAULT)
    assert winners(*three, ("dx", SHORT, 1.2)) == entry(DEFAULT._replace(**dict.fromkeys(ROW_GEMMS, SHORT)))


def test_a_hopper_tile_wins_its_own_gemm_and_the_best_portable_one_is_kept_beside_it():
    hopper = hopper_tiling(pingpong=True)
    found = winners(("up", hopper.up, 0.5), ("up", WIDE, 0.9), ("down", hopper.down, 1.1))
    assert found == (DEFAULT._replace(up=hopper.up), DEFAULT._replace(up=WIDE))


def test_there_is_no_winner_while_a_gemm_has_no_tile():
    assert search.winners(DEFAULT, dict.fromkeys(search.trials_of(DEFAULT)[1:], 1.0)) is None


def test_the_defaults_come_first_and_hoppers_kernels_are_tried_only_on_it():
    for architecture in (80, 89, 90, 100):
        default = default_tiling(architecture, torch.bfloat16, 1000)
        trials = search.list_trials([default], architecture, torch.bfloat16, 1000)
        assert trials[:6] == search.trials_of(default)
        assert any(isinstance(trial.tile, HopperTile) for trial in trials) == (architecture == 90)


def test_stored_tiles_are_timed_straight_after_the_defaults():
    trials = search.list_trials([DEFAULT, DEFAULT._replace(dw2=SHORT)], 90, torch.bfloat16, 1000)
    assert trials[6] == Trial("dw2", SHORT)


def _fails_on_down(fault, trials, ahead, worker):
    if fault == "at the start":
        os._exit(7)
    if fault == "in the compiler" and ahead:
        with limited(worker, COMPILING):
            os._exit(7)
    for trial in trials:
        with limited(worker, TRYING_COMPILED if ahead else TRYING):
            if trial.gemm == "down":
                time.sleep(60) if fault == "hangs" else os._exit(7)
        yield Outcome(trial, 1.0)


def outcomes_with(fault, monkeypatch):
    monkeypatch.setattr(search, "launch", partial(launch, threads=1, fork=True))
    monkeypatch.setitem(MOST_SECONDS, TRYING_COMPILED, 1)
    return list(search.try_all(partial(_fails_on_down, fault), search.trials_of(DEFAULT)[:3], math.inf))


@pytest.mark.parametrize(
    ("fault", "reason"), [("crashes", "status 7"), ("in the compiler", "status 7"), ("hangs", "took more than 1 s")]
)
def test_a_fault_costs_its_candidate_alone(fault, reason, monkeypatch):
    outcomes = outcomes_with(fault, monkeypatch)
    assert [each.seconds for each in outcomes] == [1.0, None, 1.0]
    assert reason in outcomes[1].reason


@pytest.mark.parametrize("check", ["check", "check_at_full_size"])
def test_a_ping_pong_down_backward_is_rejected_if_its_cooperative_twin_is_wrong(check):
    def wrong_if_cooperative(gemm, tiling):
        if not getattr(tiling, gemm).pingpong:
            raise ValueError("wrong")

    checks = dict.fromkeys(("check", "check_at_full_size"), lambda *_: None) | {check: wrong_if_cooperative}
    problem = SimpleNamespace(**checks, gemm=lambda *_: lambda: None, device=torch.device("cpu"))
    outcomes = [try_one(trial, problem) for trial in search.trials_of(hopper_tiling(pingpong=True))]
    assert [each.trial.gemm for each in outcomes if each.seconds is None] == ["down_backward"]


def test_a_crash_of_no_candidates_making_stops_the_search(monkeypatch):
    with pytest.raises(RunError, match="Tuning stopped: its process ended with status 7"):
        outcomes_with("at the start", monkeypatch)


def test_a_run_that_is_cut_short_keeps_the_stored_winners(tmp_path, monkeypatch, capsys):
    file = tmp_path / "tiles.json"
    monkeypatch.setenv("MOEKIT_TILES", str(file))

    def tune(count):
        def try_all(work, trials, deadline):
            return iter([Outcome(each, 0.5 if each == Trial("dx", WIDE) else 1.0) for each in trials[:count]])

        monkeypatch.setattr(search, "try_all", try_all)
        tune_workload(Workload("small", 1000, 32, 16, 2, 2, "bf16"), True, torch.device("cpu"), math.inf)

    tune(None)
    with pytest.raises(RunError, match=r"ran out at dx 128×256.* nothing changes"):
        tune(6)
    tune(7)
    assert re.search(r"ran out at up 128×128, .* after 7 of", " ".join(capsys.readouterr().out.split()))
    assert list(tuned.read(file).values()) == [entry(DEFAULT._replace(dx=WIDE))]


def test_a_link_takes_the_lock_of_its_file_which_all_users_may_take(tmp_path):
    (tmp_path / "link.json").symlink_to("shared.json")
    store.add(tmp_path / "link.json", KEY, entry(DEFAULT))
    assert sorted(each.name for each in tmp_path.iterdir()) == ["link.json", "shared.json", "shared.json.lock"]
    assert (tmp_path / "shared.json.lock").stat().st_mode & 0o777 == 0o666


def test_storing_keeps_other_entries_and_a_damaged_file(tmp_path):
    file = tmp_path / "new folder" / "tiles.json"
    entries = {
        KEY: tuned.Entry(hopper_tiling(False), DEFAULT._replace(up=WIDE)),
        KEY._replace(card="another"): entry(DEFAULT),
    }
    for key, stored in [(KEY, entry(DEFAULT)), *entries.items()]:
        store.add(file, key, stored)
    assert tuned.read(file) == entries

    file.write_text("my notes")
    assert store.read_for_adding(file) == {}
    store.add(file, KEY, entry(DEFAULT))
    assert tuned.read(file) == {KEY: entry(DEFAULT)}
    assert file.with_name("tiles.json.damaged-1").read_text() == "my notes"


def test_a_file_that_cannot_take_the_winners_is_refused_before_the_work(tmp_path):
    (tmp_path / "folder").mkdir()
    newer = tmp_path / "newer.json"
    newer.write_text('{"format": "moekit-tiles", "format_version": 3}')
    foreign = tmp_path / "config.json"
    foreign.write_text('{"model_type": "llama"}')
    for file, message in (
        (newer, "format version 3.*Upgrade"),
        (foreign, "not written by moekit tune"),
        (tmp_path / "folder", "not a file"),
        (newer / "tiles.json", "Cannot write"),
    ):
        with pytest.raises(RunError, match=message):
            store.read_for_adding(file)
