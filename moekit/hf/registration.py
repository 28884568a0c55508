"""Entering moekit in transformers' registries."""

import warnings
from functools import cache, partial
from typing import Any

from torch import nn

from moekit.config import BACKENDS, DispatchOptions, check_choice
from moekit.hf.counting import count_calls
from moekit.hf.experts import (
    NAME,
    SHARED_EXPERTS,
    experts_forward,
    invariance_of,
    make_batch_invariant,
    run_batch_invariant,
)
from moekit.hf.routers import is_transformers_experts
from moekit.transformers_internals import EXPERTS_IMPLEMENTATION


def register(backend: str = "auto", **dispatch_options: Any) -> None:
    """Let transformers' models take `experts_implementation="moekit"` and `ep_implementation="moekit"`.

    It also lets `from_pretrained` open a model that `moefy` converted.

    The experts of every such model run on `backend`, until this is called with another. `dispatch_options` are
    `overlap_chunks`, `ranks_per_node` and the other fields of `DispatchOptions`, as in `MoEConfig`.
    They hold for the models that are loaded afterwards with `ep_implementation="moekit"`. So do `batch_invariant_mode`
    and `moe_ep_invariant_combine`, for those with `experts_implementation="moekit"`.
    """
    check_choice("backend", backend, BACKENDS)
    options = DispatchOptions(**dispatch_options)
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise ImportError("moekit.hf.register() needs transformers. In moekit's folder: pip install '.[hf]'") from error
    version = f"transformers {transformers.__version__}"
    if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 7):
        raise ImportError(f"{version} takes no other library's experts: pip install 'transformers>=5.7'")

    from transformers.integrations.moe import ExpertsInterface

    from moekit.hf.loading import extend_pretrained_model

    ExpertsInterface.register(NAME, partial(experts_forward, backend=backend, dispatch=options))
    extend_pretrained_model()
    _set_up_new_models()

    try:
        from transformers.distributed.expert_parallel import EPImplementationInterface
    except ImportError:
        warnings.warn(
            f'{version} has no registry of dispatchers. experts_implementation="{NAME}" is registered, but for '
            f'ep_implementation="{NAME}": pip install --upgrade transformers',
            stacklevel=2,
        )
        return
    from moekit.hf.dispatcher import ExpertParallel

    ExpertParallel.options = options
    EPImplementationInterface.register(NAME, ExpertParallel)


@cache
def _set_up_new_models() -> None:
    """Behind transformers' own dispatchers the experts get local ids, so their first call is too late to count them.

    Nor do they know the block around them by then.
    """
    from transformers.integrations.moe import ExpertsInterface

    def on_new_child(parent: nn.Module, name: str, child: Any) -> None:
        is_experts = name == "experts" and child is not None and is_transformers_experts(child)
        if is_experts and getattr(child.config, EXPERTS_IMPLEMENTATION) == NAME:
            count_calls(child)
            registered = getattr(ExpertsInterface()[NAME], "keywords", {})
            if "dispatch" in registered and registered["dispatch"].batch_invariant_mode:
                make_batch_invariant(parent, child, registered["dispatch"], registered["backend"])
        elif name in SHARED_EXPERTS and child is not None and any(map(invariance_of, parent.children())):
            run_batch_invariant(child, getattr(ExpertsInterface()[NAME], "keywords", {}).get("backend", "auto"))

    nn.modules.module.register_module_module_registration_hook(on_new_child)
