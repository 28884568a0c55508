"""`moekit run`: an unedited Megatron script, on moekit's layer."""
