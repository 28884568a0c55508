"""`moekit doctor`. checks.py lists the checks and runs them."""
