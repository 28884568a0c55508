"""The MoE layer and its experts. Start at layer.py."""
