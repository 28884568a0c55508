"""Comparing tokens' bits between batches."""

import torch

# The batch's size, and what torch is doing meanwhile.
BATCHES = [(1, torch.no_grad), (1, torch.enable_grad), (3, torch.inference_mode), (37, torch.no_grad)]


def differing(run, x, batches=BATCHES):
    """The sizes of those `batches`, drawn from the tokens `x`, in which a result differs from that in all of `x`.

    `run(tokens)` returns tensors that have a row for each token.
    """
    expected = run(x)
    sizes = []
    for size, context in batches:
        chosen = torch.randperm(len(x))[:size]
        with context():
            results = run(x[chosen])
        if not all(torch.equal(actual, whole[chosen]) for actual, whole in zip(results, expected, strict=True)):
            sizes.append(size)
    return sizes
