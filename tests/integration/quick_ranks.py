"""Ranks without seconds of imports, for the tests that start them many times."""

import torch

from moekit.cli.launcher import launch


def launch_forks(work, world_size, **options):
    """As `launch`. A fork has neither CUDA nor the threads of the tests' process, so with a GPU the ranks are new."""
    # To hide a fork's output, torch needs `sys.stdout` to be a real file, which under a test it may not be.
    return launch(work, world_size, threads=1, fork=not torch.cuda.is_available(), show_output=True, **options)
