"""The MoE layer that stands where a dense MLP stood."""

import inspect
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.attention.flex_attention import BlockMask
from torch.utils.weak import WeakIdKeyDictionary

from moekit.config import MoEConfig
from moekit.io.callers import callers
from moekit.moe.layer import MoELayer
from moekit.router.gates import router_class
from moekit.router.recompute import is_recompute
from moekit.router.router import Router

# By the storage of a layer's input, its padding: for a recompute of the layer without its block.
_PADDING_OF_INPUT = WeakIdKeyDictionary()


class ConvertedMLP(MoELayer):
    """Padding gets an output, as it did from the dense MLP, but has no part in losses, capacity or statistics."""

    def __init__(
        self, config: MoEConfig, gate: str | type[Router], dropout: float, ep_group: ProcessGroup | None
    ) -> None:
        super().__init__(config, ep_group, router=router_class(gate))
        self.router.compose(serves_padding=True)
        self.gate = gate
        self.dropout = dropout
        self._follows_attention = False
        self._attention_mask: tuple = ()  # the attention's mask, from its call until this layer's

    def forward(  # type: ignore[override]
        self, x: Tensor, residual: Tensor | None = None, *, padding_mask: Tensor | None = None
    ) -> Tensor:
        if padding_mask is None and self._follows_attention:
            padding_mask = self._padding_from_mask(x)
        y = super().forward(x.to(torch.promote_types(x.dtype, self.router.weight.dtype)), padding_mask)
        if self.dropout and self.training and self.spec.dispatch.batch_invariant_mode:
            raise ValueError(
                f"batch_invariant_mode cannot go with the dense MLP's dropout of {self.dropout}: a token's random "
                "numbers depend on its place. Set it to 0 in the model's config."
            )
        y = F.dropout(y, self.dropout, self.training)
        return y if residual is None else y + residual

    def train(self, mode: bool = True) -> Self:
        """If `moefy` converted only a part of a model, this is where the whole model's config gets the settings."""
        from moekit.conversion.settings import KEY, can_hold_settings, record_settings  # which imports this module

        for model in callers("train", nn.Module):
            if can_hold_settings(model) and not hasattr(model.config, KEY):
                record_settings(model)
        return super().train(mode)

    def follow_attention(self, model: nn.Module, path: str) -> None:
        """Learn of padding from the self-attention of the transformers block around `path`, if there is one.

        A recompute calls the attention again with the same mask, but may skip the block's own hooks.
        """
        parts = path.split(".")
        around = (model.get_submodule(".".join(parts[:end])) for end in reversed(range(len(parts))))
        block = next(filter(_is_block, around), None)
        for module in list(block.modules())[1:] if block is not None else ():
            if "attention_mask" in (names := list(inspect.signature(module.forward).parameters)):
                self._follows_attention = True
                module.register_forward_pre_hook(
                    partial(self._save_mask, names.index("attention_mask")), with_kwargs=True
                )
                return

    def _save_mask(self, position: int, attention: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        self._attention_mask = (args[position] if position < len(args) else kwargs.get("attention_mask"),)

    def _padding_from_mask(self, x: Tensor) -> Tensor | None:
        saved = self._attention_mask
        self._attention_mask = ()
        padding = padding_of(saved[0], x, self.training) if saved else None
        if not self.training or torch.compiler.is_compiling():
            return padding
        storage = x.untyped_storage()
        if not is_recompute():
            _PADDING_OF_INPUT[storage] = padding
        elif not saved and storage not in _PADDING_OF_INPUT:
            raise RuntimeError("This recompute cannot tell which tokens are padding. Checkpoint whole blocks instead.")
        return _PADDING_OF_INPUT.get(storage, padding)


def _is_block(module: nn.Module) -> bool:
    return any(kind.__name__ == "GradientCheckpointingLayer" for kind in type(module).__mro__)


def padding_of(attention_mask: object, x: Tensor, training: bool) -> Tensor | None:
    """[b, s]: the tokens of `x` [b, s, H] that may not attend to themselves. None if the mask does not tell."""
    mask = attention_mask
    if not isinstance(mask, Tensor | BlockMask) or len(mask.shape) not in (2, 4) or x.ndim != 3:
        return None
    batch, length, _ = x.shape
    # Earlier keys come first, except in a cache of fixed size, which only inference has.
    if mask.shape[-1] < length or (mask.shape[-1] > length and not training):
        return None
    if isinstance(mask, BlockMask):
        rows, places = torch.cartesian_prod(*(torch.arange(size, device=x.device) for size in (batch, length))).T
        own = torch.vmap(mask.mask_mod)(rows, torch.zeros_like(rows), places, places + mask.shape[-1] - length)
        return ~own.view(batch, length)
    own = mask[..., mask.shape[-1] - length :].to(x.device)
    if mask.ndim == 2:
        return own == 0
    own = own[:, 0].expand(batch, length, length).diagonal(dim1=1, dim2=2)
    return own < -1e3 if own.is_floating_point() else own == 0
