"""Choosing each token's experts. Start at router.py, which composes the parts in the other files."""
