"""Checkpoints on disk, read and written a tensor at a time."""
