"""Choosing each token's experts. Start at `Router.route`, in router.py."""
