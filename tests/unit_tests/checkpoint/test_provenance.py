"""Checkpoints that say little about themselves, or that were put together by hand."""

import re
import shutil

import pytest
import torch

from moekit import checkpoint
from moekit.checkpoint.settings.arguments import EP, ETP, TP
from tests.unit_tests.checkpoint.files import assert_same, load, random_model, save, states
from tests.unit_tests.checkpoint.test_huggingface import _save

pytestmark = pytest.mark.any_version


@pytest.mark.parametrize("to", ["torch", "torch_dist"])
def test_what_was_given_with_arg_stays_with_the_target(tmp_path, to):
    ranks = states(random_model(), tp=2, ep=2, etp=1, optimizer=False)
    hints = checkpoint.Hints(args=[vars(state.pop("args")) for state in ranks.values()][0])  # noqa: RUF015
    assert hints.args.keys() >= {TP, EP, ETP}
    checkpoint.convert(save(tmp_path / "old", ranks), tmp_path / "new", to, tp=1, ep=4, hints=hints)
    new = checkpoint.read(tmp_path / "new")
    assert (new.layout.tp, new.layout.ep, "args" in new.common) == (1, 4, False)
    assert checkpoint.verify(tmp_path / "old", tmp_path / "new", hints=hints)


def test_a_rank_that_was_half_copied_gets_no_tracker_and_a_killed_one_is_not_carried_on(tmp_path):
    old, new = save(tmp_path / "old", states(random_model())), tmp_path / "new"
    checkpoint.reshard(old, new, pp=2, only_ranks=[0])
    (new / "iter_0000007/mp_rank_00_001").mkdir()
    with pytest.raises(checkpoint.RunError, match=r"mp_rank_00_001/model_optim_rng\.pt is missing"):
        checkpoint.reshard(old, new, pp=2, only_ranks=[1])
    assert not (new / "latest_checkpointed_iteration.txt").exists()

    (new / "iter_0000007/mp_rank_00_001").rmdir()
    shutil.copytree(new / "iter_0000007/mp_rank_00_000", new / "iter_0000007/.mp_rank_00_001.partial-1234")
    assert any("was killed" in note for note in checkpoint.reshard(old, new, pp=2, only_ranks=[1]).notes)
    assert checkpoint.read(new).side_files == {}
    assert not list(tmp_path.rglob("*.partial-*"))


def test_a_rerun_removes_the_drafts_of_whole_ranks_and_no_others(tmp_path):
    old = save(tmp_path / "old", states(random_model()))
    new = tmp_path / "new"
    (tmp_path / ".new.partial-1234").mkdir()
    checkpoint.reshard(old, new, pp=2, only_ranks=[0])
    drafts = [new / f"iter_0000007/.mp_rank_00_00{stage}.partial-1234" for stage in range(2)]
    for draft in drafts:
        draft.mkdir()
    checkpoint.reshard(old, new, pp=2, only_ranks=[0])
    assert list(tmp_path.rglob("*.partial-*")) == drafts[1:], "another machine may be writing rank 1"


def test_layers_may_have_different_kinds_of_attention(tmp_path):
    model = random_model()
    model.layers[0] = {key: each for key, each in model.layers[0].items() if "self_attention" not in key}
    model.layers[0]["self_attention.in_proj.weight"] = torch.randn(3, 6, 4)
    checkpoint.reshard(save(tmp_path / "old", states(model)), tmp_path / "new", pp=2)
    assert checkpoint.verify(tmp_path / "old", tmp_path / "new")


def test_arguments_are_honoured_or_refused(tmp_path):
    def convert(source, target, to, **args):
        return checkpoint.convert(tmp_path / source, tmp_path / target, to, hints=checkpoint.Hints(args=args))

    _save(tmp_path / "hf", "mixtral")
    with pytest.raises(checkpoint.RunError, match="padded_vocab_size=30 should be a multiple of TP 1, and at least 31"):
        convert("hf", "megatron", "torch", padded_vocab_size=30)
    convert("hf", "megatron", "torch")
    with pytest.raises(checkpoint.RunError, match="window_size is 4096, but"):
        convert("megatron", "back", "hf", window_size=4096)
    notes = convert("megatron", "back", "hf", layernorm_epsilon=0.5, transformer_impl="transformer_engine").notes
    assert any("renames nothing" in note for note in notes)
    assert checkpoint.read(tmp_path / "back").args["layernorm_epsilon"] == 0.5


def test_the_note_on_padding_says_how_to_keep_it(tmp_path):
    model = random_model(vocab_size=7, make_vocab_size_divisible_by=8)
    source = save(tmp_path / "old", states(model))
    notes = checkpoint.reshard(source, tmp_path / "padded", tp=2, dry_run=True).notes
    assert "To keep the rows and the loss, pass --arg padded_vocab_size=8." in notes[0]
    assert "--padded-vocab-size 16 " in notes[-1]
    notes = checkpoint.reshard(source, tmp_path / "new", tp=2, hints=checkpoint.Hints({"padded_vocab_size": 8})).notes
    assert "--padded-vocab-size 8 " in notes[-1]
    assert_same(load(tmp_path / "new"), states(model, tp=2))


def test_a_torch_dist_target_is_spread_over_machines_with_disks_of_their_own(tmp_path, command, refusal):
    source = save(tmp_path / "old", states(random_model(1)))

    def job(target):
        return ("convert", source, tmp_path / target, "--to", "torch_dist", "--max-shard-size", "2KB", "--ep", 2)

    assert "__2_0.distcp  (rank 2)\n" in command(*job("whole"), "--dry-run")[1]
    command(*job("whole"))
    assert "Still to write: --only-ranks 1\n" in command(*job("here"), "--only-ranks", "0,2")[1]
    assert "is unfinished" in refusal("inspect", tmp_path / "here")
    command(*job("there"), "--only-ranks", "1")
    copied = tmp_path / "here/iter_0000007/__1_0.distcp"
    copied.write_bytes((tmp_path / "there/iter_0000007/__1_0.distcp").read_bytes()[:-100])
    assert "__1_0.distcp is truncated" in refusal(*job("here"), "--only-ranks", "0")

    shutil.copytree(tmp_path / "there", tmp_path / "here", dirs_exist_ok=True)
    copied.with_name(".__1_0.distcp.partial-1234").write_text("of a killed run")
    assert "Wrote" in command(*job("here"), "--only-ranks", "0")[1]
    here, whole = (
        {path.name: path.read_bytes() for path in (tmp_path / each).rglob("*.*")} for each in ("here", "whole")
    )
    assert here == whole
    assert checkpoint.verify(source, tmp_path / "here")


def test_a_reshard_takes_a_size_for_its_files_too(tmp_path, command):
    checkpoint.convert(save(tmp_path / "files", states(random_model(1))), tmp_path / "old", "torch_dist")
    assert command("reshard", tmp_path / "old", tmp_path / "new", "--ep", 2, "--max-shard-size", "2KB")[0] == 0
    assert len(list((tmp_path / "new").rglob("*.distcp"))) == 3
    assert checkpoint.verify(tmp_path / "files", tmp_path / "new")
    assert (
        len(checkpoint.reshard(tmp_path / "old", tmp_path / "dry", max_shard_bytes=2000, dry_run=True).rank_paths) == 3
    )


@pytest.mark.parametrize("to", ["torch", "torch_dist"])
def test_no_printed_flag_makes_a_restart_ignore_the_jobs_own_state(tmp_path, monkeypatch, to):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "old", states(random_model()))
    *steps, flags = checkpoint.convert("old", "my run", to, dry_run=True).notes
    assert "give my run as both --load and --save" in " ".join(steps)
    assert not re.search("--pretrained|--finetune|--no-load", flags)

    *steps, flags = checkpoint.convert("old", "my run", to, drop_optimizer=True, dry_run=True).notes
    assert f"--pretrained-checkpoint '{tmp_path}/my run' " in flags
    assert not re.search("--finetune|--no-load", " ".join([*steps, flags]))
