"""All that pretends there is a GPU or Transformer Engine, so that Megatron runs on a CPU. The layer never imports it.

device.py makes "cuda" mean the CPU. rehearsal.py adds what Megatron's training loop needs for a GPU recipe.
"""
