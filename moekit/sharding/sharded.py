"""What `shard` returns."""

import inspect
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from moekit.distributed.collectives import summed
from moekit.distributed.initialization import common_seed
from moekit.router.controls import routers_of, set_aux_loss_scale, tapes_in_use, update_expert_bias
from moekit.sharding import batches, checkpoints, pretrained
from moekit.sharding.batches import Batch
from moekit.sharding.experts import with_batch_sizes
from moekit.sharding.gradients import Gradients
from moekit.sharding.losses import LossFunction, LossWeight, Objective, has_targets
from moekit.sharding.parameters import fill_from_first_rank, first_names, named_tensors
from moekit.sharding.pipeline import Microbatch, Schedules, Stage
from moekit.sharding.plan import Plan


class ShardedModel:
    """All ranks call each method together, with the same arguments. `model` is this rank's part of the model."""

    def __init__(self, stage: Stage, plan: Plan, skeleton: nn.Module, values: dict[str, Tensor]) -> None:
        self.model = stage.model
        self._stage = stage
        self._layout = stage.layout
        self._schedules = Schedules(stage)
        self._plan = plan
        self._skeleton = skeleton
        names = first_names(skeleton)
        held = {names[name]: tensor for name, tensor in named_tensors(self.model).items()}
        self._parameters = {name: tensor for name, tensor in held.items() if isinstance(tensor, nn.Parameter)}
        self._state = {name: held[name] for name in skeleton.state_dict() if name in held}
        self._unfilled = fill_from_first_rank(held, values, self._layout.device)

        here = set(self.model.modules())
        experts = [each for sparse in plan.sparse if sparse.experts in here for each in sparse.experts.parameters()]
        tied = None
        if self._layout.stages > 1 and plan.policy is not None:
            head = f"{plan.policy.lm_head}.weight"
            tied = self._parameters.get(names[head]) if names.get(head, head) != head else None
        self._gradients = Gradients(list(self.parameters()), experts, tied, self._layout)

        # Dropout depends on these two alone, which checkpoints keep.
        self._random = {"seed": common_seed(dist.group.WORLD), "batches": 0}
        self.has_trained = False  # since the last optimizer step
        if routers_of(self.model):
            hook = register_optimizer_step_post_hook(partial(_after_step, weakref.ref(self)))
            weakref.finalize(self, hook.remove)

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """This stage's, as DTensors, under the names that they have in the whole model."""
        return iter(self._parameters.items())

    def parameters(self) -> Iterator[nn.Parameter]:
        return iter(self._parameters.values())

    def forward_backward(
        self,
        batch: Mapping[str, Any],
        num_microbatches: int = 1,
        loss_fn: LossFunction | None = None,
        *,
        loss_weight: LossWeight | None = None,
    ) -> Tensor:
        """In training mode, add the gradient of the whole batch's loss to the parameters, and return that loss.

        Args:
            batch: the model's keyword arguments, with the rows of all ranks.
            loss_fn: `loss_fn(output, rows)` is the mean loss of some of those rows, in place of the model's own.
            loss_weight: `loss_weight(rows)` is how many things that is a mean over. By default the rows.
        """
        self._check_filled()
        whole = batches.checked(batch, self._plan, self._layout.device)
        ranks = self._layout.data.size()
        parts = batches.my_microbatches(whole, num_microbatches, self._layout)
        loss_of = Objective(self.model, whole, loss_fn, loss_weight)
        losses = list[Tensor]()
        balance_scale = loss_of.share_of_step / num_microbatches

        def finish(rows: Batch, output: Any, balance: Tensor | None) -> Tensor:
            loss = loss_of(output, rows).double() + self._stage.balance.weighted(balance) * balance_scale
            losses.append(loss.detach())
            return loss[None] * ranks  # gradients.py says why

        if routers_of(self.model):
            set_aux_loss_scale(self.model, ranks * balance_scale)
        microbatches = self._microbatches(whole, parts, finish)
        with self._gradients.accumulating():
            self._schedules.train(microbatches)
        self._random["batches"] += 1
        self.has_trained = True
        total = sum(losses, torch.zeros((), dtype=torch.float64, device=self._layout.device))
        return summed(summed(total, self._layout.data.get_group()), self._layout.pp.get_group()).float()

    def forward(self, batch: Mapping[str, Any]) -> Any:
        """In evaluation mode, the model's output for the whole batch, with its loss if there are labels."""
        self._check_filled()
        whole = batches.checked(batch, self._plan, self._layout.device)
        data = self._layout.data
        takes_targets = has_targets(dict(inspect.signature(self.model.forward).parameters))
        loss_of = Objective(self.model, whole, None, None) if takes_targets and has_targets(whole) else None
        total = batches.count_rows(whole)
        size = -(-total // data.size())
        start = size * data.get_local_rank()
        count = max(min(size, total - start), 0)
        part = range(start, start + count) or range(1)  # a rank with no rows must still take part

        def over_data(own: Tensor) -> Tensor:
            return summed((own if count else torch.zeros_like(own)).double(), data.get_group()).float()

        def finish(rows: Batch, output: Any, balance: Tensor | None) -> Any:
            totals = {} if balance is None else {"aux_loss": over_data(balance)}
            if loss_of is not None:
                totals["loss"] = over_data(loss_of(output, rows)) + self._stage.balance.weighted(totals.get("aux_loss"))
            output = batches.whole_over_data(batches.whole_over_tp(output), data, count, total)
            return type(output)(**dict(output) | totals) if totals else output

        (microbatch,) = self._microbatches(whole, [part], finish)
        if microbatch.counted is not None and not count:
            microbatch.counted.zero_()
        with with_batch_sizes(self.model, len(part), size):
            output = self._schedules.evaluate(microbatch)
        return batches.from_last_stage(output, self._layout.pp, self._layout.device)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip by the norm of the whole model's gradient, and return that norm."""
        return self._gradients.clip(max_norm, norm_type)

    def save(self, path: str | os.PathLike, optimizer: Optimizer | None = None, extra: Any = None) -> None:
        """Write a checkpoint for any layout. `extra` is rank 0's own data, such as a scheduler's `state_dict()`."""
        self._check_filled()
        checkpoints.save(Path(path), self._state, self._skeleton, optimizer, self._random, extra)

    def load(self, path: str | os.PathLike, optimizer: Optimizer | None = None) -> Any:
        """Read what `save` wrote, and return its `extra`."""
        self._random, extra = checkpoints.load(Path(path), self._state, self._skeleton, optimizer)
        self._unfilled = set()
        return extra

    def save_pretrained(self, folder: str | os.PathLike, **options: Any) -> None:
        """Export for `from_pretrained`, or a converted model for `moekit.load_moefied`. Rank 0 holds all the weights
        in host memory for it. `options` go to transformers' `save_pretrained`."""
        self._check_filled()
        pretrained.save(Path(folder), self._state, self._skeleton, self._layout, options)

    def load_pretrained(self, source: str | os.PathLike, **options: Any) -> None:
        """Read each rank's share of a safetensors folder or hub model. `options` are such as `revision` and `token`."""
        pretrained.load(source, self._state, self._skeleton, self._plan.policy, options)
        self._unfilled = set()

    def _check_filled(self) -> None:
        if self._unfilled:
            raise RuntimeError(f"{min(self._unfilled)} was on the meta device. Call load_pretrained or load first.")

    def _microbatches(self, whole: Batch, parts: list[range], finish: Callable) -> list[Microbatch]:
        """Each one's seed is the same on all `tp` ranks, and differs in every other way."""
        tapes = tapes_in_use(self.model)
        shape = batches.main_input(whole).shape[:2]
        microbatches = []
        for number, part in enumerate(parts):
            rows = batches.take_rows(whole, part)
            place = number, self._layout.stage, self._layout.data.get_local_rank()
            seed = np.random.SeedSequence([self._random["seed"], self._random["batches"], *place]).generate_state(1)[0]
            routes = batches.own_routes(tapes, shape, parts, number)
            microbatches.append(Microbatch(rows, int(seed), routes, self._stage.balance.counted(rows), finish))
        return microbatches


def _after_step(reference: weakref.ref[ShardedModel], optimizer: Optimizer, *_: object) -> None:
    """Any optimizer's step comes here. The first of this model's ends the step for its routers."""
    sharded = reference()
    if sharded is not None and sharded.has_trained:
        ours = set(sharded.parameters())
        if any(each in ours for group in optimizer.param_groups for each in group["params"]):
            sharded.has_trained = False
            update_expert_bias(sharded.model)
