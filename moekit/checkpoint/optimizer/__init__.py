"""Megatron's optimizer state, from the order in which ranks keep it to the names of the weights, and back."""
