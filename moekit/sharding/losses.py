"""A batch's loss as a sum over its parts. A mean of the parts' means would be wrong wherever padding is uneven."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.sharding.batches import IGNORED, Batch, count_rows
from moekit.sharding.outputs import whole_over_tp

LossFunction = Callable[[Any, Batch], Tensor]  # of the model's output for some rows, and those rows
LossWeight = Callable[[Batch], Tensor | float]  # how many things the loss of these rows is a mean over


def has_targets(batch: Batch) -> bool:
    return "labels" in batch or {"start_positions", "end_positions"} <= batch.keys()


def loss_of_parts(model: Any, batch: Batch, loss_fn: LossFunction | None, weight: LossWeight | None) -> LossFunction:
    """The function whose values on the parts of `batch` add up to the loss that one process has on all of it."""
    if loss_fn is not None:
        return partial(_weighted, partial(_users_loss, loss_fn), weight or count_rows, batch)
    if weight is not None:
        raise ValueError("loss_weight is for use with loss_fn.")
    name = type(model).__name__
    if not has_targets(batch):
        raise ValueError(f"The batch has no labels, so {name} gives no loss. Add them, or pass loss_fn.")
    if name.endswith("ForQuestionAnswering"):
        return partial(_span_loss, batch)
    return partial(_weighted, lambda output, _: whole_over_tp(output.loss), _counter_for(model), batch)


def _counter_for(model: Any) -> LossWeight:
    names = [kind.__name__ for kind in type(model).__mro__]

    def is_a(*endings: str) -> bool:
        return any(name.endswith(endings) for name in names)

    if is_a("ForCausalLM", "LMHeadModel"):
        return lambda rows: (rows.get("shift_labels", rows["labels"][:, 1:]) != IGNORED).sum()
    if is_a("ForSequenceClassification"):  # the model settles its problem_type in its first call
        return lambda rows: _count_labels(rows) if "single" in model.config.problem_type else len(rows["labels"])
    if is_a("ForTokenClassification", "ForMaskedLM", "ForMultipleChoice") or (
        is_a("ForConditionalGeneration") and model.config.is_encoder_decoder
    ):
        return _count_labels
    raise ValueError(f"moekit does not know a loss of {names[0]}. Pass loss_fn, and with padding loss_weight too.")


def _count_labels(rows: Batch) -> Tensor:
    return (rows["labels"] != IGNORED).sum()


def _weighted(mean_loss: LossFunction, weight: LossWeight, batch: Batch, output: Any, rows: Batch) -> Tensor:
    """`num_items_in_batch` is transformers' way to name the count over several batches that make one step."""
    mean = mean_loss(output, rows)
    total = batch["num_items_in_batch"] if "num_items_in_batch" in batch else weight(batch)
    mine, total = (torch.as_tensor(each, dtype=torch.float64, device=mean.device) for each in (weight(rows), total))
    return mean.where(mine > 0, 0) * (mine / total).where(mine > 0, 0)  # a mean over nothing is NaN


def _users_loss(loss_fn: LossFunction, output: Any, rows: Batch) -> Tensor:
    loss = loss_fn(whole_over_tp(output), rows)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ValueError(f"loss_fn must return a tensor of one element, but returned {getattr(loss, 'shape', loss)!r}.")
    return loss.reshape(())


def _span_loss(batch: Batch, output: Any, rows: Batch) -> Tensor:
    """Starts and ends each have their own mean, over the positions that lie within the sequence."""
    halves = []
    for logits, name in ((output.start_logits, "start_positions"), (output.end_logits, "end_positions")):
        length = logits.shape[1]
        total = F.cross_entropy(logits, rows[name].flatten().clamp(0, length), ignore_index=length, reduction="sum")
        halves.append(total / (batch[name] < length).sum().clamp(min=1))
    return (halves[0] + halves[1]) / 2
