"""Turning a dense model's MLPs into MoE layers. Start at moefy.py."""
