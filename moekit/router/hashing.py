"""Hash layers, as in DeepSeek-V4: a table gives each token's experts by its id in the vocabulary.

The weights still come from the learned scores at those experts.
"""

import torch
from torch import Tensor

from moekit.kernels.ids import as_int64, is_integer
from moekit.router.batch import Batch


def placeholder_table(vocab_size: int, k: int, num_experts: int, device: torch.device) -> Tensor:
    """[vocab_size, k] int32. As in Megatron, token i gets the experts i, i + 1 and so on, until a table is loaded."""
    with torch.inference_mode(False):
        tokens = torch.arange(vocab_size, dtype=torch.int32, device=device)
        return (tokens[:, None] + torch.arange(k, dtype=torch.int32, device=device)) % num_experts


def look_up(table: Tensor, input_ids: Tensor | None, batch: Batch) -> Tensor:
    """The experts [T, k] of `input_ids`. Those of padding may be any number."""
    if input_ids is None:
        raise ValueError("This is one of the moe_num_hash_layers, which route by token id. Pass it input_ids.")
    if input_ids.shape != batch.shape or not is_integer(input_ids):
        raise ValueError(
            f"input_ids must be integers {list(batch.shape)}, one for each token, "
            f"but are {input_ids.dtype} {list(input_ids.shape)}."
        )
    if table.shape[1] != batch.rule.k:
        raise ValueError(f"moe_router_topk={batch.rule.k}, but tid2eid has {table.shape[1]} experts for each token.")
    ids = as_int64(input_ids).to(table.device).flatten()
    if batch.padding is not None:
        ids = ids.masked_fill(batch.padding, 0)
    known = ((ids >= 0) & (ids < table.shape[0])).all()
    if not ids.is_cpu or torch.compiler.is_compiling():
        torch._assert_async(known, "input_ids must be from 0 to below hash_moe_vocab_size")
    elif not known:
        raise ValueError(
            f"input_ids must be from 0 to below hash_moe_vocab_size={len(table)}, "
            f"but are from {int(ids.min())} to {int(ids.max())}."
        )
    return table.index_select(0, ids)
