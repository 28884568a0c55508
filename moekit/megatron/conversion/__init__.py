"""Turning a dense Megatron model into an MoE model as it is built. Start at provider.py."""
