"""No new code may read a file's pickle past the allowlist."""

import re
from pathlib import Path

import moekit

UNPICKLES = re.compile(
    r"(?<!safetensors\.)\b(torch|pickle|dcp|dist_checkpointing|distributed\.checkpoint)\.(loads?|load_state_dict)\("
    r"|pickle\.Unpickler|FileSystemReader|allow_pickle"
)


def test_only_the_allowlist_and_the_launcher_unpickle():
    """The launcher reads what its own ranks wrote, in a temporary folder that only the user can open."""
    root = Path(moekit.__file__).parent
    found = {str(path.relative_to(root)) for path in root.rglob("*.py") if UNPICKLES.search(path.read_text("utf-8"))}
    assert found == {"checkpoint/files/pickles.py", "cli/launcher.py"}
