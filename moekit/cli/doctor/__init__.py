"""`moekit doctor`. checks.py says what is checked, and launch.py runs it."""
