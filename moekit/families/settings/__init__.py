"""The pieces that families are made of. Each turns a few fields of config.json into Megatron's arguments, and back."""
