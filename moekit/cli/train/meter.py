"""Each step's expert load and router losses, from moekit's layers or from stock's."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.models.gpt import GPTModel
from torch import Tensor, nn

import moekit
from moekit.config import balance_coefficients
from moekit.megatron.compat import pop_logged_losses
from moekit.router.controls import routers_of
from moekit.router.recompute import is_recompute


class RoutingMeter:
    def __init__(self, model: GPTModel, is_stock: bool) -> None:
        self.config = model.config
        self.is_stock = is_stock
        self.routers = {each.layer_number - 1: each.mlp.router for each in model.decoder.layers if each.is_moe_layer}
        self._stats_source = nn.ModuleList(self.routers.values())  # quicker to search than the whole model
        shape = (model.config.num_layers, model.config.num_moe_experts)
        self.counts = torch.zeros(shape, dtype=torch.int64, device=torch.cuda.current_device())
        for layer, router in self.routers.items():
            if not isinstance(router, moekit.Router):
                router.register_forward_hook(partial(self._count_stock_routes, layer))

    def _count_stock_routes(self, row: int, router: nn.Module, inputs: object, output: tuple[Tensor, ...]) -> None:
        if not is_recompute():
            self.counts[row] += output[1].sum(0)

    def _collect(self) -> list[moekit.LayerStats]:
        """Nothing from stock's routers, or on a stage with only dense layers."""
        return moekit.collect_stats(self._stats_source) if routers_of(self._stats_source) else []

    def reset(self) -> None:
        """Forget the passes so far, such as an evaluation's."""
        self._collect()
        pop_logged_losses()
        self.counts.zero_()

    def read(self, num_microbatches: int) -> dict[str, Any]:
        """Over all ranks since `reset`: the load by layer, and the losses' means over layers."""
        config = self.config
        stats = self._collect()
        for layer, each in zip(self.routers, stats, strict=False):
            self.counts[layer] = each.tokens_per_expert
        dist.all_reduce(self.counts)
        load = {str(layer): counts for layer, counts in enumerate(self.counts.tolist()) if any(counts)}

        # Megatron logs only the losses that have a coefficient, while moekit's layers always know both.
        if self.is_stock:
            logged = {name: float(values.sum()) / num_microbatches for name, values in pop_logged_losses().items()}
            sums = {"aux_loss": logged.get("load_balancing_loss", 0) * config.tensor_model_parallel_size}
            sums = (sums if "aux_loss" in balance_coefficients(config) else {}) | (
                {"z_loss": logged.get("z_loss", 0)} if config.moe_z_loss_coeff else {}
            )
        else:
            sums = {name: sum(getattr(each, name) or 0 for each in stats) for name in ("aux_loss", "z_loss")}
        ranks_per_layer = dist.get_world_size() // config.pipeline_model_parallel_size
        means = torch.tensor(list(sums.values()), device=self.counts.device) / (max(len(load), 1) * ranks_per_layer)
        if sums:
            dist.all_reduce(means)
        return {**dict(zip(sums, means.tolist(), strict=True)), "tokens_per_expert": load}
