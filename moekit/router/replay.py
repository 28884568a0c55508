"""Recording a router's choices, and playing them back."""

from torch import Tensor

from moekit.router.recompute import is_recompute


class Tape:
    """One router's part in `record_routing` and `replay_routing`."""

    def __init__(self) -> None:
        self.name = ""  # of the layer
        self.recording: dict[str, Tensor] | None = None
        self.playing: Tensor | None = None
        self.last_call_played = False

    def note(self, ids: Tensor) -> Tensor | None:
        """Given the router's own choice, returns the ids to use instead."""
        if self.recording is None and self.playing is None and not self.last_call_played:
            return None
        if is_recompute():
            if self.last_call_played and self.playing is None:
                raise RuntimeError("A checkpointed layer would route anew. Call backward inside `replay_routing`.")
            return self.playing if self.last_call_played else None
        self.last_call_played = self.playing is not None
        if self.recording is not None:
            if self.name in self.recording:
                raise RuntimeError(f"Layer {self.name!r} ran twice in one `record_routing`. Use one for each pass.")
            self.recording[self.name] = ids if self.playing is None else self.playing
        return self.playing
