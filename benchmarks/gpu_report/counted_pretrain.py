"""examples/pretrain_gpt.py, which then says how many CUDA graphs it has replayed."""

import runpy
from pathlib import Path
from unittest.mock import patch

from torch.cuda import CUDAGraph

with patch.object(CUDAGraph, "replay", autospec=True, side_effect=CUDAGraph.replay) as replay:
    runpy.run_path(str(Path(__file__).parents[2] / "examples/pretrain_gpt.py"), run_name="__main__")
print(f"\nGraph replays: {replay.call_count}")
