"""A count of the bytes that leave a rank, taken at torch.distributed and with none of moekit's own code."""

from contextlib import contextmanager
from unittest.mock import patch

import torch.distributed as dist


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
