"""Megatron's `HybridModel`, which alone has hash layers. Its pattern gives the pipeline's stages too.

In `*E|*E/*E`, each letter is a layer, a bar ends a stage, and what follows a slash is an MTP depth.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

from moekit.io.messages import RunError

PATTERN = "hybrid_layer_pattern"
NAMES = (PATTERN, "hybrid_override_pattern")  # the second is its older name


def pattern_of(args: Mapping[str, Any]) -> str | None:
    pattern = next(filter(None, map(args.get, NAMES)), None)
    if not isinstance(pattern, str | None):
        raise RunError(f"{PATTERN} is {pattern!r}, but should have a letter for each layer. Correct it with --arg.")
    return pattern


def stages_of(args: Mapping[str, Any]) -> list[int] | None:
    """None if there is no pattern, or if it has no bars."""
    stages = (pattern_of(args) or "").partition("/")[0].split("|")
    return list(map(len, stages)) if len(stages) > 1 else None


def with_stages(pattern: str, stages: Sequence[int]) -> str:
    layers, slash, depths = pattern.replace("|", "").partition("/")
    if len(layers) != sum(stages):
        raise RunError(f"{PATTERN} has {len(layers)} layers, but the model has {sum(stages)}. Correct it with --arg.")
    return "|".join(layers[start:end] for start, end in pairwise((0, *accumulate(stages)))) + slash + depths
