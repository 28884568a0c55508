"""The latent projections under Megatron: Transformer Engine's as in stock, and without it torch's in their image.

Both kinds have the same parameters and checkpoints. Each rank of tensor parallelism holds them whole.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from megatron.core.extensions import transformer_engine as te
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_layer as stock
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor, nn

from moekit.megatron.patching import override_attrs
from moekit.moe.latent import Projection, Projections, build_norm


class _Whole(nn.Module):
    """What Transformer Engine's modules have beyond torch's."""

    _groups: ProcessGroupCollection

    def get_extra_state(self) -> Tensor:
        """FP8's scales, of which there are none. Stock cannot load a checkpoint that lacks the entry."""
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: object) -> None:
        pass

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        state_dict.setdefault(f"{prefix}_extra_state")  # which the core's layer does not have
        super()._load_from_state_dict(state_dict, prefix, *args)

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: tuple = (), metadata: dict | None = None) -> Any:
        replicas = {
            "tp_group": self._groups.tp,
            "dp_cp_group": (metadata or {}).get("dp_cp_group", getattr(self._groups, "dp_cp", None)),
        }
        state = self.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(state, prefix, None, sharded_offsets, **replicas)


class Linear(_Whole, Projection):
    def forward(self, x: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return super().forward(x), None

    def backward_dw(self) -> None:
        """Megatron's schedule asks for the gradients that were put off, and none was."""


class LayerNorm(_Whole, nn.LayerNorm):
    pass


class RMSNorm(_Whole, nn.RMSNorm):
    pass


def for_stocks_constructor(groups: ProcessGroupCollection, in_torch: bool) -> AbstractContextManager:
    """In this context stock's layer builds torch's projections, if `in_torch` or without Transformer Engine."""
    if te.HAVE_TE and not in_torch:
        return nullcontext()

    def placed(module: _Whole, config: TransformerConfig) -> nn.Module:
        vars(module)["_groups"] = groups
        if not (config.use_cpu_initialization or config.init_model_with_meta_device):
            module.to(torch.cuda.current_device())
        for parameter in module.parameters():  # with `sequence_parallel`, Megatron sums the ranks' gradients
            vars(parameter).update(
                allreduce=True, sequence_parallel=config.sequence_parallel, tensor_model_parallel=False
            )
        return module

    def linear(inputs: int, outputs: int, *, config: TransformerConfig, init_method: Any, **_: Any) -> nn.Module:
        return placed(Linear(inputs, outputs, config, init_method), config)

    def norm(config: TransformerConfig, hidden_size: int, eps: float) -> nn.Module:
        return placed(build_norm(config, hidden_size, LayerNorm, RMSNorm), config)

    return override_attrs(stock, HAVE_TE=True, TELinear=linear, TENorm=norm)


def projections_of(layer: Any) -> Projections:
    norm = getattr(layer, "fc2_norm", None)
    own = Projections(lambda x: layer.fc1_latent_proj(x)[0], norm, lambda y: layer.fc2_latent_proj(y)[0])
    return own.batch_invariant(layer.submodules.backend) if layer.routed.options.batch_invariant_mode else own
