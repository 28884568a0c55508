"""The parts of `moekit.megatron.monitor`."""
