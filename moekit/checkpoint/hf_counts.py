"""The numbers of layers and experts that a file claims, checked before transformers or moekit loops over them."""

import re
from collections.abc import Mapping
from typing import Any

from moekit.io.messages import RunError

_LIMITS = {
    re.compile(r"(\w+_)?(num|n)_(\w+_)?layers?|(en|de)coder_layers"): 2**12,  # of any kind, such as MTP layers
    re.compile(r"num_labels"): 2**20,
}
_MAX_EXPERTS_IN_A_LAYER = 2**16
_MAX_EXPERTS_IN_ALL_LAYERS = 2**20


def check_config_counts(config: Mapping[str, Any], label: object) -> None:
    """A composite model has a config within its config for each part, and a part may have parts."""
    sections = [config]
    while sections:
        for name, value in sections.pop().items():
            if isinstance(value, dict):
                sections.append(value)
            for pattern, limit in _LIMITS.items():
                if isinstance(value, int | float) and value > limit and pattern.fullmatch(name):
                    raise RunError(f"{label} has {name} {value:,}, which is over the limit of {limit:,}.")


def check_expert_count(count: int, layers: int, label: object) -> None:
    """Before anything is done for each expert."""
    for total, limit, where in (
        (count, _MAX_EXPERTS_IN_A_LAYER, "a layer"),
        (count * layers, _MAX_EXPERTS_IN_ALL_LAYERS, "all layers"),
    ):
        if total > limit:
            raise RunError(f"{label} has {total:,} experts in {where}, which is over the limit of {limit:,}.")
