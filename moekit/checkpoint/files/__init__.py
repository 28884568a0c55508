"""The containers on disk, read and written a tensor at a time. No pickle runs code."""
