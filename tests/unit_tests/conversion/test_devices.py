"""NCCL sends objects from the current GPU, which a job that only calls `.to(device)` has not set."""

import torch.distributed as dist

import moekit
from tests.ranks import run_on_cpu
from tests.unit_tests.conversion.models import dense
from tests.unit_tests.distributed.test_agreement import gpus_of_object_collectives


def _convert_and_save(folder):
    model = dense()
    with gpus_of_object_collectives() as seen:
        moekit.moefy(model, 4, ep_group=dist.group.WORLD)
        moekit.save_moefied(model, folder)
    return set(seen)


def test_converting_and_saving_need_no_set_device(tmp_path):
    assert run_on_cpu(2, _convert_and_save, tmp_path) == [{1}, {2}]
