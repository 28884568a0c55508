"""The numbers in a config.json that transformers loops over, checked before it sees them."""

from collections.abc import Mapping
from typing import Any

from moekit.io.messages import RunError

_LAYER_FIELDS = (
    *("num_hidden_layers", "num_layers", "n_layer", "n_layers"),
    *("num_decoder_layers", "encoder_layers", "decoder_layers"),
)
_LIMITS = dict.fromkeys(_LAYER_FIELDS, 2**12) | {"num_labels": 2**20}


def check_config_counts(config: Mapping[str, Any], label: object) -> None:
    """A composite model has a config within its config for each part."""
    for section in (config, *(each for each in config.values() if isinstance(each, dict))):
        for name, limit in _LIMITS.items():
            if isinstance(count := section.get(name), int) and count > limit:
                raise RunError(f"{label} has {name} {count:,}, which is over the limit of {limit:,}.")
