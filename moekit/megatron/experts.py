"""moekit's experts inside stock's modules: Megatron builds the linears, and the fused op reads their parameters.

So names, order, attributes and checkpoints are stock's, and so are the types that adapters look for. Stacked parameters
would load Megatron's default optimizer checkpoints scrambled and without an error.
"""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import compress
from operator import attrgetter, itemgetter
from typing import Any, ClassVar

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig, mlp
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe import experts as stock
from torch import Tensor, nn

from moekit.kernels.experts.low_rank import Adapters
from moekit.kernels.experts.operands import ExpertWeights
from moekit.kernels.experts.wgrad import DeferredWgrad, owner_of, stand_for
from moekit.megatron import compat
from moekit.megatron.hook_detection import (
    cached_check,
    depends_on,
    has_global_hook,
    has_hook,
    has_parameter,
    hides_a_member,
    patch_on,
    say_once,
)
from moekit.megatron.offloading import offload_through_megatron
from moekit.megatron.patching import override_attrs
from moekit.moe import experts
from moekit.moe.experts import Run
from moekit.torch_internals import BACKWARD_PRE_HOOKS, FORWARD_HOOKS, FORWARD_PRE_HOOKS, MODULES, PARAMETERS

LINEARS = ("linear_fc1", "linear_fc2")
# The dimension of each parameter that expert tensor parallelism splits. The second bias stays whole.
_SPLIT_DIMS = {"linear_fc1": {"weight": 0, "bias": 0}, "linear_fc2": {"weight": 1}}
# The functions with which stock's experts apply an activation.
_ACTIVATIONS = frozenset(name for module in (mlp, stock) for name in vars(module) if re.search("glu|elu", name))
# How stock's modules are built, whatever the config says. Each would change how gradients arrive, or refuse a config.
_PLAIN = {
    "bias_dropout_fusion": False,
    "delay_wgrad_compute": False,  # or DDP would wait for Transformer Engine to tell it of each gradient
    "overlap_dispatch_backward_with_experts_wgrad": False,  # likewise
    "use_transformer_engine_op_fuser": False,
}
_children = attrgetter(MODULES)
_parameters = attrgetter(PARAMETERS)


class MegatronExperts(experts.Experts):
    """`linears` is the `submodules` of stock's experts. With `stock_weights` the initial weights are stock's too."""

    config: TransformerConfig
    local_experts: nn.ModuleList
    num_local_experts = 0  # stock sets it
    stock_class: ClassVar[Any] = stock.SequentialMLP
    can_interleave = False  # in stock only `TEGroupedMLP` does, and only its checkpoints are put in order for that
    offload = staticmethod(offload_through_megatron)

    def __init__(
        self,
        config: TransformerConfig,
        groups: ProcessGroupCollection,
        linears: Any,
        stock_weights: bool = False,
        **options: Any,
    ) -> None:
        self.groups = groups
        self._linears = linears
        self._draws_as_stock = stock_weights and config.perform_initialization
        ep = groups.ep
        tp = groups.expt_tp
        with override_attrs(config, perform_initialization=config.perform_initialization and not stock_weights):
            super().__init__(
                config, ep_rank=ep.rank(), ep_size=ep.size(), tp_rank=tp.rank(), tp_size=tp.size(), **options
            )
        self._unfinished = DeferredWgrad()

    def forward(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        num_routes: int | None = None,
        run: Run | None = None,
        loop: Callable[..., Tensor] | None = None,
    ) -> Any:
        """As the core's experts, or as stock's: rows sorted by expert, a count per expert and a weight per row.

        With `loop`, this one call covers several chunks. It is given the core's `forward`, and then the arguments.
        """
        compute = super().forward if loop is None else partial(loop, super().forward)
        if self.config.overlap_moe_expert_parallel_comm or getattr(self, FORWARD_HOOKS):
            compute = partial(self._with_output_hooks, compute)
        if ids.ndim == 2:
            return compute(x, ids, weights, num_routes, run)
        if reason := self.why_stock_linears():
            if self.spec.dispatch.batch_invariant_mode:
                raise ValueError(f"batch_invariant_mode needs the fused experts, which cannot run because {reason}.")
            say_once(f"moekit's experts run on Megatron's own linears, which is slower, because {reason}.")
            return self._run_linears(x, ids, weights)
        ends = ids.to(x.device, non_blocking=True).cumsum(0)
        experts_of_rows = torch.searchsorted(ends, torch.arange(len(x), device=x.device), right=True)
        experts_of_rows.masked_fill_(experts_of_rows == len(ends), -1)  # a fixed-size buffer's spare rows
        return compute(x, experts_of_rows[:, None], weights.reshape(-1, 1)), None

    def _with_output_hooks(self, compute: Callable[..., Tensor], *args: Any) -> Tensor:
        """Megatron-FSDP may gather a linear's parameters in a hook before it, and again in a hook on its output's
        gradient. So the fused op's output passes through each such linear, unchanged."""
        y = compute(*args)
        for owner in self._owners() if y.requires_grad else ():
            for name in LINEARS:
                linear = getattr(owner, MODULES)[name]
                has_output_hook = getattr(linear, FORWARD_HOOKS) or getattr(linear, BACKWARD_PRE_HOOKS)
                if has_output_hook and getattr(linear, FORWARD_PRE_HOOKS):
                    (y,) = _run_hooks(linear, y)
        return y

    @cached_check
    def has_outside_code(self) -> bool:
        """Whether the call must have stock's arguments."""
        if has_hook(self):
            say_once("moekit gives its experts a row for each route, which is slower, because they have a hook.")
            return True
        return self.why_stock_linears() is not None

    @cached_check
    def why_stock_linears(self) -> str | None:
        """Why the fused op cannot stand for stock's modules, or None if it can."""
        return _outside_code_in_classes(self.stock_class, *self._built_types) or self._outside_code_in_modules()

    def is_wrapped(self) -> bool:
        """Whether an expert or a linear is no longer of the class that it was built with."""
        return any(
            (owner is not self and type(owner) is not MLP)
            or [type(getattr(owner, name)) for name in LINEARS] != self._built_types
            for owner in self._owners()
        )

    @contextmanager
    def deferring_wgrad(self) -> Iterator[None]:
        """Calls made in this context leave their weights' gradients to `backward_dw`."""
        self._deferred = self._unfinished
        try:
            yield
        finally:
            self._deferred = None

    @property
    def is_deferring(self) -> bool:
        return self._deferred is not None

    def backward_dw(self) -> None:
        """Finish the oldest backward pass that left its weights' gradients."""
        if self._unfinished:
            self._unfinished.popleft()()

    def use_activation(self, function: Callable[[Tensor], Tensor]) -> None:
        """In place of the config's, for these experts alone."""
        config = copy.copy(self.config)
        config.activation_func = function
        config.bias_activation_fusion = False
        self.config = config
        self._built_activation = function
        for owner in self._owners():
            owner.config = config
            owner.activation_func = function

    def _run_linears(self, rows: Tensor, counts: Tensor, weights: Tensor) -> Any:
        if self.config.gradient_accumulation_fusion and not self._linears_fuse:
            # Or DDP would drop these gradients, in a step in which the fused op has also written to `main_grad`.
            for parameter in self.parameters():
                vars(parameter)["zero_out_wgrad"] = True
        lora: Any = getattr(self, MODULES).get("lora")
        with nullcontext() if lora is None else lora.as_hooks(self._owners()):
            return self.stock_class.forward(self, rows, counts, weights)

    def read_adapters(self) -> Adapters | None:
        lora = getattr(self, MODULES).get("lora")
        if lora is not None and compat.is_fsdp_2_unit(self):
            raise ValueError("add_lora's adapters do not work with Megatron-FSDP. Use DDP.")
        return None if lora is None else lora()

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: tuple = (), metadata: dict | None = None) -> Any:
        without_lora = {name: module for name, module in self.named_children() if name != "lora"}
        with override_attrs(self, **{MODULES: without_lora}):
            state = super().sharded_state_dict(prefix, sharded_offsets, metadata)  # type: ignore[misc]
        lora: Any = getattr(self, MODULES).get("lora")
        if lora is not None:
            state |= lora.sharded_state_dict(f"{prefix}lora.", sharded_offsets)
        return state

    def _create_parameters(self, *shapes_and_factory: Any) -> None:
        config = self.config
        self._linears_fuse = config.gradient_accumulation_fusion and compat.can_fuse_gradients(self._linears.linear_fc1)
        has_single = any(getattr(config, f"moe_single_grouped_{kind}", False) for kind in ("weight", "bias"))
        fields = _PLAIN | {
            "moe_use_grouped_tensor": has_single,  # which such a parameter needs
            "ffn_hidden_size": config.moe_ffn_hidden_size,  # or stock would give its modules a copy of the config
            "perform_initialization": self._draws_as_stock,
            "gradient_accumulation_fusion": self._linears_fuse,
        }
        # Stock warns that `SequentialMLP` is deprecated, which is about its way to compute.
        with override_attrs(config, **fields), override_attrs(stock, _warn_sequential_mlp_deprecated=lambda: None):
            count = self.placement.experts_per_rank
            self.stock_class.__init__(self, count, config, self._linears, pg_collection=self.groups)
        first_owner = self._owners()[0]
        self._built_types = [type(getattr(first_owner, name)) for name in LINEARS]
        self._built_activation = first_owner.activation_func
        for name, tensors in zip(ExpertWeights._fields, self.read_parameters(), strict=True):
            attributes = self._attributes(f"linear_fc{name[-1]}", name[:-1])
            if isinstance(tensors, Tensor):  # it has one more dimension, and stock's own marks for that
                vars(owner_of(tensors))["allreduce"] = attributes["allreduce"]
                continue
            for parameter in tensors or ():
                vars(parameter).update(attributes)
        for module in self.modules():
            if hasattr(module, "is_first_microbatch"):  # with which Transformer Engine overwrites `main_grad`
                vars(module)["is_first_microbatch"] = False
        for owner in self._owners() if config.add_bias_linear else ():
            # Or, at EP=1, its output would be a view, to which stock cannot add the bias in place.
            owner.linear_fc2.explicit_expert_comm = True

    def _owners(self) -> list[Any]:
        """The modules that hold `LINEARS`, in the experts' order."""
        return list(getattr(self.local_experts, MODULES).values())

    def _outside_code_in_modules(self) -> str | None:
        first_type, second_type = self._built_types
        depends_on(self, "_built_activation", "config")
        if hides_a_member(self, self.stock_class):
            return "a method of the experts is replaced"
        if self.stock_class is stock.SequentialMLP:
            depends_on(self.local_experts)
        for owner in self._owners():
            depends_on(owner, "activation_func", "config")
            if owner is not self and (type(owner) is not MLP or has_hook(owner)):
                return "an expert has a hook or a wrapper"
            first = owner.linear_fc1
            second = owner.linear_fc2
            depends_on(first)
            depends_on(second)
            if type(first) is not first_type or type(second) is not second_type or has_hook(first) or has_hook(second):
                return "an expert's linear has a hook or a wrapper"
            if hides_a_member(first, first_type) or hides_a_member(second, second_type):
                return "a method or a weight of an expert's linear is replaced"
            if owner is not self and (owner.config is not self.config or hides_a_member(owner, MLP)):
                return "an expert has a config or a method of its own"
            if not self.spec.has_linear_bias and (has_parameter(first, "bias") or has_parameter(second, "bias")):
                return "an expert's linear has been given a bias"
            if owner.activation_func is not self._built_activation:
                return "an expert's activation_func is replaced"
        return None

    def read_parameters(self) -> ExpertWeights:
        """There may be hundreds of linears, so the loops over them are `map`s, which run no Python."""
        if torch.compiler.is_compiling():
            firsts, seconds = ([getattr(owner, name) for owner in self._owners()] for name in LINEARS)
            hooked = [linear for linear in firsts + seconds if getattr(linear, FORWARD_PRE_HOOKS)]
        else:
            children = list(map(_children, self._owners()))
            firsts = list(map(itemgetter("linear_fc1"), children))
            seconds = list(map(itemgetter("linear_fc2"), children))
            hooked = list(compress(firsts + seconds, map(attrgetter(FORWARD_PRE_HOOKS), firsts + seconds)))
        for linear in hooked:
            _run_hooks(linear)  # in which Megatron's DDP and FSDP wait for its parameters
        matrices = self._pick(firsts, "weight"), self._pick(seconds, "weight")
        if not self.spec.has_linear_bias:
            return ExpertWeights(*matrices)
        return ExpertWeights(*matrices, self._pick(firsts, "bias"), self._pick(seconds, "bias"))

    def _pick(self, linears: list[nn.Module], kind: str) -> Any:
        """Each expert's "weight" or "bias"."""
        if not torch.compiler.is_compiling():
            try:
                return list(map(itemgetter(kind), map(_parameters, linears)))
            except KeyError:  # a parametrization or a pruning has taken one's place
                pass
        return [getattr(linear, kind) for linear in linears]

    def _attributes(self, linear: str, kind: str) -> dict[str, object]:
        """What Megatron's DDP and optimizer read from a parameter. 0.16.1 leaves some out, and gets one wrong."""
        groups = self.groups
        # False puts the gradient in the buffer that is reduced only among ranks with the same experts.
        attributes: dict[str, object] = {
            "allreduce": groups.ep.size() == 1 and groups.expt_tp.size() == groups.tp.size()
        }
        if kind not in _SPLIT_DIMS[linear]:
            return attributes | {"sequence_parallel": self.config.sequence_parallel}
        strided = linear == "linear_fc1" and self.config.gated_linear_unit and self.stock_class is stock.SequentialMLP
        return attributes | {
            "tensor_model_parallel": True,
            "partition_dim": _SPLIT_DIMS[linear][kind],
            "partition_stride": 2 if strided else 1,
        }


@torch.compiler.assume_constant_result
def _outside_code_in_classes(*classes: type) -> str | None:
    if has_global_hook():
        return "there is a hook on all modules"
    bases = (base for each in (MLP, *classes) for base in each.__mro__ if base not in nn.Module.__mro__)
    patches = (*map(patch_on, dict.fromkeys(bases)), patch_on(mlp, _ACTIVATIONS), patch_on(stock, _ACTIVATIONS))
    return next((f"{patch} is patched" for patch in patches if patch), None)


def _run_hooks(linear: nn.Module, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Call it with nothing to compute, unless outside code would see that."""
    if has_hook(linear):
        return tensors
    linear.__dict__["forward"] = _unchanged
    try:
        return linear(*tensors)
    finally:
        del linear.__dict__["forward"]


def _unchanged(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tensors


class SequentialMLP(MegatronExperts, experts.SequentialMLP, stock.SequentialMLP):
    """The reference loop, on the modules of stock's `SequentialMLP`: `local_experts.{i}.linear_fc1.weight`."""


class GroupedMLP(MegatronExperts, experts.GroupedMLP, stock.SequentialMLP):
    """The fused experts, on the same modules."""


class TEGroupedMLP(MegatronExperts, experts.GroupedMLP, stock.TEGroupedMLP):
    """The fused experts, on the modules of stock's `TEGroupedMLP`: `linear_fc1.weight{i}`."""

    stock_class = stock.TEGroupedMLP
    can_interleave = True

    def _create_parameters(self, *shapes_and_factory: Any) -> None:
        local = range(self.placement.experts_per_rank)
        self._names = {kind: [f"{kind}{expert}" for expert in local] for kind in ("weight", "bias")}
        super()._create_parameters(*shapes_and_factory)

    def _owners(self) -> list[Any]:
        return [self]

    def _pick(self, linears: list[nn.Module], kind: str) -> Any:
        """Each expert's "weight" or "bias", or the single parameter that holds them all."""
        (linear,) = linears
        parameters = getattr(linear, PARAMETERS)
        if parameters.get(kind) is not None:
            return _as_plain(parameters[kind])
        try:
            return [parameters[name] for name in self._names[kind]]
        except KeyError:  # a parametrization or a pruning has taken one's place
            return [getattr(linear, name) for name in self._names[kind]]


def _as_plain(parameter: Any) -> Tensor:
    """`moe_single_grouped_weight`'s one parameter as a tensor [E, ...], whose gradient goes to that parameter.

    Transformer Engine makes it a `GroupedTensor`, which has no memory of its own and refuses to be indexed. Its values
    are in `rowwise_data`, which Megatron's DDP moves into its own buffer.
    """
    if not hasattr(parameter, "rowwise_data"):
        return parameter
    if parameter.rowwise_data is None or parameter.rowwise_data.dtype != parameter.dtype:
        raise ValueError("moekit's experts cannot read a quantised grouped weight. Pass experts='stock'.")
    return stand_for(parameter, _Values.apply(parameter))


class _Values(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Any) -> Tensor:
        return parameter.rowwise_data.view(parameter.shape).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
