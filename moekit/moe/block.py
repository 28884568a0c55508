"""A transformer's feed-forward block, with an MoE layer for its MLP."""

from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moekit.config import Config
from moekit.distributed.copying import SharesGroups
from moekit.moe.layer import MoELayer
from moekit.router.router import check_input, without_padding


class MoEBlock(SharesGroups, nn.Module):
    """`norm(x + dropout(moe(x)))`, or with `pre_norm` `x + dropout(moe(norm(x)))`.

    `ep_group` and the `layer_options` are those of `MoELayer`.
    """

    def __init__(
        self,
        config: Config,
        pre_norm: bool = False,
        *,
        dropout: float = 0.0,
        eps: float = 1e-5,
        ep_group: ProcessGroup | None = None,
        **layer_options: Any,
    ) -> None:
        super().__init__()
        if not isinstance(pre_norm, bool):
            raise ValueError(f"pre_norm={pre_norm!r} must be True or False. Pass a group as ep_group=.")
        self.pre_norm = pre_norm
        self.moe = MoELayer(config, ep_group, **layer_options)
        device = "meta" if config.init_model_with_meta_device else None
        self.norm = nn.LayerNorm(config.hidden_size, eps, device=device, dtype=config.params_dtype)
        self.dropout = nn.Dropout(dropout)

    def reset_parameters(self) -> None:
        self.moe.reset_parameters()
        self.norm.reset_parameters()

    def forward(
        self,
        x: Tensor,
        padding_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        input_ids: Tensor | None = None,
    ) -> Tensor:
        """[..., H] -> [..., H], with the arguments of `MoELayer`. Padding's output is zero."""
        check_input(x, padding_mask, self.moe.router.weight)  # whose errors are clearer than the norm's
        x = without_padding(x, padding_mask)  # a NaN there would reach the norm's gradient
        y = x + self.dropout(
            self.moe(self.norm(x) if self.pre_norm else x, padding_mask, cu_seqlens, input_ids=input_ids)
        )
        return y if self.pre_norm else without_padding(self.norm(y), padding_mask)
