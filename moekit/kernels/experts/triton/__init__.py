"""The `triton` back end. Start at passes.py.

Each kernel's file holds the kernel, the function that launches it, and that function's twin in plain torch.
choice.py, tiles.py, tuned.py and stack.py do not load Triton.
"""
