"""A batch's loss as a sum over its parts. A mean of the parts' means would be wrong wherever padding is uneven."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moekit.distributed.collectives import summed
from moekit.router.recompute import is_recompute
from moekit.sharding.batches import IGNORED, Batch, count_rows, main_input, whole_over_tp
from moekit.sharding.layout import Layout
from moekit.sharding.plan import Plan
from moekit.torch_internals import tree_map_only

LossFunction = Callable[[Any, Batch], Tensor]  # of the model's output for some rows, and those rows
LossWeight = Callable[[Batch], Tensor | float]  # how many things the loss of these rows is a mean over

STEP_COUNT = "num_items_in_batch"  # transformers' name for the weight of all the batches that make one step


def has_targets(batch: Batch) -> bool:
    return "labels" in batch or {"start_positions", "end_positions"} <= batch.keys()


class Objective:
    """Its values on the parts of `batch` add up to the loss that one process has on all of it."""

    def __init__(self, model: Any, batch: Batch, loss_fn: LossFunction | None, weight: LossWeight | None) -> None:
        if loss_fn is None and weight is not None:
            raise ValueError("loss_weight is for use with loss_fn.")
        if loss_fn is None and not has_targets(batch):
            name = type(model).__name__
            raise ValueError(f"The batch has no labels, so {name} gives no loss. Add them, or pass loss_fn.")
        self.batch = batch
        self.loss_fn = loss_fn
        self.weight = _counter_for(model) if loss_fn is None else weight or count_rows
        self.share_of_step = self._share(batch) if STEP_COUNT in batch else 1.0

    def __call__(self, output: Any, rows: Batch) -> Tensor:
        if self.weight is _count_starts:
            return self._span_loss(output, rows)
        share = self._share(rows)
        mean = whole_over_tp(output.loss) if self.loss_fn is None else _call(self.loss_fn, output, rows, bool(share))
        return mean.where(share > 0, 0) * share  # a mean over nothing is NaN

    def _share(self, rows: Batch) -> Tensor:
        total = self.batch[STEP_COUNT] if STEP_COUNT in self.batch else self.weight(self.batch)
        mine = torch.as_tensor(self.weight(rows), dtype=torch.float64, device=main_input(rows).device)
        return (mine / total).where(mine > 0, 0)

    def _span_loss(self, output: Any, rows: Batch) -> Tensor:
        """Starts and ends each have their own mean, over the positions that lie within the sequence."""
        halves = []
        for logits, name in ((output.start_logits, "start_positions"), (output.end_logits, "end_positions")):
            length = logits.shape[1]
            total = F.cross_entropy(logits, rows[name].flatten().clamp(0, length), ignore_index=length, reduction="sum")
            halves.append(total / self.batch.get(STEP_COUNT, (self.batch[name] < length).sum().clamp(min=1)))
        return (halves[0] + halves[1]) / 2


def _call(loss_fn: LossFunction, output: Any, rows: Batch, counts: bool) -> Tensor:
    output = whole_over_tp(output)
    if not counts:  # backward must still run on this rank, but the 0 / 0 of an empty mean must not reach the model
        output = tree_map_only(Tensor, lambda each: each.where(each.new_zeros((), dtype=bool), each.detach()), output)
    loss = loss_fn(output, rows)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ValueError(f"loss_fn must return a tensor of one element, but returned {getattr(loss, 'shape', loss)!r}.")
    return loss.reshape(())


def _counter_for(model: Any) -> LossWeight:
    """What the model's own loss is a mean over."""
    names = [kind.__name__ for kind in type(model).__mro__]

    def is_a(*endings: str) -> bool:
        return any(name.endswith(endings) for name in names)

    if is_a("ForCausalLM", "LMHeadModel"):
        return _count_next_tokens
    if is_a("ForQuestionAnswering"):
        return _count_starts
    if is_a("ForSequenceClassification"):
        return partial(_count_classified, model.config)
    if is_a("ForTokenClassification", "ForMaskedLM", "ForMultipleChoice"):
        return _count_labels
    if is_a("ForConditionalGeneration") and model.config.is_encoder_decoder:
        return _count_labels
    raise ValueError(f"moekit knows no loss of {names[0]}. Train it with loss_fn, and evaluate it without labels.")


def _count_labels(rows: Batch) -> Tensor:
    return (rows["labels"] != IGNORED).sum()


def _count_next_tokens(rows: Batch) -> Tensor:
    return (rows.get("shift_labels", rows["labels"][:, 1:]) != IGNORED).sum()


def _count_starts(rows: Batch) -> Tensor:
    return (rows["start_positions"] < main_input(rows).shape[1]).sum()


def _count_classified(config: Any, rows: Batch) -> Tensor | int:
    """Only a choice of one class can be ignored. The model settles `problem_type` in its first call."""
    is_choice = config.num_labels > 1 and not rows["labels"].is_floating_point()
    is_choice = is_choice if config.problem_type is None else config.problem_type == "single_label_classification"
    return _count_labels(rows) if is_choice else len(rows["labels"])


class PooledBalance:
    """transformers' balance loss, which pools the routing of all layers, when those lie on several stages and ranks.

    Sums [2, E] of each expert's probabilities and counts go down the pipeline beside the hidden states, and
    its gradient comes back the same way.
    """

    def __init__(self, model: Any, plan: Plan, layout: Layout) -> None:
        self.model = model
        self.layout = layout
        self.gates = [each.gate for each in plan.sparse if each.gate is not None]
        self.routed: list[tuple[Tensor, Tensor]] | None = None  # logits and ids, while a micro-batch is counted
        for gate in self.gates:
            gate.register_forward_hook(self._save_routing)

    def counted(self, rows: Batch) -> Tensor | None:
        """[T]: the tokens that count. None where transformers has no such loss: without a coefficient in the model, or
        without `output_router_logits`."""
        if not (self.gates and hasattr(self.model, "router_aux_loss_coef")):
            return None
        if not rows.get("output_router_logits", self.model.config.output_router_logits):
            return None
        everything = torch.ones(main_input(rows).shape[:2], device=self.layout.device)
        return (rows.get("attention_mask", everything) != 0).flatten()

    def no_sums(self) -> Tensor:
        return torch.zeros(2, self.model.num_experts, dtype=torch.float64, device=self.layout.device)

    def added_to(self, sums: Tensor, counted: Tensor) -> Tensor:
        """With this stage's routing of the tokens that `counted` [T] marks."""
        routed = self.routed or []
        self.routed = None
        for logits, ids in routed:
            probabilities = logits.softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
            counts = torch.zeros_like(probabilities).scatter_(1, ids, 1)
            sums = sums + torch.stack([probabilities, counts]).where(counted[:, None], 0).sum(1)
        return sums

    def loss(self, sums: Tensor) -> Tensor:
        """This rank's part, with no coefficient."""
        counts = summed(sums[1].detach(), self.layout.data.get_group())
        rows = (counts.sum() / self.model.num_experts_per_tok).clamp(min=1)
        return len(counts) * (counts * sums[0]).sum() / rows.square()

    def weighted(self, loss: Tensor | None) -> Any:
        return 0 if loss is None else loss * self.model.router_aux_loss_coef

    def _save_routing(self, gate: nn.Module, args: tuple, output: tuple[Tensor, Tensor, Tensor]) -> None:
        if self.routed is None or is_recompute():
            return
        if gate.training and not torch.is_grad_enabled():
            raise RuntimeError("Reentrant checkpointing gives the balance loss no gradient. Use use_reentrant=False.")
        self.routed.append((output[0], output[2]))
