"""Layer specs: Megatron's own, with moekit in each MoE slot."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeGuard, TypeVar, cast

from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer.moe import moe_layer as stock
from megatron.core.transformer.spec_utils import ModuleSpec

from moekit.config import DispatchOptions
from moekit.megatron.compat import LAYERS_SEE_PACKED_SEQUENCES, open_slot, pass_arguments_to_subclasses
from moekit.megatron.experts import GroupedMLP, MegatronExperts, SequentialMLP
from moekit.megatron.fixes import fix_torch_adam
from moekit.megatron.layer import MoELayer
from moekit.megatron.submodules import MoESubmodules, replacing

Spec = TypeVar("Spec")


def swap_moe(
    spec: Spec,
    *,
    router_bias: bool | None = None,
    group_score: str | None = None,
    backend: str = "auto",
    per_document_loss: bool = False,
    experts: str = "auto",
    dispatcher: str = "auto",
    initial_weights: str = "moekit",
    **dispatch_options: Any,
) -> Spec:
    """A copy of a layer, block or stack spec, in which moekit's layer replaces each stock `MoELayer`.

    The new layers have the parameters of the old, and by default route as the installed Megatron does.

    Args:
        spec: or a function that returns one. The result is then a function with the same arguments.
        per_document_loss: whether `seq_aux_loss` takes each document of a packed batch for a sequence.
        experts: "moekit", "stock" to keep the spec's own, or "auto", which keeps them for FP8 and FP4.
        dispatcher: "moekit", "stock" to keep Megatron's, or "auto", which keeps it for `flex`.
        initial_weights: "moekit" for weights that do not depend on the layout, or "stock" for those that stock draws.
        dispatch_options: `max_rows_per_pass` and the other fields of `DispatchOptions`, as in `MoEConfig`.
    """
    options = swap_options(
        router_bias=router_bias,
        group_score=group_score,
        backend=backend,
        per_document_loss=per_document_loss,
        experts=experts,
        dispatcher=dispatcher,
        initial_weights=initial_weights,
        **vars(DispatchOptions(**dispatch_options)),
    )
    kind = GroupedMLP if experts == "stock" else None  # experts that are kept may be of any class
    if not _is_function(spec):
        return replace_moe(spec, options, kind)

    @functools.wraps(spec)  # Megatron looks in the signature for `vp_stage`
    def swapped(*args: Any, **kwargs: Any) -> Any:
        return replace_moe(spec(*args, **kwargs), options, kind)

    return cast(Spec, swapped)


def swap_keywords() -> dict[str, Any]:
    """The names and types of `swap_moe`'s options."""
    parameters = inspect.signature(swap_moe).parameters.values()
    own = {each.name: each.annotation for each in parameters if each.kind is each.KEYWORD_ONLY}
    return own | {field.name: field.type for field in dataclasses.fields(DispatchOptions)}


def swap_options(*, experts: str = "auto", dispatcher: str = "auto", **options: Any) -> MoESubmodules:
    """From `swap_moe`'s keywords."""
    if options.get("per_document_loss") and not LAYERS_SEE_PACKED_SEQUENCES:
        raise ValueError("per_document_loss needs megatron-core 0.20: this one tells its MoE layers of no documents.")
    return MoESubmodules(**options, whose_experts=experts, whose_dispatcher=dispatcher)


def _is_function(spec: object) -> TypeGuard[Callable[..., Any]]:
    """Specs can be called too, and so can the partials of classes that fill their slots."""
    return callable(spec) and not isinstance(spec, ModuleSpec) and not isinstance(open_slot(spec)[0], type)


def get_gpt_layer_local_spec(
    num_experts: int | None = None,
    moe_grouped_gemm: bool = True,
    **options: Any,
) -> ModuleSpec:
    """Megatron's spec of this name, with moekit as its MoE layer.

    `moe_grouped_gemm` chooses the fused experts or the reference loop, and outranks the config.
    `options` are those of `swap_moe` that concern moekit's own parts, and those of Megatron's function.
    `num_moe_experts`, the config's name for it, may stand for `num_experts`.
    """
    num_experts, ours, stock_options = _split_options(num_experts, **options)
    spec = gpt_layer_specs.get_gpt_layer_local_spec(num_experts, moe_grouped_gemm=False, **stock_options)
    experts = GroupedMLP if moe_grouped_gemm else SequentialMLP
    return spec if num_experts is None else replace_moe(spec, ours, experts)


def get_gpt_layer_with_transformer_engine_spec(
    num_experts: int | None = None,
    moe_grouped_gemm: bool = True,
    **options: Any,
) -> ModuleSpec:
    """As `get_gpt_layer_local_spec`, with Transformer Engine's attention and norms.

    With `moe_grouped_gemm` the experts have the parameters of stock's `TEGroupedMLP`.
    """
    if not HAVE_TE:
        raise ImportError(
            "This spec needs Transformer Engine. Install moekit's transformer-engine extra, "
            "or use get_gpt_layer_local_spec."
        )
    num_experts, ours, stock_options = _split_options(num_experts, **options)
    spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(num_experts, moe_grouped_gemm, **stock_options)
    experts = None if moe_grouped_gemm else SequentialMLP
    return spec if num_experts is None else replace_moe(spec, ours, experts)


def _split_options(
    num_experts: int | None, num_moe_experts: int | None = None, **options: Any
) -> tuple[int | None, MoESubmodules, dict[str, Any]]:
    """A spec function's number of experts, moekit's options, and the keywords for Megatron's function."""
    if None not in (num_experts, num_moe_experts) and num_experts != num_moe_experts:
        raise ValueError(f"num_experts={num_experts} and num_moe_experts={num_moe_experts} are one setting. Pass one.")
    names = swap_keywords().keys() - {"experts", "dispatcher", "initial_weights"}
    ours = MoESubmodules(**{name: options.pop(name) for name in names & options.keys()}, had_other_defaults=True)
    return num_moe_experts if num_experts is None else num_experts, ours, options


def replace_moe(spec: Spec, options: MoESubmodules, experts: type[MegatronExperts] | None) -> Spec:
    """Copy the tree of dataclasses and lists that is a spec, replacing the stock MoE layers in it.

    Without `experts`, each layer gets the fused experts that have the parameters of its stock ones.
    """
    fix_torch_adam()  # here, since a stage without MoE layers needs it too
    pass_arguments_to_subclasses()
    found = False

    def visit(node: Any) -> Any:
        nonlocal found
        module, submodules = open_slot(node)
        if isinstance(module, type) and issubclass(module, stock.MoELayer):
            found = True
            if module is stock.MoELayer:
                ours = replacing(options, submodules, experts)
                return ModuleSpec(module=MoELayer, submodules=ours, metainfo={"fuse_pre_mlp_layernorm": False})
            if not issubclass(module, MoELayer):
                raise ValueError(f"moekit replaces only Megatron's own MoELayer, and not its subclass {module}.")
            return copy.copy(node)
        if type(node) in (list, tuple):
            return type(node)(map(visit, node))
        if type(node) is dict:
            return {key: visit(value) for key, value in node.items()}
        if dataclasses.is_dataclass(node) and not isinstance(node, type):
            clone = copy.copy(node)
            vars(clone).update(visit(vars(node)))
            return clone
        return node

    result = visit(spec)
    # One pipeline stage's block may hold only dense layers while other stages hold the MoE ones.
    if not found and not hasattr(spec, "layer_specs"):
        raise ValueError("This spec has no MoE layer to replace. Build it with num_experts set.")
    return result
