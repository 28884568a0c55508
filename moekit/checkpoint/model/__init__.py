"""A model as lazy whole tensors: their names, how ranks split them, and which rank holds which. Start at view.py."""
