"""Every private name of transformers that moekit uses, each with the reason why no public one serves.

This file does not import transformers. The names are for `getattr`, `setattr` and `hasattr`.
"""

# Of a config: the experts' implementation. It can be chosen in public, but not read.
EXPERTS_IMPLEMENTATION = "_experts_implementation"
# The value behind that property, whose setter would also change the sub-configs.
OWN_EXPERTS_IMPLEMENTATION = "_experts_implementation_internal"

# Of an experts module: what every registered implementation has to honour.
APPLY_GATE = "_apply_gate"
DEFAULT_APPLY_GATE = "_default_apply_gate"  # the name of that method, unless the family has its own
APPLY_POST_EXPERT_NORM = "_apply_post_expert_norm"
IS_EXPERT_PARALLEL = "_is_expert_parallel"  # then the ids that it gets are local

# Of a model.
INIT_WEIGHTS = "_init_weights"  # for one module. The public `init_weights` does the whole model
IGNORED_ON_LOAD = "_keys_to_ignore_on_load_unexpected"  # `from_pretrained` has no argument for them
KEPT_IN_FP32 = "_keep_in_fp32_modules"  # the modules that stay in fp32 when the model is loaded in fp16
FROM_CONFIG = "_from_config"  # which tells a model's class from an Auto class, with no import
HAS_ADAPTER = "_hf_peft_config_loaded"  # the public `active_adapters` needs peft to be installed

# Of Bloom's attention: the method that splits its fused projection into queries, keys and values.
SPLIT_QKV = "_reshape"
# Of a module that accelerate has offloaded.
OFFLOAD_HOOK = "_hf_hook"
