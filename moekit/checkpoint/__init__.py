"""Inspect, reshard, convert and verify checkpoints, with no GPU, process group or model code.

Every format is read into one lazy view of whole tensors (`view.py`), which `transform.py` gives its new layout and
`plan.py` turns into files. Neither Megatron nor transformers is imported.
"""

from typing import TYPE_CHECKING

from moekit.io.lazy_imports import lazy_names
from moekit.io.messages import RunError

if TYPE_CHECKING:
    from moekit.checkpoint.api import convert, inspect, read, reshard, verify
    from moekit.checkpoint.comparison import Comparison
    from moekit.checkpoint.layout import Layout
    from moekit.checkpoint.plan import Plan
    from moekit.checkpoint.view import Checkpoint, Hints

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
    **{"Checkpoint": "view", "Hints": "view", "Comparison": "comparison", "Layout": "layout", "Plan": "plan"},
}
__getattr__, __dir__ = lazy_names(globals(), _HOMES)
