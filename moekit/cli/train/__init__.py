"""What `moekit train` and `moekit report` do. Start at launch.py, then rank.py."""
