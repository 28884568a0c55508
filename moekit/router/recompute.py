"""Telling a forward pass from its recompute, which must have no side effects."""

import torch


def is_recompute() -> bool:
    """Whether this forward pass repeats an earlier one. Checkpointing, of any kind, does that in backward."""
    return torch._C._current_graph_task_id() != -1


def backward_may_follow() -> bool:
    """False under a user's `no_grad`, but True in a reentrant checkpoint's first pass, which has no graph either."""
    if torch.compiler.is_compiling():  # where the two cannot be told apart
        return True
    inside_autograd_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    return torch.is_grad_enabled() or inside_autograd_function
