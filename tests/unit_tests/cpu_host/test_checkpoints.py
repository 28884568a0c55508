"""Which folders a rehearsal may write to. tests/integration has that in Megatron's loop."""

import json
import os
import socket
from pathlib import Path
from unittest import mock

import pytest
import torch
from megatron.core import dist_checkpointing

from moekit.cpu_host.checkpoints import Claims, take_over_output
from moekit.cpu_host.rehearsal import rehearsal
from moekit.io.routing_log import RoutingLog
from moekit.megatron.checkpoints import REHEARSAL
from tests.megatron_setup import build_gpt, make_config, start
from tests.ranks import run_on_cpu


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


@pytest.mark.parametrize(
    "file",
    [
        "iter_0000002/.metadata",
        "release/mp_rank_00/model_optim_rng.pt",
        "non_persistent/iter_0000003/__0_0.distcp",
        "latest_checkpointed_iteration.txt",
        "moekit-routing.jsonl",
        "events.out.tfevents.1",
    ],
)
def test_a_folder_with_another_jobs_file_is_refused_and_left_as_it_is(tmp_path, file):
    touch(tmp_path / file)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(ValueError, match=f"another job has saved {Path(file).parts[0]}"):
        Claims().claim_output(str(tmp_path))
    assert sorted(tmp_path.rglob("*")) == before


def test_only_this_processs_own_tensorboard_file_is_no_other_jobs(tmp_path):
    for folder, process in (("own", os.getpid()), ("other", os.getpid() + 1)):
        touch(tmp_path / folder / f"events.out.tfevents.1.{socket.gethostname()}.{process}.0")
    Claims().claim_output(str(tmp_path / "own"))
    with pytest.raises(ValueError, match="another job has saved events"):
        Claims().claim_output(str(tmp_path / "other"))


def test_a_checkpoint_that_another_job_adds_later_ends_the_claim(tmp_path):
    claims = Claims()
    touch(tmp_path / "train.log")
    claims.claim_output(str(tmp_path))
    claims.claim_checkpoint(tmp_path / "iter_0000001")
    for file in ("iter_0000001/.metadata", "latest_checkpointed_iteration.txt", "deep/iter_0000001/.metadata"):
        touch(tmp_path / file)
    Claims().claim_output(str(tmp_path))
    with pytest.raises(ValueError, match="another job has saved deep/iter_0000001"):
        claims.claim_output(str(tmp_path), is_recursive=True)
    touch(tmp_path / "iter_0000005/.metadata")
    with pytest.raises(ValueError, match="another job has saved iter_0000005"):
        claims.claim_output(str(tmp_path))


def test_a_converted_rehearsal_has_only_its_checkpoints_marked_and_is_claimed(tmp_path):
    for file in ("iter_0000001/.metadata", "latest_checkpointed_iteration.txt", "latest_train_state.pt"):
        touch(tmp_path / file)
    REHEARSAL.put_on(tmp_path / "iter_0000001")
    Claims().claim_output(str(tmp_path))
    assert REHEARSAL.is_on(tmp_path)


def test_a_gpu_job_takes_over_a_folder_with_only_a_rehearsals_logs(tmp_path):
    Claims().claim_output(str(tmp_path))
    touch(tmp_path / "moekit-routing.jsonl")
    take_over_output(str(tmp_path))
    with pytest.raises(ValueError, match="another job has saved"):
        Claims().claim_output(str(tmp_path))


def test_an_object_store_and_a_mark_of_a_later_version_are_refused(tmp_path):
    with pytest.raises(ValueError, match="cannot tell whose msc://bucket/run is"):
        Claims().claim_output("msc://bucket/run")
    touch(tmp_path / "iter_0000001/.metadata")
    REHEARSAL.path(tmp_path / "iter_0000001").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(ValueError, match="has format version 2, and this moekit reads 1"):
        Claims().claim_output(str(tmp_path))


def _in_a_loop_of_ones_own(root):
    start()
    gpt = build_gpt(make_config(), True)
    real, beside, own = (root / name for name in ("real/iter_0000001", "real/iter_0000002", "own"))
    for folder in (real, beside, own):
        folder.mkdir(parents=True, exist_ok=True)
    dist_checkpointing.save(gpt.sharded_state_dict(), str(real))
    with rehearsal(lambda line: None):
        dist_checkpointing.load(gpt.sharded_state_dict(), str(real))
        for folder in (real, beside):
            with pytest.raises(ValueError, match="another job has saved iter_0000001"):
                dist_checkpointing.save(gpt.sharded_state_dict(), str(folder))
        with pytest.raises(ValueError, match="another job has saved iter_0000001"):
            RoutingLog(real.parent)
        for _ in range(2):
            dist_checkpointing.save(gpt.sharded_state_dict(), str(own))
    with mock.patch.object(torch.cuda, "device_count", return_value=1):
        for action in (dist_checkpointing.load, dist_checkpointing.save):
            with pytest.raises(ValueError, match="A rehearsal on the CPU saved"):
                action(gpt.sharded_state_dict(), str(own))


def test_a_loop_of_ones_own_keeps_the_two_apart_on_all_ranks(tmp_path):
    run_on_cpu(2, _in_a_loop_of_ones_own, tmp_path)
