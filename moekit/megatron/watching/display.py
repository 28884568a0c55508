"""A record as the console, TensorBoard and W&B show it."""

import math

from moekit.io.figures import TITLES, Figures, by_layer, of_model, short
from moekit.io.routing_log import Record

_MAX_LAYERS_PER_BLOCK = 20


def summary(record: Record) -> str:
    """For the end of Megatron's line, and in its manner."""
    return "".join(f" moe {TITLES[name]}: {short(name, value)} |" for name, value in of_model(record.layers).items())


def table(record: Record) -> str:
    """A column for each layer, in blocks that fit a wide terminal."""
    names = list(record.layers)
    block_size = math.ceil(len(names) / math.ceil(len(names) / _MAX_LAYERS_PER_BLOCK))
    lines = [f" moekit, {record.span('iteration')} (loads over the mean, bytes per iteration):"]
    for start in range(0, len(names), block_size):
        lines += _block({name: record.layers[name] for name in names[start : start + block_size]})
    return "\n".join(lines)


def _block(layers: dict[str, Figures]) -> list[str]:
    rows = {"MoE layer": list(layers)}
    for figure, title in TITLES.items():
        rows[f"  {title}"] = [short(figure, getattr(each, figure)) for each in layers.values()]
    widths = [max(5, *map(len, column)) for column in zip(*rows.values(), strict=True)]
    return [f"  {title:16} " + " ".join(map(str.rjust, cells, widths)) for title, cells in rows.items()]


def scalars(record: Record) -> dict[str, float]:
    """By tag, named as Megatron names its per-layer losses."""
    tagged = {f"moe/{figure}": value for figure, value in of_model(record.layers).items()}
    for figure in Figures._fields:
        tagged |= {f"moe/{figure}_layer_{name}": value for name, value in by_layer(record.layers, figure).items()}
    return tagged
