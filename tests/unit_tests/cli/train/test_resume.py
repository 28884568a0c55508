"""What a resumed run accepts from its folder, and what it leaves there."""

import json
import pickle
import shutil
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch

from moekit.checkpoint.files.folders import TRACKER
from moekit.cli.train import command, corpus, rank
from moekit.cli.train.checkpoints import open_stored
from moekit.cli.train.corpus import Corpus
from moekit.cli.train.job import plan_job
from moekit.cli.train.settings import check_same_run, resumed_settings
from moekit.io.messages import RunError
from moekit.io.run_folder import append_metrics, read_header, read_metrics, rewind_metrics, write_header
from tests import released
from tests.integration.commands import SMALL
from tests.integration.forked import output_of, run_moekit
from tests.released.samples import RESUME, run_archive
from tests.tensors import assert_near
from tests.traps import TRAP_NAME, MakesFolder, trap_entry, trap_index

CHECKPOINT = "run/checkpoints/iter_0000002"


def unpack(name, folder):
    shutil.unpack_archive(Path(released.__file__).with_name("0.1.0") / f"{name}.zip", folder)


def records(folder):
    return [(folder / name).read_bytes() for name in ("run.json", "metrics.jsonl")]


def test_a_released_run_continues_on_one_rank_with_the_same_steps(tmp_path):
    """The run has EP 2 on two ranks, and its folder has the steps that it makes in that layout."""
    unpack(run_archive(), tmp_path)
    status, _, err = run_moekit(*RESUME, "--ep=1", cwd=tmp_path)
    assert (status, read_header(tmp_path / "run")["world_size"]) == (0, 1), err
    expected = [json.loads(line) for line in (tmp_path / "resumed.jsonl").read_text().splitlines()]
    for now, then in zip(read_metrics(tmp_path / "run"), expected, strict=True):
        assert_near(now["loss"], then["loss"], what=f"step {then['step']}")


def test_a_resume_with_no_step_left_finishes_the_save_that_was_killed(tmp_path):
    """The kill came after the last checkpoint got its name, and before the tracker did."""
    unpack(run_archive(), tmp_path)
    saved = tmp_path / "run/checkpoints"
    for stale in ("iter_0000001", "unfinished"):
        shutil.copytree(tmp_path / CHECKPOINT, saved / stale)
    (saved / TRACKER).write_text("1\n")
    status, _, err = run_moekit(*RESUME, "--steps=2", cwd=tmp_path)
    assert status == 0, err
    assert (saved / TRACKER).read_text() == "2\n"
    assert sorted(path.name for path in saved.iterdir()) == ["iter_0000002", TRACKER]


@pytest.mark.parametrize(
    ("text", "kept"), [('{"step": 1, "loss": 2}', [1]), ('{"step": 1, "loss": 2}\n{"step": 2, "lo', [1]), ('{"st', [])]
)
def test_a_resume_keeps_every_whole_line_of_the_metrics(tmp_path, text, kept):
    (tmp_path / "metrics.jsonl").write_text(text)
    rewind_metrics(tmp_path, 2)
    append_metrics(tmp_path, {"step": 3, "loss": 1})
    assert [each["step"] for each in read_metrics(tmp_path)] == [*kept, 3]


@pytest.mark.exhaustive
def test_a_run_goes_from_data_to_tensor_and_pipeline_parallelism_with_the_unbroken_runs_losses(tmp_path):
    """With no balance loss, which each rank takes over its own tokens. 258 rows need no padding at TP 2."""
    (tmp_path / "a.txt").write_text("The quick brown fox jumps over the lazy dog. " * 40)
    flags = [*SMALL, "--data", tmp_path / "a.txt", "--vocab-size=258", "--aux-loss=0", "--device=cpu", "--ep=1"]
    output_of("train", *flags, "--nproc=2", "--steps=2", "--out", tmp_path / "same")
    shutil.copytree(tmp_path / "same", tmp_path / "other")
    output_of("train", "--resume", "--steps=5", "--out", tmp_path / "same")
    output_of("train", "--resume", "--steps=5", "--out", tmp_path / "other", "--tp=2", "--pp=2", "--nproc=4")
    assert read_header(tmp_path / "other")["world_size"] == 4
    for name in ("loss", "grad_norm"):
        assert_near(*([step[name] for step in read_metrics(tmp_path / run)] for run in ("other", "same")), what=name)


def test_a_pickle_in_a_shard_is_not_run_and_the_failed_resume_changes_nothing(tmp_path):
    unpack(run_archive(), tmp_path)
    trap_entry(tmp_path / CHECKPOINT, tmp_path / "ran", "_extra_state")
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "loss": 5}\n')
    before = records(tmp_path / "run")
    status, _, err = run_moekit(*RESUME, cwd=tmp_path)
    assert (status, err.count("\n")) == (1, 1), err
    assert f"trap.distcp holds {TRAP_NAME}, which is not on the allowlist. It was not run." in err
    assert not (tmp_path / "ran").exists()
    assert records(tmp_path / "run") == before


def test_a_size_that_is_given_now_outranks_the_runs_own(settings, tmp_path):
    data = tokens_in(tmp_path / "a.bin", np.zeros(500, np.uint16))
    started = settings(overrides=("expert-model-parallel-size=4", "hidden_dropout=0.1"), out=tmp_path)
    write_header(tmp_path, plan_job(started, data).describe())

    def resumed(**flags):
        return plan_job(resumed_settings(settings(out=tmp_path, **flags), flags), data)

    assert resumed().layout.ep == 4
    assert (resumed(ep=1).layout.ep, resumed(ep=1).fields["hidden_dropout"]) == (1, 0.1)
    assert resumed(overrides=("hidden_dropout=0.1", "expert_model_parallel_size=2")).layout.ep == 2
    assert resumed(overrides=("ranks_per_node=2", "hidden_dropout=0.1"), ep=4).layout.ep == 4
    with pytest.raises(RunError, match="was started with --set"):
        resumed(overrides=("hidden_dropout=0.2",))


def test_set_and_the_flags_that_are_short_for_it_are_left_out_one_by_one(settings, tmp_path):
    data = tokens_in(tmp_path / "a.bin", np.zeros(500, np.uint16))
    started = ("dispatch_dtype=fp8", "max_rank_load=1.5", "hidden_dropout=0.1")
    write_header(tmp_path, plan_job(settings(overrides=started), data).describe())

    def resumed(given, *overrides):
        return set(resumed_settings(settings(out=tmp_path, overrides=overrides), [given]).overrides)

    assert resumed("ranks_per_node", "ranks_per_node=2") == {*started, "ranks_per_node=2"}
    assert resumed("max_rank_load", "max_rank_load=2.0") == {*started, "max_rank_load=2.0"} - {"max_rank_load=1.5"}
    assert resumed("overrides", "hidden_dropout=0.1") == set(started)
    with pytest.raises(RunError, match=r"with --set hidden_dropout=0\.1, and cannot resume with hidden_dropout unset"):
        resumed("overrides", "overlap_chunks=2")


def test_a_device_limit_keeps_its_ranks(settings, tmp_path):
    data = tokens_in(tmp_path / "a.bin", np.zeros(500, np.uint16))
    write_header(tmp_path, plan_job(settings(ep=4, limit_devices=2), data).describe())
    check_same_run(tmp_path, plan_job(settings(ep=4, pp=3, limit_devices=2), data).describe())
    with pytest.raises(RunError, match="so it needs --ep 4"):
        check_same_run(tmp_path, plan_job(settings(ep=2, limit_devices=2), data).describe())


def trap_common_state(folder, marker):
    """Where it is depends on Megatron's version."""
    if (folder / "common.pt").exists():
        torch.save({"a": MakesFolder(marker)}, folder / "common.pt")
    else:
        trap_entry(folder, marker, "common_state")


@pytest.mark.parametrize("spoil", [trap_index, trap_common_state])
def test_no_other_pickle_of_a_checkpoint_is_run(tmp_path, spoil):
    unpack(run_archive(), tmp_path)
    spoil(tmp_path / CHECKPOINT, tmp_path / "ran")
    with pytest.raises(RunError, match=f"holds {TRAP_NAME}"):
        open_stored(tmp_path / CHECKPOINT, {})
    assert not (tmp_path / "ran").exists()


def tokens_in(path, tokens):
    tokens.tofile(path)
    return Corpus(path.name, path, tokens.dtype, len(tokens), 257, False, 65)


def test_the_folder_changes_only_once_a_step_has_worked(settings, tmp_path):
    data = tokens_in(tmp_path / "a.bin", np.arange(257, dtype=np.uint16))
    out = tmp_path / "run"

    def run(metrics, **flags):
        with ExitStack() as held:
            rank.record_steps(metrics, command.open_run(plan_job(settings(**flags), data), held))

    def failing():
        raise RunError("This back end cannot run here.")
        yield

    run(iter([{"step": 1, "loss": 2.0}, {"step": 2, "loss": 2.0}]))
    before = records(out)
    with pytest.raises(RunError, match="cannot run here"):
        run(failing(), resume=True, backend="triton")
    assert records(out) == before
    run(iter([{"step": 1, "loss": 3.0}]), resume=True, steps=7)
    assert read_header(out)["flags"]["steps"] == 7
    assert read_metrics(out) == [{"step": 1, "loss": 3.0}]


@pytest.mark.parametrize("changed", [slice(1, 1000), slice(-1, None)], ids=["999 tokens", "the last"])
def test_any_change_to_the_data_is_noticed(settings, tmp_path, changed):
    tokens = np.zeros(4096 * 1000, dtype=np.uint16)
    first = plan_job(settings(), tokens_in(tmp_path / "a.bin", tokens))
    moved = plan_job(settings(), tokens_in(tmp_path / "b.bin", tokens))
    tokens[changed] = 1
    other = plan_job(settings(), tokens_in(tmp_path / "c.bin", tokens))
    write_header(tmp_path, first.describe())
    check_same_run(tmp_path, moved.describe())
    with pytest.raises(RunError, match="trained on other data"):
        check_same_run(tmp_path, other.describe())
    with pytest.raises(RunError, match="differ in --data"):
        command.check_agreement([first.must_agree(), other.must_agree()])
    assert len(pickle.dumps(first)) < 10**5, "the ranks would each be sent all the tokens"


def test_a_folder_without_a_hash_is_still_checked_by_its_sample(settings, tmp_path):
    zeros = plan_job(settings(), tokens_in(tmp_path / "a.bin", np.zeros(500, np.uint16))).describe()
    ones = plan_job(settings(), tokens_in(tmp_path / "b.bin", np.ones(500, np.uint16))).describe()
    write_header(tmp_path, zeros)
    header = read_header(tmp_path)
    del header["data_sha256"]
    (tmp_path / "run.json").write_text(json.dumps(header))
    check_same_run(tmp_path, zeros)
    with pytest.raises(RunError, match="trained on other data"):
        check_same_run(tmp_path, ones)


def test_a_huge_file_is_hashed_in_blocks_from_its_start_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "HASHED_BLOCK_BYTES", 2)
    monkeypatch.setattr(corpus, "MAX_HASHED_BLOCKS", 3)
    plain = tokens_in(tmp_path / "a.bin", np.zeros(9, np.uint8)).sha256
    noticed = [tokens_in(tmp_path / "a.bin", tokens).sha256 != plain for tokens in np.eye(9, dtype=np.uint8)]
    assert np.flatnonzero(noticed).tolist() == [0, 1, 4, 5, 8]
