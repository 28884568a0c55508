import pytest
import torch
import torch.distributed as dist
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.transformer.torch_norm import WrappedTorchNorm

from moekit.megatron import cpu_host, torch_fallbacks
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


def _gather_uneven():
    parts = [torch.empty(size, device=device()) for size in (1, 2)]
    dist.all_gather(parts, torch.full((dist.get_rank() + 1,), dist.get_rank() + 1.0, device=device()))
    return torch.cat(parts).tolist()


def test_all_gather_takes_uneven_sizes():
    assert run_on(2, _gather_uneven) == [[1, 2, 2]] * 2
