"""How much memory the host has, and the refusal of what cannot fit."""

import re
from contextlib import suppress
from pathlib import Path

from moekit.io.messages import RunError

_SOURCES = (
    ("/proc/meminfo", r"MemAvailable:\s*(\d+) kB", 1024),
    ("/sys/fs/cgroup/memory.max", r"(\d+)", 1),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", r"(\d+)", 1),
)


def host_room() -> int | None:
    """The bytes that are available, or a container's limit if that is lower. None where the system does not say."""
    sizes = []
    for path, pattern, unit in _SOURCES:
        with suppress(OSError):
            if found := re.search(pattern, Path(path).read_text()):
                sizes.append(unit * int(found[1]))
    return min(sizes, default=None)


def check_room(what: str, needed: int, device: str, room: int | None, advice: str) -> None:
    """`needed` must be a lower bound, or this would refuse something that fits."""
    if room is not None and needed > room:
        raise RunError(f"{what} needs at least {needed >> 20:,} MiB, and the {device} has {room >> 20:,} MiB. {advice}")
