"""The kernels, by job: `route` chooses experts, `permute` moves tokens, and `experts` computes.

Each job has a reference in plain torch, with its Triton kernels beside it. backends.py chooses between the two.
No kernel adds floats atomically or needs a value on the host. Row numbers are int32, and become int64 before
they are multiplied by a width. Nothing that Triton specialises on depends on the number of rows.
"""
