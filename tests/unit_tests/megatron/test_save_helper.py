"""The process through which megatron-core 0.16.1 passes the results of a save."""

import gc
import os

from moekit.megatron import compat


class FatalInAChild:
    """Like a process group, whose destructor joins its threads. Only the collector can free it."""

    def __init__(self):
        self.itself = self
        self.owner = os.getpid()

    def __del__(self):
        if os.getpid() != self.owner:
            os._exit(1)


def test_it_leaves_the_garbage_of_its_parent_alone():
    gc.collect(0)  # so that the next collection comes after the fork
    FatalInAChild()
    queue = compat.forked_queue()
    enough_for_a_collection = [[] for _ in range(2 * gc.get_threshold()[0])]
    queue.put(enough_for_a_collection)
    assert queue.get() == enough_for_a_collection
    assert gc.isenabled()
