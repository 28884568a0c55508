"""One rank's experts: `SequentialMLP` says what they compute, and `GroupedMLP` computes it fast."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moekit.config import BACKENDS, Config, DispatchOptions, MoESpec, check_choice, init_methods, tanh_clamps
from moekit.distributed.initialization import draw_seed, fill, is_sharded, reseeded
from moekit.distributed.placement import ExpertPlacement
from moekit.kernels.dtypes import as_int64, working_dtype
from moekit.kernels.eager import autocast_input
from moekit.kernels.experts.activations import interleaved, soft_clamp, split_units
from moekit.kernels.experts.low_rank import Adapters
from moekit.kernels.experts.op import Options, as_lists, fused_experts
from moekit.kernels.experts.operands import ExpertWeights
from moekit.kernels.experts.wgrad import DeferredWgrad
from moekit.kernels.invariant import batch_invariant
from moekit.kernels.permute.permutation import sort_in_torch
from moekit.kernels.permute.tree import sum_tree_in_torch
from moekit.moe.offloading import offload_to_host
from moekit.moe.peers import check_not_spread
from moekit.torch_internals import GLOBAL_HOOK_TABLES, HOOK_TABLES, PARAMETERS, has_other_hooks

Op = Callable[[Tensor, Tensor, Tensor, ExpertWeights, Options, int | None], Tensor]  # as `fused_experts`
Run = Callable[..., Tensor]  # takes an `Op` and its arguments. With it, replicas.py adds other ranks' experts


class Experts(nn.Module):
    """The parameters of the experts that rank `ep_rank` of `ep_size` holds, stacked over those experts.

    Under expert tensor parallelism it holds slice `tp_rank` of `tp_size` of their width.
    `backend`, which only the fused experts use, and `dispatch` default to the config's.
    """

    peers: frozenset[int] = frozenset()  # the ranks of the layer's `ep_group`
    same_forward: Callable[..., Tensor] | None = None  # a wrapper of `forward` that does not change what it computes
    can_interleave = True
    offload = staticmethod(offload_to_host)

    def __init__(
        self,
        config: Config,
        *,
        ep_rank: int = 0,
        ep_size: int = 1,
        tp_rank: int = 0,
        tp_size: int = 1,
        backend: str | None = None,
        dispatch: DispatchOptions | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        nn.Module.__init__(self)  # not super(): a subclass may also descend from Megatron's experts
        check_choice("backend", backend, (None, *BACKENDS))
        self.config = config
        self.spec = spec = MoESpec.resolve(config, ep_size, dispatch)
        self.placement = ExpertPlacement(spec.num_experts, ep_rank, ep_size, tp_rank, tp_size)
        self.glu_interleave = spec.glu_interleave if self.can_interleave else None  # in `weight1` and `bias1`
        self._backend = backend
        self._deferred: DeferredWgrad | None = None  # while set, the fused experts leave their weights' gradients in it
        if spec.expert_width % tp_size or (tp_size > 1 and spec.has_linear_bias):
            raise ValueError(
                f"expert_tensor_parallel_size={tp_size} must divide moe_ffn_hidden_size={spec.expert_width}, "
                "and needs add_bias_linear=False."
            )
        hidden = spec.expert_hidden_size
        width = spec.expert_width // tp_size
        if width % (self.glu_interleave or 1):
            raise ValueError(
                f"moe_mlp_glu_interleave_size={self.glu_interleave} must divide the {width} units that a rank has of "
                f"an expert with moe_ffn_hidden_size={spec.expert_width}."
            )
        z_width = 2 * width if spec.gated else width
        self._create_parameters(
            (z_width, hidden),
            (hidden, width),
            lambda *shape: nn.Parameter(torch.zeros(shape, dtype=config.params_dtype, device=device)),
        )
        if config.perform_initialization:
            self.reset_parameters()

    @property
    def num_local_experts(self) -> int:
        return self.placement.experts_per_rank

    def __setattr__(self, name: str, value: Any) -> None:
        """Only for a module that overrides this does FSDP2 set parameters through `register_parameter`."""
        super().__setattr__(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if self.peers:
            check_not_spread(param, self.num_local_experts, self.peers)
            if is_sharded(outgoing := getattr(self, PARAMETERS).get(name)):  # FSDP2 hides it, but the optimizer has it
                vars(self).setdefault("_shards", {})[name] = outgoing
        super().register_parameter(name, param)

    # Megatron keeps a module per expert, so its experts override these three.

    def _create_parameters(
        self, shape1: tuple[int, int], shape2: tuple[int, int], new: Callable[..., nn.Parameter]
    ) -> None:
        count = self.num_local_experts
        has_bias = self.spec.has_linear_bias
        self.weight1 = new(count, *shape1)
        self.weight2 = new(count, *shape2)
        self.bias1 = new(count, shape1[0]) if has_bias else None
        self.bias2 = new(count, shape2[0]) if has_bias else None

    def read_parameters(self) -> ExpertWeights:
        return ExpertWeights(self.weight1, self.weight2, self.bias1, self.bias2)

    def read_adapters(self) -> Adapters | None:
        return None

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """An expert's weights depend on the seed and its global id, and not on the rank that holds it.

        Every rank takes one number from the CPU generator, and each expert is drawn from that plus its id.
        """
        seed = draw_seed()
        parameters: Any = self.read_parameters()
        weight1, weight2, *biases = parameters
        device = (weight1 if isinstance(weight1, Tensor) else weight1[0]).device
        if device.type == "meta":
            return
        # A shard cannot be written expert by expert.
        matrices = [torch.empty(each.shape, device="cpu") if is_sharded(each) else each for each in (weight1, weight2)]
        device = device if device.type == "cuda" else torch.device("cpu")
        for expert, global_id in enumerate(self.placement.local_experts):
            with reseeded(seed + global_id, device):
                for matrix, whole in zip(matrices, self._draw_expert(device), strict=True):
                    matrix[expert].copy_(whole)
        for weight, matrix in zip((weight1, weight2), matrices, strict=True):
            if matrix is not weight:
                fill(weight, matrix)
        for tensors in as_lists(ExpertWeights([], [], *biases)):
            for bias in tensors:
                bias.zero_()

    def _draw_expert(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Both weights are drawn whole, and then cut to this rank's slice."""
        spec = self.spec
        halves = 2 if spec.gated else 1
        hidden = spec.expert_hidden_size
        weight1 = torch.empty(halves * spec.expert_width, hidden, dtype=torch.float32, device=device)
        weight2 = weight1.new_empty(hidden, spec.expert_width)
        for initialise, weight in zip(init_methods(self.config), (weight1, weight2), strict=True):
            initialise(weight)
        slices = self.placement.tp_size
        own = self.placement.tp_rank
        rows = weight1.view(halves, slices, -1, hidden)[:, own].flatten(0, 1)
        return interleaved(rows, self.glu_interleave, dim=0), weight2.chunk(slices, dim=1)[own]


def _with_weights_on_input(op: Run, x: Tensor, expert_ids: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    """With `moe_apply_probs_on_input`, a token's one weight scales the expert's input and not its output."""
    weighted = (x.masked_fill(expert_ids < 0, 0) * weights).to(x.dtype)
    return op(weighted, expert_ids, torch.ones_like(weights), *rest)


def activate(z: Tensor, config: Config, interleave: int | None = None) -> Tensor:
    """The config's activation, for plain autograd."""
    scale, up_scale = tanh_clamps(config)
    wide = z if scale is None else z.to(working_dtype(z.dtype))
    if not config.gated_linear_unit:
        return config.activation_func(soft_clamp(wide, scale).to(z.dtype))
    gate, up = split_units(wide, interleave)
    if scale is not None:
        opened = soft_clamp(gate, scale) * gate.sigmoid()
        return (opened * (soft_clamp(up, up_scale) + config.glu_linear_offset)).to(z.dtype)
    if (limit := config.activation_func_clamp_value) is not None:
        gate = gate.clamp(max=limit)
        up = up.clamp(-limit, limit)
    return config.activation_func(gate.clone()) * (up + config.glu_linear_offset)  # the function may work in place


class SequentialMLP(Experts):
    """A plain autograd loop over the experts: the readable reference."""

    def forward(
        self, x: Tensor, expert_ids: Tensor, weights: Tensor, num_routes: int | None = None, run: Run | None = None
    ) -> Tensor:
        """`x` [T, H], local `expert_ids` and `weights` [T, k] -> the weighted sum of the outputs [T, H].

        `run` is called in place of the computation, with that function and then its arguments, the parameters too.
        With `moe_ep_invariant_combine` on several ranks, the sum is in at least fp32.
        """
        expert_ids = as_int64(expert_ids)
        loop = batch_invariant(self._loop, "auto") if self.spec.dispatch.batch_invariant_mode else self._loop
        op: Run = loop if run is None else partial(run, loop)
        if self.config.moe_apply_probs_on_input:
            op = partial(_with_weights_on_input, op)
        options = Options(self.config.activation_func, "auto")
        return op(autocast_input(x)[0], expert_ids, weights, self.read_parameters(), options)

    def _loop(self, x: Tensor, expert_ids: Tensor, weights: Tensor, experts: ExpertWeights, *_: object) -> Tensor:
        y = torch.zeros_like(x, dtype=working_dtype(x.dtype))
        in_tree = self.spec.dispatch.moe_ep_invariant_combine
        rows = []
        each_expert = zip(*([None] * len(experts.weight1) if each is None else each for each in experts), strict=True)
        # An idle expert runs too, on no rows, so that its gradient is zero and not None.
        for expert, (weight1, weight2, bias1, bias2) in enumerate(each_expert):
            tokens, slots = torch.where(expert_ids == expert)
            z = F.linear(x[tokens], weight1, bias1)
            output = F.linear(activate(z, self.config, self.glu_interleave), weight2, bias2)
            weighted = (weights[tokens, slots, None] * output).to(y.dtype)
            if in_tree:
                rows.append(weighted)
            else:
                y.index_add_(0, tokens, weighted)
        if in_tree:
            order = sort_in_torch(expert_ids, len(rows), 0)
            y = sum_tree_in_torch(torch.cat(rows), order.slot_to_row, order.group_ends, y.dtype)
        return y if in_tree and self.placement.ep_size > 1 else y.to(x.dtype)


class GroupedMLP(Experts):
    """`SequentialMLP`'s parameters and results, from one fused op that keeps little for backward."""

    def forward(
        self, x: Tensor, expert_ids: Tensor, weights: Tensor, num_routes: int | None = None, run: Run | None = None
    ) -> Tensor:
        """As `SequentialMLP.forward`. `num_routes`, if given, must be at least the number of ids that are not -1."""
        config = self.config
        options = Options(
            activation=config.activation_func,
            backend=self._backend or getattr(config, "backend", "auto"),
            clamp=config.activation_func_clamp_value,
            offset=float(config.glu_linear_offset),
            tanh_clamp=getattr(config, "activation_func_tanh_clamp_scale", None),
            tanh_clamp_up=getattr(config, "activation_func_tanh_clamp_scale_linear", None),
            interleave=self.glu_interleave,
            into_main_grad=config.gradient_accumulation_fusion and hasattr(next(self.parameters()), "main_grad"),
            deferred=self._deferred,
            adapters=self.read_adapters(),
            follows_order=True,
            batch_invariant=self.spec.dispatch.batch_invariant_mode,
            ep_invariant=self.spec.dispatch.moe_ep_invariant_combine,
            unrounded=self.spec.dispatch.moe_ep_invariant_combine and self.placement.ep_size > 1,
        )
        op: Run = fused_experts if run is None else partial(run, fused_experts)
        if config.moe_apply_probs_on_input:
            op = partial(_with_weights_on_input, op)
        if config.fine_grained_activation_offloading or getattr(config, "cpu_offloading", False):
            op = self.offload(op, config)
        return op(x, expert_ids, weights, self.read_parameters(), options, num_routes)


def can_replicate(experts: nn.Module) -> bool:
    """Whether a copy of its parameters computes what `experts` do. A subclass, a wrapper or a hook may do more."""
    if type(experts).forward not in (GroupedMLP.forward, SequentialMLP.forward):
        return False
    if "forward" in vars(experts) and experts.forward is not experts.same_forward:
        return False
    tables = [*(getattr(experts, name) for name in HOOK_TABLES), *GLOBAL_HOOK_TABLES]
    return not has_other_hooks(tables, engines=("torch.distributed.fsdp",))  # whose hooks fetch parameters
