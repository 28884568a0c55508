"""Entering moekit in transformers' registries."""

import warnings
from functools import partial
from typing import Any

from moekit.config import BACKENDS, DispatchOptions, check_choice
from moekit.hf.experts import NAME, experts_forward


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

    from moekit.hf.loading import extend_transformers

    ExpertsInterface.register(NAME, partial(experts_forward, backend=backend, dispatch=options))
    extend_transformers()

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
