"""Entering moekit in transformers' registries."""

import warnings
from functools import partial

from moekit.config import BACKENDS, check_choice
from moekit.hf.experts import NAME, experts_forward


def register(backend: str = "auto") -> None:
    """Let transformers' models take `experts_implementation="moekit"` and `ep_implementation="moekit"`.

    The experts of every such model run on `backend`, until this is called with another.
    """
    check_choice("backend", backend, BACKENDS)
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise ImportError("moekit.hf.register() needs transformers. In moekit's folder: pip install '.[hf]'") from error
    version = f"transformers {transformers.__version__}"
    if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 7):
        raise ImportError(f"{version} takes no other library's experts: pip install 'transformers>=5.7'")

    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register(NAME, partial(experts_forward, backend=backend))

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

    EPImplementationInterface.register(NAME, ExpertParallel)
