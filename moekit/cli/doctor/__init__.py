"""`moekit doctor`. checks.py lists what is checked, and launch.py runs it."""
