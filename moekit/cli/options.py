"""What the commands' flags have in common."""

import re
from typing import Any

import typer

from moekit.io.messages import RunError


def in_panel(panel: str, help: str, *names: str, **options: Any) -> Any:
    """A flag that `--help` lists under `panel`."""
    return typer.Option(*names, help=help, rich_help_panel=panel, **options)


def parse_indices(flag: str, text: str) -> list[int]:
    indices: list[int] = []
    for part in text.split(","):
        ends = re.fullmatch(r"\s*(\d{1,5})(?:-(\d{1,5}))?\s*", part)
        span = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else ()
        if not span:
            raise RunError(f"{flag} {text!r} should be indices from 0, or rising ranges of them, such as 0,2,8-11.")
        indices += span
    return indices


def parse_size(text: str) -> int:
    size = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([KMGT])(I?)B?", text.strip().upper())
    if not size or not float(size[1]):
        raise RunError(f"--max-shard-size {text!r} should be a size with a unit, such as 500MB or 1.5GiB.")
    return int(float(size[1]) * (1024 if size[3] else 1000) ** ("KMGT".index(size[2]) + 1))


# The dispatcher's options, which `moekit train` and `moekit bench` share.
RANKS_PER_NODE = in_panel(
    "Ranks", "Send a token to each node once: auto (the default), a number of ranks, or none.", metavar="N"
)
DISPATCH_DTYPE = in_panel("Ranks", "Send rows to the experts as FP8.")
MAX_RANK_LOAD = in_panel("Ranks", "Replicate hot experts, so that no rank has over this multiple of the mean load.")
