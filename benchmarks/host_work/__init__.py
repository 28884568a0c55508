"""What one layer asks of a GPU's host, measured without a GPU. Start at __main__.py."""
