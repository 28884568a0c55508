"""What a checkpoint says about its model and its run: Megatron's arguments, run_config.yaml and launch flags."""
