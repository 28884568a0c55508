"""The values that options may take, and the errors that name an option which has another."""

from collections.abc import Mapping

import torch

BACKENDS = ("auto", "cpu", "grouped_mm", "triton")
BALANCE_LOSSES = ("aux_loss", "seq_aux_loss", "global_aux_loss")
SCORES = ("softmax", "sigmoid", "sqrtsoftplus")
GROUP_SCORES = ("max", "top2_sum", "topk_sum")
ROUTER_DTYPES = {None: None, "fp32": torch.float32, "fp64": torch.float64}


def check_values(config: object, allowed: Mapping[str, tuple[object, ...]], who: str = "moekit") -> None:
    """A config that lacks a field counts as having the first of its `allowed` values."""
    for name, values in allowed.items():
        if (value := getattr(config, name, values[0])) not in values:
            raise ValueError(f"{who} does not support {name}={value!r}. Set it to {either(values)}.")


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name}={value!r} is not known. Use {either(choices)}.")


def check_count(name: str, value: object, optional: bool = False) -> None:
    if not (optional and value is None) and (not isinstance(value, int) or value < 1):
        raise ValueError(f"{name}={value!r} must be a whole number, 1 or more.")


def either(choices: tuple[object, ...]) -> str:
    return " or ".join(map(repr, choices))
