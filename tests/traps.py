"""Pickles that would run code. All that the code does is to make the folder `marker`."""

import io
import os
import pickle

import torch

TRAP_NAME = f"{os.mkdir.__module__}.mkdir"


class MakesFolder:
    """Unpickling this runs code."""

    def __init__(self, marker):
        self.marker = str(marker)

    def __reduce__(self):
        return os.mkdir, (self.marker,)


def edit_index(folder, change):
    index = pickle.loads((folder / ".metadata").read_bytes())
    change(index)
    (folder / ".metadata").write_bytes(pickle.dumps(index))


def trap_index(folder, marker):
    """The index of this torch.distributed.checkpoint folder stays usable."""
    edit_index(folder, lambda index: setattr(index, "planner_data", MakesFolder(marker)))


def trap_entry(folder, marker, part_of_key):
    """The entries whose keys have this part now point to a trap."""
    trap = io.BytesIO()
    torch.save([MakesFolder(marker)], trap)
    (folder / "trap.distcp").write_bytes(trap.getvalue())

    def redirect(index):
        places = [place for item, place in index.storage_data.items() if part_of_key in item.fqn]
        assert places
        for place in places:
            place.relative_path = "trap.distcp"
            place.offset = 0
            place.length = len(trap.getvalue())

    edit_index(folder, redirect)
