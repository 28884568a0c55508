"""`python -m benchmarks.gpu_report.megatron_loop [RUN...]` trains a small GPT for a few steps in Megatron's own loop.

The runs have stock's layer, moekit's, and moekit's in two kinds of CUDA graph. All must have the same losses.
"""

import re
import subprocess
import sys
import tempfile
from importlib import util
from pathlib import Path

STEPS = 10
TOLERANCE = 0.01  # of a loss, since the layers round differently in bf16
RUNS = {
    "stock": [],
    "moekit": [],
    "layer-graphs": ["--cuda-graph-impl=local"],
    "step-graph": ["--cuda-graph-impl=full_iteration"],
}
# The weights are drawn on the CPU, since graphs bring another tracker of the GPU's random numbers.
_FLAGS = f"""
    --num-layers 2 --hidden-size 128 --num-attention-heads 4 --swiglu --disable-bias-linear
    --hidden-dropout 0 --attention-dropout 0 --bf16 --use-distributed-optimizer --use-cpu-initialization
    --num-experts 8 --moe-router-topk 2 --moe-ffn-hidden-size 128 --moe-aux-loss-coeff 0.01 --moe-router-dtype fp32
    --moe-token-dispatcher-type alltoall
    --mock-data --tokenizer-type NullTokenizer --vocab-size 128 --seq-length 64 --max-position-embeddings 64
    --num-workers 0 --micro-batch-size 2 --global-batch-size 4 --train-iters {STEPS} --lr 0.001
    --log-interval 1 --eval-iters 0 --eval-interval 100
    --cuda-graph-warmup-steps 2 --no-check-for-nan-in-loss-and-grad --disable-jit-fuser
"""
_WITH_TRANSFORMER_ENGINE = "--moe-grouped-gemm"
_WITHOUT_IT = """
    --transformer-impl local --no-persist-layer-norm --no-rope-fusion --no-masked-softmax-fusion
    --no-gradient-accumulation-fusion --no-moe-grouped-gemm
"""


def start(name: str, folder: Path) -> subprocess.Popen:
    """It writes its log, and the monitor's file, into `folder`."""
    flags = _FLAGS + (_WITH_TRANSFORMER_ENGINE if util.find_spec("transformer_engine") else _WITHOUT_IT)
    layer = "stock" if name == "stock" else "moekit"
    script = Path(__file__).with_name("counted_pretrain.py")
    command = [sys.executable, "-m", "moekit", "run", f"--layer={layer}", script, *flags.split(), *RUNS[name]]
    with (folder / name).open("wb") as log:
        return subprocess.Popen(command, cwd=folder, stdout=log, stderr=subprocess.STDOUT)


def losses_in(output: str) -> list[float]:
    return [float(loss) for loss in re.findall(r"iteration +\d+/.*?lm loss: (\S+)", output)]


def fault(name: str, output: str, expected: list[float]) -> str | None:
    """What is wrong with a run that has ended well. `expected` are the losses of the first run that had no fault."""
    losses = losses_in(output)
    if len(losses) != STEPS:
        return f"it logged {len(losses)} losses in {STEPS} steps"
    if not losses[-1] < (1 - 2 * TOLERANCE) * losses[0]:
        return "its loss did not fall"
    if expected and not all(
        abs(ours - theirs) <= TOLERANCE * theirs for ours, theirs in zip(losses, expected, strict=True)
    ):
        return f"its losses are more than {TOLERANCE:.0%} from the first run's"
    if name != "stock" and "experts: moekit's, fused" not in output:
        return "it did not use moekit's fused experts"
    if RUNS[name] and not re.search(r"^Graph replays: [1-9]", output, re.MULTILINE):
        return "it replayed no graph"
    return None


def main(names: list[str]) -> int:
    expected: list[float] = []
    failures = 0
    with tempfile.TemporaryDirectory(prefix="moekit-") as folder:
        processes = {name: start(name, Path(folder)) for name in names}
        for name, process in processes.items():
            status = process.wait()
            output = Path(folder, name).read_text(errors="replace")
            problem = f"it ended with status {status}" if status else fault(name, output, expected)
            print(
                f"{name:13}", *(f"{loss:.3f}" for loss in losses_in(output)), f"FAILED: {problem}" if problem else "ok"
            )
            remarks = (
                output.splitlines()[-12:] if status else re.findall(r"moekit \| .*|Graph replays: [1-9].*", output)
            )
            print("".join(f"    {line}\n" for line in remarks), end="")
            failures += bool(problem)
            if not (expected or problem):
                expected = losses_in(output)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(RUNS)))
