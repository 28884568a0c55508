"""`moekit upcycle` on a real model."""

import re
import shutil
import sys

import torch
from transformers import AutoTokenizer, MixtralForCausalLM

from tests.integration.commands import succeed
from tests.tensors import assert_near
from tests.unit_tests.upcycle.models import load

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The command, with the memory that its imports take and the most that it ever holds.
MEASURED = """
import sys
from moekit.cli import main
assert "torch" not in sys.modules
import moekit.upcycle.run, transformers.models.llama.modeling_llama
print(open("/proc/self/status").read())
try:
    main()
finally:
    assert "megatron" not in sys.modules
    print(open("/proc/self/status").read())
"""


def test_smollm2_keeps_its_logits_and_is_streamed(tmp_path):
    out = tmp_path / "moe"
    said = succeed(sys.executable, "-c", MEASURED, "upcycle", MODEL, out, "--experts=3", "--max-shard-size=60MB")
    assert "a MixtralForCausalLM of 587.6 MB, with top-2 of 3 experts in 30 of 30 layers" in said
    imported, peak = (1024 * int(kilobytes) for kilobytes in re.findall(r"VmHWM:\s*(\d+)", said))
    assert peak - imported < 300e6  # half of the output

    chat = [{"role": "user", "content": "What is the capital of France?"}]
    ids, expected_ids = (
        AutoTokenizer.from_pretrained(name).apply_chat_template(chat, return_tensors="pt").input_ids
        for name in (out, MODEL)
    )
    assert ids.equal(expected_ids)
    moe, dense = (load(name, dtype=torch.float32) for name in (out, MODEL))
    assert type(moe) is MixtralForCausalLM
    with torch.no_grad():
        assert_near(moe(ids).logits, dense(ids).logits)
    shutil.rmtree(out)  # pytest keeps its last few folders
