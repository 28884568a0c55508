"""`moekit tune`: time the candidate tiles on the user's card, and store the winners. Start at command.py."""
