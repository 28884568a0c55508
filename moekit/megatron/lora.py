"""LoRA on all routed experts, which stays inside the fused op. kernels/experts/low_rank.py has the algebra."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region
from megatron.core.transformer.moe import moe_layer as stock
from torch import Tensor, nn

from moekit.checkpoint.formats import hub, peft
from moekit.config import check_count
from moekit.distributed.agreement import failing_together, on_first_rank
from moekit.distributed.initialization import draw_seed
from moekit.io.messages import as_value_error
from moekit.kernels.experts.activations import interleaved
from moekit.kernels.experts.low_rank import Adapters
from moekit.kernels.experts.op import as_lists
from moekit.kernels.experts.wgrad import owner_of
from moekit.megatron.experts import LINEARS, MegatronExperts
from moekit.megatron.fixes import keep_gradients_under_recompute, let_empty_optimizers_save
from moekit.moe.experts import GroupedMLP

Model = nn.Module | Iterable[nn.Module]  # one model, or a rank's virtual stages
# The dimension of each parameter that expert tensor parallelism splits. The other two are whole on each of its ranks.
_SPLIT_DIMS = {"fc1_b": 2, "fc2_a": 2}


def add_lora(model: Model, rank: int, alpha: float | None = None) -> None:
    """Freeze the routed experts, and give both linears of each an adapter `alpha / rank · B·A`, with B at zero.

    Call it after loading the weights, and before building DDP and the optimizer.
    `alpha` is by default `rank`, or that of the adapters which are then loaded.
    """
    check_count("rank", rank)
    is_number = isinstance(alpha, int | float) and not isinstance(alpha, bool)
    if alpha is not None and not (is_number and 0 < alpha < math.inf):
        raise ValueError(f"alpha must be a positive number, but is {alpha!r}.")
    found = _experts_of(model)
    for name, experts in found:
        if hasattr(experts, "lora"):
            raise ValueError(f"{name} has adapters already. Call merge_lora first.")
        if any(hasattr(each, "main_grad") for each in experts.parameters()):
            raise ValueError("Call add_lora before wrapping the model in DDP, which would not train later adapters.")
    keep_gradients_under_recompute()
    let_empty_optimizers_save()
    for _, experts in found:
        experts.lora = ExpertLoRA(experts, rank, alpha)
        for parameter in _own_parameters(experts):
            parameter.requires_grad_(False)


@torch.no_grad()
def merge_lora(model: Model) -> None:
    """Add the adapters to the experts' weights, and remove them. The model has stock's parameters again."""
    found = _experts_of(model)
    if missing := [name for name, experts in found if not hasattr(experts, "lora")]:
        raise ValueError(f"{missing[0]} has no adapters from add_lora to merge.")
    for _, experts in found:
        matrices = experts.read_parameters()[:2]
        for weights, adapter in zip(matrices, experts.lora(torch.float32), strict=True):
            for weight, a, b in zip(weights, *adapter, strict=True):
                weight.copy_(weight + b @ a)  # rounded once
        trained = experts.lora.trained_before
        del experts.lora
        for parameter, trains in zip(_own_parameters(experts), trained, strict=True):
            parameter.requires_grad_(trains)


def export_lora(
    model: Model,
    folder: str | os.PathLike,
    base_model: str | os.PathLike,
    *,
    stack_experts: bool = False,
    ignore_other_changes: bool = False,
) -> None:
    """Write the adapters in PEFT's format, to the new `folder`. All ranks call this, and rank 0 writes.

    Args:
        base_model: the transformers model that was converted: a folder, or a name on the hub.
        stack_experts: one pair of tensors for all of a layer's experts, as PEFT's `target_parameters` saves them.
        ignore_other_changes: go on although other parts of the model train too. The adapter will lack those.
    """
    own = []
    # transformers has no layers for multi-token prediction, and the logits do not depend on them.
    modules = [(name, each) for name, each in _modules_of(model) if "mtp" not in name.split(".")]
    layers = _layers_of(modules)
    with failing_together():
        if missing := [name for name, layer in layers if not hasattr(layer.experts, "lora")]:
            raise ValueError(f"{missing[0]} has no adapters from add_lora to export.")
        if not ignore_other_changes and (changed := next(_other_changes(modules), None)):
            raise ValueError(
                f"{changed} changes in training too, and an adapter would lack it. Export the whole model, with "
                "merge_lora and `moekit checkpoint convert`, or pass ignore_other_changes=True."
            )
    for _, layer in layers:
        lora = layer.experts.lora
        lora()  # in which DDP waits for fresh values
        if lora.groups.expt_dp.rank() == 0:
            tensors = {name: each.detach().to("cpu", copy=True) for name, each in lora.named_parameters()}
            place = lora.placement.ep_rank, lora.placement.tp_rank
            # As plain values, which are all that torch's collectives of objects take.
            own.append((layer.layer_number - 1, place, lora.alpha, safetensors.torch.save(tensors)))
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.gather_object(own, gathered if dist.get_rank() == 0 else None, dst=0)
    on_first_rank(lambda: _write(chain(*gathered), Path(folder), base_model, stack_experts))


class _Share(NamedTuple):
    """What one rank has of a layer's adapters."""

    layer: int
    place: tuple[int, int]  # its ranks of expert parallelism and of expert tensor parallelism
    alpha: float
    tensors: dict[str, Tensor]


def _write(sent: Iterable[tuple], folder: Path, base_model: str | os.PathLike, stack_experts: bool) -> None:
    def whole(own: list[_Share], name: str) -> Tensor:
        by_ep = ([each.tensors[name] for each in run] for _, run in groupby(own, lambda each: each.place[0]))
        return torch.cat([torch.cat(each, _SPLIT_DIMS[name]) if name in _SPLIT_DIMS else each[0] for each in by_ep])

    shares = [_Share(layer, place, alpha, safetensors.torch.load(data)) for layer, place, alpha, data in sent]
    if len(alphas := {each.alpha for each in shares}) != 1:
        raise ValueError(f"A PEFT adapter has one alpha, but these layers have {sorted(alphas) or 'no adapters'}.")
    layers = {}
    for layer, run in groupby(sorted(shares, key=lambda each: (each.layer, each.place)), lambda each: each.layer):
        own = list(run)
        layers[layer] = peft.LayerAdapters(**{name: whole(own, name) for name in own[0].tensors})
    with as_value_error():
        base = hub.config_in(hub.as_folder(base_model, with_weights=False), base_model)
        peft.write_adapter(folder, layers, alphas.pop(), base, os.fspath(base_model), stack_experts)


def _other_changes(modules: list[tuple[str, Any]]) -> Iterator[str]:
    """What else training changes. Megatron moves even a frozen router's bias."""
    for name, module in modules:
        if isinstance(module, ExpertLoRA):
            continue
        yield from (key for key, each in module.named_parameters(name, recurse=False) if each.requires_grad)
        if hasattr(module, "expert_bias") and module.config.moe_router_load_balancing_type == "quantile_balancing":
            yield f"{name}'s bias from quantile balancing"
        has_bias = getattr(module, "expert_bias", None) is not None
        if has_bias and module.config.moe_router_bias_update_rate and not getattr(module, "frozen_expert_bias", False):
            yield f"{name}.expert_bias, unless moe_router_bias_update_rate is 0,"


class ExpertLoRA(nn.Module):
    """This rank's adapters, stacked over its experts. `fc1_b` is [E, gate and up, F, r]."""

    def __init__(self, experts: MegatronExperts, rank: int, alpha: float | None) -> None:
        super().__init__()
        spec = experts.spec
        self.placement = placement = experts.placement
        self.groups = experts.groups
        self.rank = rank
        self.alpha = alpha or rank
        self._is_alpha_given = alpha is not None
        self.glu_interleave = experts.glu_interleave
        self.trained_before = [parameter.requires_grad for parameter in _own_parameters(experts)]
        like = as_lists(experts.read_parameters())[0][0]
        count = placement.experts_per_rank
        width = spec.expert_width // placement.tp_size
        self.fc1_a = nn.Parameter(self._draw(rank, spec.expert_hidden_size).to(like))
        self.fc1_b = nn.Parameter(like.new_zeros(count, 1 + spec.gated, width, rank))
        whole = self._draw(rank, spec.expert_width)
        self.fc2_a = nn.Parameter(whole.chunk(placement.tp_size, dim=2)[placement.tp_rank].contiguous().to(like))
        self.fc2_b = nn.Parameter(like.new_zeros(count, spec.expert_hidden_size, rank))
        for name, parameter in self.named_parameters():
            vars(parameter).update(
                allreduce=owner_of(like).allreduce,
                # With these two, the gradient's norm counts each value once. Left to itself, 0.16.1 would pick the
                # copy on the first rank of tensor parallelism, and not of expert tensor parallelism.
                tensor_model_parallel=True,
                shared=name not in _SPLIT_DIMS and placement.tp_rank > 0,
                partition_dim=_SPLIT_DIMS.get(name, -1),
                partition_stride=1,
            )

    def _draw(self, rank: int, inputs: int) -> Tensor:
        """As `nn.Linear` draws. An expert's values depend on the seed and its global id, and not on the layout."""
        seed = draw_seed()
        generators = (torch.Generator().manual_seed(seed + expert) for expert in self.placement.local_experts)
        values = [torch.rand(rank, inputs, generator=generator, device="cpu") for generator in generators]
        return (torch.stack(values) * 2 - 1) / math.sqrt(inputs)

    def forward(self, dtype: torch.dtype | None = None) -> Adapters:
        """Parameters must be read through a call, in which Megatron's DDP waits for their fresh values."""
        if hasattr(self.fc1_a, "__fsdp_param__"):
            raise ValueError("Megatron-FSDP knows only parameters of one expert each, and not add_lora's. Use DDP.")
        fc1_a, fc1_b, fc2_a, fc2_b = (
            each.to(dtype or each.dtype) for each in (self.fc1_a, self.fc1_b, self.fc2_a, self.fc2_b)
        )
        if self.placement.tp_size > 1:  # each rank has only its slice's part of these two gradients
            fc1_a, fc2_b = (copy_to_tensor_model_parallel_region(each, self.groups.expt_tp) for each in (fc1_a, fc2_b))
        fc1_b = interleaved(fc1_b.flatten(1, 2), self.glu_interleave, dim=1)
        scale = self.alpha / self.rank
        return Adapters.of(fc1_a, fc1_b * scale, fc2_a, fc2_b * scale)

    @contextmanager
    def as_hooks(self, owners: list[nn.Module]) -> Iterator[None]:
        """For a call that goes through stock's linears. Other hooks come later, and see the adapted outputs."""
        with ExitStack() as handles:
            for name, adapter in zip(LINEARS, self(), strict=True):
                pairs = list(zip(adapter.a.unbind(), adapter.b.unbind(), strict=True))
                share = len(pairs) // len(owners)
                for index, owner in enumerate(owners):
                    hook = partial(_add_terms, pairs[index * share : (index + 1) * share])
                    handles.enter_context(getattr(owner, name).register_forward_hook(hook, prepend=True))
            yield

    def _saved_alpha(self) -> Tensor:
        """It is no buffer, which a cast of the model would round."""
        return torch.tensor([self.alpha], dtype=torch.float64, device=self.fc1_a.device)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}alpha"] = self._saved_alpha()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Adapters that were saved without their alpha take the one that `add_lora` was given."""
        if f"{prefix}fc1_b" in state_dict and f"{prefix}alpha" not in state_dict and not self._is_alpha_given:
            raise ValueError(
                f"The adapters in {prefix[:-1]} were saved without their alpha, so their scale is not known. "
                "Pass add_lora the alpha that they were trained with."
            )
        saved = float(state_dict.pop(f"{prefix}alpha", self.alpha))
        if saved != self.alpha:
            if self._is_alpha_given:
                raise ValueError(
                    f"The adapters in {prefix[:-1]} were saved with alpha={saved:g}, and add_lora was given "
                    f"alpha={self.alpha:g}. Pass alpha={saved:g}, or leave it out."
                )
            self.alpha = saved
        super()._load_from_state_dict(state_dict, prefix, *args)

    def sharded_state_dict(self, prefix: str, sharded_offsets: tuple) -> dict[str, ShardedTensor]:
        placement = self.placement
        first = len(sharded_offsets)
        key = f"{prefix}alpha"
        copy = (placement.ep_rank, placement.tp_rank, self.groups.expt_dp.rank())
        alpha = ShardedTensor.from_rank_offsets(
            key, self._saved_alpha(), *sharded_offsets, replica_id=copy, prepend_axis_num=first
        )
        state = {key: alpha}
        for name, parameter in self.named_parameters():
            offsets = [*sharded_offsets, (first, placement.ep_rank, placement.ep_size)]
            if name in _SPLIT_DIMS:
                offsets.append((first + _SPLIT_DIMS[name], placement.tp_rank, placement.tp_size))
            replica = (0, 0 if name in _SPLIT_DIMS else placement.tp_rank, self.groups.expt_dp.rank())
            state[prefix + name] = ShardedTensor.from_rank_offsets(
                prefix + name, parameter, *offsets, replica_id=replica, prepend_axis_num=first
            )
        return state


def _add_terms(pairs: list[tuple[Tensor, Tensor]], linear: nn.Module, args: tuple, output: tuple) -> tuple:
    """A linear of one expert takes rows. One of several experts also takes their counts."""
    parts = args[0].split([int(count) for count in args[1]]) if len(pairs) > 1 else args[:1]
    terms = [F.linear(F.linear(rows, a), b) for rows, (a, b) in zip(parts, pairs, strict=True)]
    return output[0] + torch.cat(terms), *output[1:]


def _own_parameters(experts: MegatronExperts) -> list[Any]:
    return [owner_of(tensor) for tensors in as_lists(experts.read_parameters()) for tensor in tensors]


def _modules_of(model: Model) -> list[tuple[str, Any]]:
    parts = [model] if isinstance(model, nn.Module) else model
    return [pair for part in parts for pair in part.named_modules()]


def _layers_of(modules: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    return [(name or "The layer", each) for name, each in modules if isinstance(each, stock.MoELayer)]


def _experts_of(model: Model) -> list[tuple[str, Any]]:
    """By their layers' names. Only a pipeline stage may have none."""
    modules = _modules_of(model)
    found = [(name, layer.experts) for name, layer in _layers_of(modules)]
    for name, experts in found:
        if not isinstance(experts, MegatronExperts) or not isinstance(experts, GroupedMLP):
            kind = f"{type(experts).__module__}.{type(experts).__name__}"
            raise ValueError(f"LoRA in the fused op needs moekit's fused experts, but {name} has {kind}.")
        if experts.is_wrapped():
            raise ValueError(f"{name} has wrappers on its experts. Leave those linears out of other adapters' targets.")
    stages = (getattr(getattr(each, "config", None), "pipeline_model_parallel_size", 1) for _, each in modules)
    if not found and max(stages, default=1) == 1:
        raise ValueError("The model has no MoE layer, and so no experts for LoRA.")
    return found
