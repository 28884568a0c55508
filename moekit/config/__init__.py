"""A layer's options, and their checks. Start at options.py."""

from moekit.config.options import Config as Config
from moekit.config.options import MoEConfig as MoEConfig
