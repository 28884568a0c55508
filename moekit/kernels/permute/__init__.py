"""Moving tokens to their ranks and experts, and back. Start at permutation.py."""
