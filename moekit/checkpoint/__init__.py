"""Inspect, reshard, convert and verify checkpoints, with no GPU, process group or model code.

Every format is read into one lazy view of whole tensors (`model/view.py`), which `transform.py` gives its new
layout and `plan.py` turns into files. Neither Megatron nor transformers is imported.
"""

from typing import TYPE_CHECKING

from moekit.io.lazy_imports import lazy_names
from moekit.io.messages import RunError

if TYPE_CHECKING:
    from moekit.checkpoint.api import convert, inspect, read, reshard, verify
    from moekit.checkpoint.comparison import Comparison
    from moekit.checkpoint.model.layout import Layout
    from moekit.checkpoint.model.view import Checkpoint, Hints
    from moekit.checkpoint.plan import Plan

__all__ = [
    "Checkpoint",
    "Comparison",
    "Hints",
    "Layout",
    "Plan",
    "RunError",
    "convert",
    "inspect",
    "read",
    "reshard",
    "verify",
]

_HOMES = {
    **dict.fromkeys(("convert", "inspect", "read", "reshard", "verify"), "api"),
    "Checkpoint": "model.view",
    "Comparison": "comparison",
    "Hints": "model.view",
    "Layout": "model.layout",
    "Plan": "plan",
}
__getattr__, __dir__ = lazy_names(globals(), _HOMES)
