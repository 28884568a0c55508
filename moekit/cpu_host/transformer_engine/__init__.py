"""What `import transformer_engine` gives in a rehearsal.

Megatron's own wrappers are built on it as they are on the real one. So a spec's modules have the GPU job's classes,
parameters and checkpoint entries.

Megatron tries most imports and has a fallback for each, as for the optimizers and the router's GEMM. Those are left
out. The names here are the modules in plain torch, and those that are imported without a fallback.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

from moekit.cpu_host.transformer_engine.modules import (
    DotProductAttention,
    GroupedLinear,
    LayerNorm,
    LayerNormLinear,
    Linear,
    RMSNorm,
)

NAME = "transformer_engine"
EXTENSION = "transformer_engine_torch"
VERSION = "2.8.0"  # the first whose attention has sinks

# They can be imported, subclassed and given to `isinstance`, but not used: {module: names}.
_ONLY_ON_A_GPU = {
    "pytorch": "LayerNormMLP TransformerLayer",
    "pytorch.attention": "",
    "pytorch.distributed": "CudaRNGStatesTracker checkpoint",
    "pytorch.quantized_tensor": "QuantizedTensor",
    "pytorch.router": "fused_compute_score_for_moe_aux_loss fused_moe_aux_loss fused_topk_with_score_function",
    "pytorch.tensor": "QuantizedTensor",
    "pytorch.tensor.mxfp8_tensor": "MXFP8Tensor",
}
_WHOLLY_ON_A_GPU = ("common.recipe", "pytorch.ops")


class FP8GlobalStateManager:
    FP8_AUTOCAST_DEPTH = 0

    @staticmethod
    def is_fp8_enabled() -> bool:
        return False

    @staticmethod
    def reset() -> None:
        pass


class MXFP8Quantizer:
    """Megatron 0.20 makes one as it is imported. It has no way to quantise."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass


def fp8_autocast(enabled: bool = True, **_: Any) -> AbstractContextManager:
    if enabled:
        raise RuntimeError("There is no GPU, and a rehearsal has no FP8.")
    return nullcontext()


def fp8_model_init(enabled: bool = True, **_: Any) -> AbstractContextManager:
    return fp8_autocast(enabled)


def activation_recompute_forward(**_: Any) -> AbstractContextManager:
    """It is about FP8's scales."""
    return nullcontext()


_MODULES = (DotProductAttention, GroupedLinear, LayerNorm, LayerNormLinear, Linear, RMSNorm)
_IN_TORCH: dict[str, tuple[Any, ...]] = {
    "pytorch": (*_MODULES, fp8_autocast, fp8_model_init),
    "pytorch.distributed": (activation_recompute_forward,),
    "pytorch.fp8": (FP8GlobalStateManager, fp8_autocast, fp8_model_init),
    "pytorch.tensor.mxfp8_tensor": (MXFP8Quantizer,),
}
_PARTS = ("common", *_IN_TORCH, *_ONLY_ON_A_GPU, *_WHOLLY_ON_A_GPU)


class StandIn(MetaPathFinder, Loader):
    """Its packages have no folder, so no part of an installed Transformer Engine is found through them."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, part = name.partition(".")
        is_ours = name in (NAME, EXTENSION) or (package == NAME and part in _PARTS)
        return ModuleSpec(name, self, is_package=True) if is_ours else None

    def exec_module(self, module: ModuleType) -> None:
        part = module.__name__.partition(".")[2]
        names = vars(module)

        def on_a_gpu(name: str) -> type:
            if name.startswith("_"):
                raise AttributeError(name)
            return names.setdefault(name, _refusing(module.__name__, name))

        names |= {each.__name__: each for each in _IN_TORCH.get(part, ())}
        for name in _ONLY_ON_A_GPU.get(part, "").split():
            on_a_gpu(name)
        if part in _WHOLLY_ON_A_GPU:
            names["__getattr__"] = on_a_gpu
        if module.__name__ == EXTENSION:
            names["DType"] = SimpleNamespace(kFloat8E4M3=None)
        if module.__name__ == NAME:
            names["__version__"] = VERSION
            for each in _PARTS:
                __import__(f"{NAME}.{each}")


def _refusing(module: str, name: str) -> type:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise RuntimeError(f"There is no GPU, and a rehearsal has no stand-in for {module}.{name}.")

    return type(name, (), {"__module__": module, "__init__": refuse})
