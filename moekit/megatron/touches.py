from moekit.megatron.hook_detection import *  # noqa: F403  # SHIM
