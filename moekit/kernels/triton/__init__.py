"""The `triton` back end. Start at experts.py.

Each kernel's file holds the kernel, the function that launches it, and that function's twin in plain torch.
The twins of routing, sorting and moving rows serve the other back ends too, so they are one folder up.

No kernel adds floats atomically or needs a value on the host. Row numbers are int32, and become int64 before
they are multiplied by a width. Nothing that Triton specialises on depends on the number of rows.
"""
