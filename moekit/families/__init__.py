"""The families of transformers models, as data. `checkpoint`, `upcycle` and `sharding` all go by these descriptors.

A new family is one file like `mixtral.py`, and its entry below. Nothing here imports torch or transformers.
"""

import json
from collections.abc import Mapping
from typing import Any

from moekit.families.deepseek_v3 import DEEPSEEK_V3
from moekit.families.family import Family
from moekit.families.glm4_moe import GLM4_MOE
from moekit.families.gpt_oss import GPT_OSS
from moekit.families.granite_moe import GRANITE_MOE
from moekit.families.llama import LLAMA
from moekit.families.mixtral import MIXTRAL
from moekit.families.qwen2_moe import QWEN2_MOE
from moekit.families.qwen3_moe import QWEN3_MOE
from moekit.io.messages import RunError

# A Megatron model becomes the first of these that can express it.
FAMILIES = (LLAMA, MIXTRAL, QWEN2_MOE, QWEN3_MOE, DEEPSEEK_V3, GLM4_MOE, GPT_OSS, GRANITE_MOE)

# By a dense model's model_type, the family that `moekit upcycle` makes of it.
UPCYCLED = {dense: family for family in FAMILIES if family.upcycling for dense in family.upcycling.dense_types}


def family_of(config: Mapping[str, Any], label: object) -> Family:
    known = {kind: family for family in FAMILIES for kind in (family.model_type, *family.aliases)}
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in known:
        raise RunError(f"{label} has model_type {json.dumps(kind)}, but only {', '.join(known)} are converted.")
    return known[kind]
