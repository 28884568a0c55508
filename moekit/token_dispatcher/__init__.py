"""Getting tokens to the ranks that hold their experts, and the results back. Start at all_to_all.py."""
