"""For tools that expect a setup.py. The metadata is in pyproject.toml, and nothing is compiled."""

from setuptools import setup

setup()
