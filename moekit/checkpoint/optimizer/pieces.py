"""Optimizer state as it is found, a rank and a parameter at a time."""

from collections import defaultdict
from typing import Any

from moekit.checkpoint.files.pickles import equal_trees
from moekit.checkpoint.model.placement import Gathered, Held
from moekit.checkpoint.model.tiled import Tiled
from moekit.checkpoint.model.view import Checkpoint, Hints
from moekit.io.messages import RunError


class Pieces:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.states: dict[str, Gathered] = defaultdict(Gathered)
        self.step: Any = None

    def weight(self, held: Held) -> Tiled:
        return held.cut_from(self.checkpoint.weights, self.checkpoint)

    def add(self, state: str, held: Held, tensor: Any) -> None:
        shape = self.weight(held).shape
        if not isinstance(tensor, Tiled) or tensor.shape != shape:
            found = list(tensor.shape) if isinstance(tensor, Tiled) else tensor
            raise RunError(f"Where the {state} of {held.name} should be, of {list(shape)}, it has {found}.")
        for name, own in zip(held.names, tensor.unbind() if held.experts else [tensor], strict=True):
            self.states[state].add(name, held.shard, own)

    def add_step(self, step: Any) -> None:
        if self.step is not None and not equal_trees(self.step, step):
            raise RunError("Its parameters have taken different numbers of steps.")
        if self.step is None:
            self.step = Tiled.of(step.load().clone()) if isinstance(step, Tiled) else step

    def join(self, hints: Hints) -> dict[str, dict[str, Tiled]]:
        traits = self.checkpoint.traits
        layout = self.checkpoint.layout
        return {state: each.join(traits, layout, not hints.ignore_copies) for state, each in self.states.items()}
