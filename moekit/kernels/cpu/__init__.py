"""The `cpu` back end. Start at experts.py."""
