"""Counts of the bytes that leave a rank or a node, taken at torch.distributed and with none of moekit's own code."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from moekit.distributed import nodes


def on_nodes(labels):
    """As if one torchrun had started the ranks of each label. NCCL still sees the real environment."""
    return patch.object(nodes, "os", SimpleNamespace(environ={"GROUP_RANK": str(labels[dist.get_rank()])}))


class BytesAcross(TorchDispatchMode):
    """`sent` is what this rank addresses to ranks with another of the `labels`, whoever calls the collective."""

    def __init__(self, labels):
        super().__init__()
        self.labels = labels
        self.sent = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            group = next(dist.ProcessGroup.unbox(each) for each in args if isinstance(each, torch.ScriptObject))
            away = [self.labels[rank] != self.labels[dist.get_rank()] for rank in dist.get_process_group_ranks(group)]
            if op is torch.ops.c10d.alltoall_base_.default:
                parts = args[1].split(args[4]) if args[4] else args[1].tensor_split(len(away))
                self.sent += sum(part.nbytes for part, is_away in zip(parts, away, strict=True) if is_away)
            elif op is torch.ops.c10d._allgather_base_.default:
                self.sent += args[1].nbytes * sum(away)
            else:
                assert not any(away), f"{op} crosses the nodes, and is not counted"
        return op(*args, **kwargs or {})


@contextmanager
def bytes_leaving():
    """Gives a list that gains a number for each all-to-all, all-gather and reduce-scatter."""
    sent = []
    all_to_all = dist.all_to_all_single
    all_gather = dist.all_gather_into_tensor
    reduce_scatter = dist.reduce_scatter_tensor

    def counted_all_to_all(output, input, output_split_sizes=None, input_split_sizes=None, group=None, **options):
        parts = input.split(input_split_sizes) if input_split_sizes else input.tensor_split(dist.get_world_size(group))
        sent.append(input.nbytes - parts[dist.get_rank(group)].nbytes)
        return all_to_all(output, input, output_split_sizes, input_split_sizes, group, **options)

    def counted_all_gather(output, input, **options):
        sent.append(output.nbytes - input.nbytes)
        return all_gather(output, input, **options)

    def counted_reduce_scatter(output, input, **options):
        sent.append(input.nbytes - output.nbytes)
        return reduce_scatter(output, input, **options)

    with patch.multiple(
        dist,
        all_to_all_single=counted_all_to_all,
        all_gather_into_tensor=counted_all_gather,
        reduce_scatter_tensor=counted_reduce_scatter,
    ):
        yield sent
