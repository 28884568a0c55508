"""Inspect, reshard, convert and verify checkpoints, with no GPU, process group or model code.

Every format is read into one lazy view of whole tensors (`model/view.py`), which `transform.py` gives its new
layout and `plan.py` turns into files. Neither Megatron nor transformers is imported.
"""

from typing import TYPE_CHECKING

from moekit.io.lazy_imports import lazy_names

if TYPE_CHECKING:
    from moekit.checkpoint.api import convert as convert
    from moekit.checkpoint.api import inspect as inspect
    from moekit.checkpoint.api import read as read
    from moekit.checkpoint.api import reshard as reshard
    from moekit.checkpoint.api import verify as verify
    from moekit.checkpoint.comparison import Comparison as Comparison
    from moekit.checkpoint.model.view import Checkpoint as Checkpoint
    from moekit.checkpoint.model.view import Hints as Hints
    from moekit.checkpoint.model.view import Layout as Layout
    from moekit.checkpoint.plan import Plan as Plan
    from moekit.io.messages import RunError as RunError
else:
    __all__, __getattr__, __dir__ = lazy_names(globals())
