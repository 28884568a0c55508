"""moekit inside Megatron-Core: call `install`, put `swap_moe` around a layer spec, or take a spec from here."""

from typing import Any

from moekit.megatron import compat as compat  # first, since it imports Megatron and checks its version
from moekit.megatron.conversion.provider import moefy_provider
from moekit.megatron.fixes import torch_fallbacks
from moekit.megatron.installation import install
from moekit.megatron.layer import MoELayer
from moekit.megatron.lora import add_lora, export_lora, merge_lora
from moekit.megatron.monitor import watch
from moekit.megatron.router import Router
from moekit.megatron.specs import (
    get_gpt_layer_local_spec,
    get_gpt_layer_with_transformer_engine_spec,
    swap_moe,
)

__all__ = [
    "MoELayer",
    "Router",
    "add_lora",
    "cpu_host",
    "export_lora",
    "get_gpt_layer_local_spec",
    "get_gpt_layer_with_transformer_engine_spec",
    "install",
    "merge_lora",
    "moefy_provider",
    "swap_moe",
    "torch_fallbacks",
    "watch",
]


def __getattr__(name: str) -> Any:
    """`cpu_host` loads on first use, so that a job on GPUs imports none of it."""
    if name != "cpu_host":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from moekit.cpu_host.device import cpu_host

    return cpu_host
