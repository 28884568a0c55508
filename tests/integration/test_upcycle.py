"""`moekit upcycle` on a real model."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer, MixtralForCausalLM

from tests.environment import ROOT, need_hub
from tests.tensors import assert_near
from tests.unit_tests.upcycle.conftest import one_thread  # noqa: F401
from tests.unit_tests.upcycle.models import load, upcycle

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def peak_memory():
    """Resident bytes, since the last call."""
    kilobytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    Path("/proc/self/clear_refs").write_text("5")
    return 1024 * int(kilobytes)


@pytest.mark.slow
@pytest.mark.any_version
def test_smollm2_keeps_its_logits_and_is_streamed(tmp_path, capsys):
    need_hub(MODEL)
    out = tmp_path / "moe"
    peak_memory()
    before = peak_memory()
    upcycle(MODEL, out, "--experts=3", "--max-shard-size=60MB")
    assert peak_memory() - before < 300e6  # half of the output
    assert "a MixtralForCausalLM of 587.6 MB, with top-2 of 3 experts in 30 of 30 layers" in capsys.readouterr().out

    chat = [{"role": "user", "content": "What is the capital of France?"}]
    ids, expected_ids = (
        AutoTokenizer.from_pretrained(name).apply_chat_template(chat, return_tensors="pt").input_ids
        for name in (out, MODEL)
    )
    assert ids.equal(expected_ids)
    documents = [path.read_text() for path in ROOT.glob("docs/*.md")]
    ours, theirs = (AutoTokenizer.from_pretrained(name)(documents, verbose=False).input_ids for name in (out, MODEL))
    assert ours == theirs
    moe, dense = (load(name, dtype=torch.float32) for name in (out, MODEL))
    assert type(moe) is MixtralForCausalLM
    with torch.no_grad():
        assert_near(moe(ids).logits, dense(ids).logits)
    shutil.rmtree(out)  # pytest keeps its last few folders
