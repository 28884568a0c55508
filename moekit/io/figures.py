"""The five figures by which a layer is watched. A load is a number of routes, as a multiple of the mean."""

from typing import NamedTuple

DEAD = 0.05  # an expert's load
OVERLOADED = 2.0


class Figures(NamedTuple):
    """None stands for what is not known: the first four without any routes, and the bytes of another's dispatcher."""

    max_expert_load: float | None = None
    max_rank_load: float | None = None
    dead_experts: int | None = None
    dropped_share: float | None = None
    bytes_sent: int | None = None


TITLES = {
    "max_expert_load": "busiest expert",
    "max_rank_load": "busiest rank",
    "dead_experts": "dead experts",
    "dropped_share": "dropped",
    "bytes_sent": "bytes sent",
}


def by_layer(layers: dict[str, Figures], figure: str) -> dict[str, float]:
    """Of the layers that have this figure."""
    return {name: value for name, each in layers.items() if (value := getattr(each, figure)) is not None}


def of_model(layers: dict[str, Figures]) -> dict[str, float]:
    """By figure: the sum over the layers of what is a count, and otherwise the worst layer's value."""
    whole = {}
    for figure in Figures._fields:
        if values := by_layer(layers, figure).values():
            whole[figure] = sum(values) if figure in ("dead_experts", "bytes_sent") else max(values)
    return whole


def short(figure: str, value: float | None) -> str:
    """In at most five characters, for all usual values."""
    if value is None:
        return "-"
    if figure == "dead_experts":
        return f"{value:.0f}"
    if figure == "dropped_share":
        return "<0.1%" if 0 < value < 0.001 else f"{value:.1%}"
    if figure == "bytes_sent":
        return _with_prefix(value)
    return f"{value:.2f}"


def _with_prefix(number: float) -> str:
    for prefix in ("", "k", "M", "G", "T"):
        if number < 999.5:
            return f"{number:.3g}{prefix}"
        number /= 1000
    return f"{number:.3g}P"
