"""Finding a stage's dense MLPs, and putting MoE layers with their weights in their place."""

import dataclasses
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.extensions import transformer_engine as te
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe import moe_layer as stock
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionBlock
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlock
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moekit.conversion.recipe import MLPWeights, Recipe, expert_from, router_rows
from moekit.megatron.compat import open_slot, set_pre_mlp_norm
from moekit.megatron.experts import MegatronExperts
from moekit.megatron.layer import MoELayer
from moekit.megatron.patching import override_attrs
from moekit.megatron.router import with_gate
from moekit.megatron.specs import swap_moe
from moekit.router.gates import router_class


def transformer_block(model: object) -> TransformerBlock:
    if not isinstance(model, nn.Module) or hasattr(model, "ddp_config"):
        raise ValueError(f"model_provider must return one model, not yet under DDP, but gave a {type(model).__name__}.")
    blocks = {name: module for name, module in model.named_modules() if isinstance(module, TransformerBlock)}
    if not blocks:
        raise ValueError(f"{type(model).__name__} has no dense MLP to replace: it has no TransformerBlock.")
    if len(blocks) > 1:
        raise ValueError(f"moefy_provider needs a model with one TransformerBlock, but this has {list(blocks)}.")
    return next(iter(blocks.values()))


def dense_layers(model: nn.Module, block: TransformerBlock, chosen: list[int]) -> list[TransformerLayer]:
    """This stage's part of the `chosen` layers. As in stock, multi-token prediction's are like the last one."""
    if any(isinstance(module, stock.MoELayer) for module in model.modules()):
        raise ValueError("The model has MoE layers where dense MLPs should be. Build it without num_moe_experts.")
    layers = [layer for layer in block.layers if layer.layer_number - 1 in chosen]
    if chosen[-1] == block.config.num_layers - 1:
        for mtp in (module for module in model.modules() if isinstance(module, MultiTokenPredictionBlock)):
            layers += [module for module in mtp.modules() if isinstance(module, TransformerLayer)]
    for layer in layers:
        mlp = getattr(layer, "mlp", None)
        where = f"Layer {layer.layer_number - 1}"
        if not isinstance(mlp, MLP):
            raise ValueError(f"{where} has no dense MLP, but {type(mlp).__name__}. Leave it out of `layers`.")
        for part in (mlp, mlp.linear_fc1, mlp.linear_fc2):
            if not type(part).__module__.startswith("megatron.core."):
                raise ValueError(f"{where}'s MLP has a {type(part)}, whose maths the experts would lose.")
        width = mlp.linear_fc2.weight.shape[1] * block.pg_collection.tp.size()
        if width != block.config.ffn_hidden_size:
            raise ValueError(f"{where}'s MLP is {width} wide, but ffn_hidden_size={block.config.ffn_hidden_size}.")
    return layers


def build_moe(
    layer: TransformerLayer, block: TransformerBlock, recipe: Recipe, spec_options: dict[str, Any], seed: int
) -> MoELayer:
    """The layer that `swap_moe` would have put there. Its weights depend only on `seed` and the layer's number."""
    config = block.config
    first = layer.mlp.linear_fc1
    uses_te = "transformer_engine" in type(first).__module__
    spec = get_moe_module_spec(uses_te, recipe.num_experts, uses_te and config.moe_grouped_gemm)
    options = swap_moe(spec, **spec_options).submodules
    if config.add_bias_linear:
        shared = ModuleSpec(module=_SharedExpertWithoutBias, submodules=open_slot(options.replaced.shared_experts)[1])
        options = dataclasses.replace(options, replaced=dataclasses.replace(options.replaced, shared_experts=shared))
    options = dataclasses.replace(options, router=with_gate(router_class(recipe.gate)))

    is_mtp = getattr(layer, "is_mtp_layer", False)
    with torch.random.fork_rng(devices=[]), override_attrs(config, perform_initialization=True):  # for the router
        torch.default_generator.manual_seed(hash((seed, layer.layer_number, is_mtp)) % 2**31)
        moe = MoELayer(config, options, layer.layer_number, block.pg_collection, is_mtp)
    if config.bias_activation_fusion and config.activation_func is F.gelu and isinstance(moe.experts, MegatronExperts):
        moe.experts.use_activation(partial(F.gelu, approximate="tanh"))  # as the dense MLP's fused GELU
    return moe.to(first.weight.device, first.weight.dtype).train(layer.training)


class _SharedExpertWithoutBias(SharedExpertMLP):
    """Megatron's refuses a model with biases, and its fused GELU needs one."""

    def __init__(self, config: TransformerConfig, **options: Any) -> None:
        with override_attrs(config, add_bias_linear=False, bias_activation_fusion=False):  # it keeps a copy
            super().__init__(config, **options)


@torch.no_grad()
def replace_mlp(moe: MoELayer, layer: TransformerLayer, recipe: Recipe) -> None:
    """The ranks of a tensor-parallel group must call this together."""
    mlp = layer.mlp
    if recipe.init == "copy":
        _copy_experts(_whole(mlp, moe.tp_group), moe, layer.pg_collection.expt_tp, recipe.granularity)
        moe.router.weight.copy_(router_rows(moe.router.weight, recipe))
    if moe.shared_experts is not None:
        moe.shared_experts.get_parameter("linear_fc2.weight").zero_()
    if hasattr(mlp.linear_fc1, "layer_norm_weight"):
        set_pre_mlp_norm(layer, _norm_inside(mlp.linear_fc1, moe.config))
    layer.mlp = moe
    layer.is_moe_layer = True
    layer.recompute_mlp = False


def _whole(mlp: MLP, tp_group: ProcessGroup) -> MLPWeights:
    def gathered(part: Tensor, dim: int, halves: int = 1) -> Tensor:
        if tp_group.size() == 1:
            return part
        part = part.to(torch.cuda.current_device()).unflatten(dim, (halves, -1)).contiguous()
        parts = [torch.empty_like(part) for _ in range(tp_group.size())]
        dist.all_gather(parts, part, tp_group)
        return torch.cat(parts, dim + 1).flatten(dim, dim + 1)

    first = mlp.linear_fc1
    second = mlp.linear_fc2
    halves = 1 + mlp.config.gated_linear_unit
    biases = (gathered(first.bias, 0, halves), second.bias) if mlp.config.add_bias_linear else ()
    return MLPWeights(gathered(first.weight, 0, halves), gathered(second.weight, 1), *biases)


def _copy_experts(dense: MLPWeights, moe: MoELayer, tp_group: ProcessGroup, granularity: int) -> None:
    """By the parameters' names, which are the same in stock's experts."""
    parameters = dict(moe.experts.named_parameters())
    for local, expert in enumerate(moe.local_expert_indices):
        whole = expert_from(dense, expert, granularity)
        # Tensor parallelism cuts the width as granularity does, but sums the slices' outputs as they are.
        columns = whole.weight2.chunk(tp_group.size(), dim=1)[tp_group.rank()]
        own = expert_from(whole, tp_group.rank(), tp_group.size())._replace(weight2=columns)
        for field, value in own._asdict().items():
            if value is not None:
                name = f"linear_fc{field[-1]}.{field[:-1]}"
                grouped = f"{name}{local}"
                parameters[grouped if grouped in parameters else f"local_experts.{local}.{name}"].copy_(value)


def _norm_inside(linear: nn.Module, config: TransformerConfig) -> nn.Module:
    """Transformer Engine's dense MLP has its norm in the first linear layer. An MoE layer has it in front."""
    norm = te.TENorm(config=config, hidden_size=config.hidden_size, eps=config.layernorm_epsilon)
    for name, parameter in norm.named_parameters():
        parameter.data = getattr(linear, f"layer_norm_{name}").detach().clone()
    return norm.train(linear.training)
