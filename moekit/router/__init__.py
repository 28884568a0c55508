"""Which experts each token goes to, and with what weights. Start at router.py."""
