"""Each format, read into a `Checkpoint` and written from one."""
