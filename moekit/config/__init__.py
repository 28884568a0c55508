"""A layer's options, and their checks. Start at options.py."""

from moekit.config.checks import BACKENDS as BACKENDS
from moekit.config.checks import GROUP_SCORES as GROUP_SCORES
from moekit.config.checks import ROUTER_DTYPES as ROUTER_DTYPES
from moekit.config.checks import check_choice as check_choice
from moekit.config.checks import check_config as check_config
from moekit.config.checks import check_count as check_count
from moekit.config.checks import check_values as check_values
from moekit.config.derived import BALANCE_LOSSES as BALANCE_LOSSES
from moekit.config.derived import balance_coefficients as balance_coefficients
from moekit.config.derived import group_limit as group_limit
from moekit.config.derived import init_methods as init_methods
from moekit.config.derived import quantile_scope as quantile_scope
from moekit.config.derived import tanh_clamps as tanh_clamps
from moekit.config.options import Config as Config
from moekit.config.options import DispatchOptions as DispatchOptions
from moekit.config.options import MoEConfig as MoEConfig
from moekit.config.options import MoESpec as MoESpec
