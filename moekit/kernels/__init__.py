"""`expert_mlp` and its back ends. Start at fused.py."""
