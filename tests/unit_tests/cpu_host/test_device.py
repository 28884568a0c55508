import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from torch._dynamo import trace_rules

from moekit.megatron import cpu_host, install, torch_fallbacks
from tests.megatron_setup import make_config
from tests.ranks import device, run_on

OWNERS = (torch, torch.cuda, torch.cuda.random, torch.Tensor, dist, DistributedOptimizer, WrappedTorchNorm)


def test_cpu_host_undoes_itself_after_nesting_and_an_error():
    def fail_inside():
        with cpu_host():
            with cpu_host():
                assert torch.ones(1, device="cuda").cuda().device.type == "cpu"
            assert torch.cuda.current_device() == "cpu"
            raise KeyError

    before = [dict(vars(owner)) for owner in OWNERS]
    with pytest.raises(KeyError):
        fail_inside()
    for owner, attributes in zip(OWNERS, before, strict=True):
        assert [name for name, value in attributes.items() if vars(owner)[name] is not value] == []
    assert "cuda" not in vars(torch.Tensor)
    with torch.device("meta"):
        assert torch.empty(1).is_meta


def test_torch_norms_accept_sequence_parallelism():
    config = make_config(tensor_model_parallel_size=2, sequence_parallel=True, add_bias_linear=False)
    with pytest.raises(AssertionError, match="sequence parallel"):
        WrappedTorchNorm(config, 16)
    with torch_fallbacks():
        assert all(parameter.sequence_parallel for parameter in WrappedTorchNorm(config, 16).parameters())


def test_fallbacks_are_applied_once_however_their_blocks_overlap():
    real = WrappedTorchNorm.__new__
    with ExitStack() as first:
        first.enter_context(torch_fallbacks())
        mended = WrappedTorchNorm.__new__
        with warnings.catch_warnings(action="ignore"), install():
            assert WrappedTorchNorm.__new__ is mended
            first.close()
            assert WrappedTorchNorm.__new__ is mended
    assert WrappedTorchNorm.__new__ is real is not mended


def _gather_uneven():
    parts = [torch.empty(size, device=device()) for size in (1, 2)]
    dist.all_gather(parts, torch.full((dist.get_rank() + 1,), dist.get_rank() + 1.0, device=device()))
    return torch.cat(parts).tolist()


def test_all_gather_takes_uneven_sizes():
    assert run_on(2, _gather_uneven) == [[1, 2, 2]] * 2


def test_events_measure_the_milliseconds_between_them():
    with cpu_host():
        before = time.perf_counter()
        start = torch.cuda.Event(enable_timing=True)
        start.record()
        time.sleep(0.02)
        end = torch.cuda.current_stream().record_event()
        assert end.query()
        assert 20 <= start.elapsed_time(end) <= 1000 * (time.perf_counter() - before)


def test_a_shard_that_asks_for_a_gpu_gets_the_cpu():
    shard = ShardedTensor.from_rank_offsets("weight", torch.ones(2, 3)).without_data()
    with cpu_host():
        shard.init_data("cuda")
    assert shard.data.device.type == "cpu"
    assert shard.data.shape == (2, 3)


def test_the_random_state_can_be_put_back():
    with cpu_host():
        state = torch.cuda.get_rng_state()
        first = torch.rand(3, device="cuda")
        torch.cuda.set_rng_state(state)
        assert torch.equal(torch.rand(3, device="cuda"), first)


def test_process_groups_can_be_made_inside_and_nccl_means_gloo(monkeypatch):
    """In another process: torch remembers a rank, and would warn in each later fork of this one that takes another."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")) as pool:
        pool.submit(_make_groups).result()


def _make_groups():
    with cpu_host():
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda:0"))
        try:
            assert dist.get_backend() == dist.get_backend(dist.new_group(backend="nccl")) == "gloo"
            # Building a config can reach the compiler, which then makes its table of torch's functions again.
            make_config()
            trace_rules.get_torch_obj_rule_map()
        finally:
            dist.destroy_process_group()
    assert torch.cuda.set_device in trace_rules.get_torch_obj_rule_map()
