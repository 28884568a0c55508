"""From tokens to their experts and weights. Start at routing.py."""
