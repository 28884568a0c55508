"""A dense Hugging Face checkpoint, rewritten as a standard MoE one. Start at run.py."""
