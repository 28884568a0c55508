"""`moekit bench`: whole MoE layers, checked and measured in turn. Start at contest.py; callers use launch.py."""
