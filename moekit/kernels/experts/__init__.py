"""The fused experts, and their three back ends: `cpu`, `grouped_mm` and `triton`. Start at op.py."""
