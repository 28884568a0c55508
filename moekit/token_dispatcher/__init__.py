"""Getting tokens to the ranks that hold their experts, and the results back. Start at all_to_all.py."""

from torch.distributed import ProcessGroup

from moekit.token_dispatcher.all_to_all import AllToAllDispatcher
from moekit.token_dispatcher.local import LocalDispatcher

Dispatcher = AllToAllDispatcher | LocalDispatcher


def build_dispatcher(num_experts: int, ep_group: ProcessGroup | None, backend: str = "auto") -> Dispatcher:
    if ep_group is None or ep_group.size() == 1:
        return LocalDispatcher()
    return AllToAllDispatcher(num_experts, ep_group, backend)
