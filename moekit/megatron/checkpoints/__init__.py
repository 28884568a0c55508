"""Guards around Megatron's own saving and loading, which can otherwise lose weights or change a model silently."""
