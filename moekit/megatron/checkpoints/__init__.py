"""Guards around Megatron's own saving and loading, which lose work and change models without a word."""
