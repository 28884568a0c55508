"""The layer under Megatron's CUDA graphs. Read `protocol.py` first."""
