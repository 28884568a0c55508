"""What `moekit train` does. Start at launch.py, then rank.py."""
