"""Compile for a GPU that is not there: `python -m tests.unit_tests.kernels.triton.machine_code 90`.

The real launch code runs on CPU tensors, so each kernel is specialised as it would be on the device, but a launch
only compiles. This prints a line of JSON for each compilation.
Names of configurations may follow the architecture, such as `candidates`.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from moekit.cli.bench.workloads import Workload
from moekit.cli.tune.problem import Problem
from moekit.cli.tune.search import Trial
from moekit.distributed.placement import ExpertPlacement
from moekit.kernels.experts.activations import Activation
from moekit.kernels.experts.low_rank import Adapters
from moekit.kernels.experts.operands import Call, ExpertWeights, Needs
from moekit.kernels.experts.triton import choice, passes, project, tiles
from moekit.kernels.experts.triton.tiles import all_candidates, hopper_tiling
from moekit.kernels.launch import Constants, compiling_in_parallel
from moekit.kernels.permute import fp8_triton, owners_triton, permutation_triton
from moekit.kernels.route import routing_triton
from moekit.kernels.route.routing import TopKGradients, TopKRule


class AbsentGPU:
    def __init__(self, architecture):
        self.target = GPUTarget("cuda", architecture, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device=None):
        return 0

    def get_current_target(self):
        return self.target


def shifted(like, shift):
    return like.new_empty(like.numel() + shift)[shift:].view(like.shape)


def run_experts(
    tokens,
    dtype,
    hidden=1536,
    width=256,
    activation=("silu", True),
    megatron=False,
    tf32=False,
    shift=0,
    load=1000,
    rank=0,
):
    """With `megatron`: a tensor per expert, biases, and gradients added to fp32 buffers.

    The tiles are those for `load` rows per expert, whatever the tokens.
    """
    z_width, count, k = width * (1 + activation[1]), 4, 8
    shapes = [(z_width, hidden), (hidden, width), (z_width,), (hidden,)][: 4 if megatron else 2]
    stacks = [torch.empty(count, *shape, dtype=dtype) for shape in shapes]
    if shift:
        stacks = [[shifted(each, shift) for each in stack] for stack in stacks]
    into = [list(stack.float()) for stack in stacks[:2]] if megatron else []
    order = permutation_triton.sort_slots(torch.zeros(tokens, k, dtype=torch.int64), count, tokens * k)
    parameters = ExpertWeights(*(map(list, stacks) if megatron else stacks))
    x = torch.empty(tokens, hidden, dtype=dtype)
    call = Call(x, torch.empty(tokens, k), parameters, order, Activation(*activation))
    if rank:
        order.row_to_slot.zero_()  # torch gathers by it, and no kernel has run
        shapes = [(rank, hidden), (z_width, rank), (rank, width), (hidden, rank)]
        call = call._replace(adapters=Adapters.of(*(torch.empty(count, *shape, dtype=dtype) for shape in shapes)))
    with patch.object(tiles, "allows_tf32", lambda: tf32), patch.object(choice, "rows_per_expert", lambda *_: load):
        y, z = passes.forward(call, keep_z=True)
        passes.backward(call, z, y, Needs(True, True, [True] * count, [True] * count, megatron, megatron, *into))
        if dtype == torch.bfloat16:
            passes.forward(call, keep_z=False)
    permutation_triton.gather_rows(y, order.row_to_token())


def run_routing(tokens, dtype, num_experts, rule, padded=False):
    logits, padding = torch.empty(tokens, num_experts, dtype=dtype), torch.empty(tokens, dtype=torch.bool)
    routed = routing_triton.route(
        logits, padding if padded else None, torch.empty(num_experts) if padded else None, rule
    )
    routing_triton.route_backward(logits, routed.ids, TopKGradients(routed.weights, *routed[-2:]), rule)


def run_dense(tokens):
    """The gate of an fp32 router, and a shared expert's first GEMM."""
    for width, dtype in ((128, torch.float32), (1536, torch.bfloat16)):
        x, weight = (torch.empty(rows, 2048, dtype=torch.bfloat16) for rows in (tokens, width))
        project.multiply(x, weight.T, out=torch.empty(tokens, width, dtype=dtype))


def run_bookkeeping(tokens):
    placement = ExpertPlacement(128, 3, 8)
    ids = torch.empty(tokens, 8, dtype=torch.int64)
    owners_triton.count_by_owner(ids, placement)
    owners_triton.distinct_owners(ids, placement)
    owners_triton.split_routes(torch.empty(tokens, 16), placement)
    for dtype, row_to_token in ((torch.bfloat16, ids[:, 0].int()), (torch.float16, None)):
        fp8_triton.restore_rows(
            fp8_triton.quantise_rows(torch.empty(tokens, 1536, dtype=dtype), row_to_token), 1536, dtype
        )
    for dtype, groups in ((torch.bfloat16, 1024), (torch.float32, 8)):  # experts, and ranks
        rows = torch.empty(tokens, 1536, dtype=dtype)
        permutation_triton.sum_tree(rows, ids.int(), torch.zeros(groups, dtype=torch.int32), torch.bfloat16)
    counts = torch.empty(128, dtype=torch.int64)
    sums = (torch.empty(130, dtype=torch.int64), torch.empty(2, dtype=torch.float64))
    routing_triton.add_to_totals(*sums, counts, counts, tokens, 8, [torch.empty(())] * 2)
    routing_triton.add_to_totals(*sums, None, counts, torch.tensor(tokens), 8, [])


def run_candidates(tokens, dtype="bf16", wanted=lambda tile: True):
    problem = Problem(Workload("candidates", tokens, 1536, 256, 8, 8, dtype), True, torch.device("cpu"))
    gemms = [
        problem.gemm(gemm, Trial(gemm, tile).tiling)
        for gemm in tiles.Tiling._fields
        for tile in filter(wanted, all_candidates(tiles.architecture(None), problem.dtype, gemm))
    ]
    with compiling_in_parallel(os.cpu_count()):
        for gemm in gemms:
            gemm()
    with patch.object(triton.knobs.runtime, "jit_cache_hook", refuse_to_compile):
        for gemm in gemms:
            gemm()


def run_candidates_under_megatron(tokens, activation):
    """The tuner times only stacked weights with no bias, but its winners serve every layer of that shape."""
    architecture = tiles.architecture(None)
    defaults = [tiles.default_tiling(architecture, torch.float16, load) for load in (1, 32, 1000)]
    for gemm in tiles.Tiling._fields:
        for tile in all_candidates(architecture, torch.float16, gemm):
            others = next(each for each in defaults if each.up.rows == tile.rows)
            with patch.object(passes, "choose_tiling", return_value=others._replace(**{gemm: tile})):
                run_experts(tokens, torch.float16, activation=activation, megatron=True)


def run_hopper(tokens, pingpong=True, dtype=torch.bfloat16, **options):
    with patch.object(passes, "choose_tiling", return_value=hopper_tiling(pingpong)):
        run_experts(tokens, dtype, **options)


def refuse_to_compile(fn, **_):
    raise AssertionError(f"{fn.name} was not compiled beforehand")


CONFIGURATIONS = {
    "bf16": (run_experts, {"dtype": torch.bfloat16}),
    "fp16, Megatron": (
        run_experts,
        {"dtype": torch.float16, "width": 272, "activation": ("gelu", True), "megatron": True},
    ),
    "bf16, some rows": (run_experts, {"dtype": torch.bfloat16, "load": 32}),
    "bf16, few rows": (run_experts, {"dtype": torch.bfloat16, "load": 1}),
    "bf16, no gate": (run_experts, {"dtype": torch.bfloat16, "activation": ("gelu", False), "megatron": True}),
    "bf16, clamped": (run_experts, {"dtype": torch.bfloat16, "activation": ("quick_gelu", True, 7.0, 1.0)}),
    "bf16, Kimi K3": (run_experts, {"dtype": torch.bfloat16, "activation": ("silu", True, None, 0.0, 4.0, 25.0, 32)}),
    "bf16, adapters": (run_experts, {"dtype": torch.bfloat16, "rank": 16}),
    "fp32": (run_experts, {"dtype": torch.float32, "megatron": True}),
    "tf32": (run_experts, {"dtype": torch.float32, "activation": ("squared_relu", False), "tf32": True}),
    "unaligned fp16": (run_experts, {"dtype": torch.float16, "hidden": 1001, "width": 250, "megatron": True}),
    "unaligned in memory": (run_experts, {"dtype": torch.bfloat16, "shift": 8}),
    "unaligned fp32": (run_experts, {"dtype": torch.float32, "hidden": 1001, "width": 250}),
    "8 experts": (run_routing, {"dtype": torch.bfloat16, "num_experts": 8, "rule": TopKRule(2)}),
    "groups": (
        run_routing,
        {"dtype": torch.float32, "num_experts": 160, "rule": TopKRule(6, True, 2.5, True, 8, 3, 2), "padded": True},
    ),
    "sigmoid": (
        run_routing,
        {
            "dtype": torch.float32,
            "num_experts": 256,
            "rule": TopKRule(8, False, 2.5, True, 8, 4, 2, "sigmoid"),
            "padded": True,
        },
    ),
    "sqrtsoftplus": (
        run_routing,
        {"dtype": torch.bfloat16, "num_experts": 64, "rule": TopKRule(6, score="sqrtsoftplus")},
    ),
    "4096 experts": (run_routing, {"dtype": torch.float32, "num_experts": 4096, "rule": TopKRule(8)}),
    "dense": (run_dense, {}),
    "bookkeeping": (run_bookkeeping, {}),
}
ON_REQUEST = {
    "candidates": (run_candidates, {}),
    "fp32 candidates": (run_candidates, {"dtype": "fp32"}),
    "gated candidates, Megatron": (run_candidates_under_megatron, {"activation": ("gelu", True)}),
    "plain candidates, Megatron": (run_candidates_under_megatron, {"activation": ("gelu", False)}),
    "tanh GELU": (run_experts, {"dtype": torch.bfloat16, "activation": ("tanh_gelu", False), "megatron": True}),
    "tanh GEGLU": (run_experts, {"dtype": torch.bfloat16, "activation": ("tanh_gelu", True)}),
    "soft clamp": (run_experts, {"dtype": torch.bfloat16, "activation": ("squared_relu", False, None, 0.0, 4.0)}),
    "in parallel": (run_candidates, {"wanted": lambda tile: tile == hopper_tiling(True).up}),
}
HOPPER = {
    "ping-pong": (run_hopper, {}),
    "cooperative, Megatron": (
        run_hopper,
        {"pingpong": False, "dtype": torch.float16, "width": 272, "activation": ("gelu", True), "megatron": True},
    ),
    "ping-pong, GPT-OSS": (run_hopper, {"activation": ("quick_gelu", True, 7.0, 1.0, None, None, 1), "megatron": True}),
    "ping-pong, Kimi K3": (run_hopper, {"activation": ("silu", True, None, 0.0, 4.0, 25.0, 32)}),
    "ping-pong, no gate": (run_hopper, {"activation": ("relu", False), "megatron": True}),
}
TOKEN_COUNTS = (256, 1, 7, 1001)


def read_with(tool, kernel, *flags):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        return subprocess.check_output([tool.path, *flags, cubin.name], text=True)


def disassemble(kernel):
    return read_with(triton.knobs.nvidia.nvdisasm, kernel, "--print-code", "--no-dataflow")


_tensor_cores = {frozenset(): []}


def tensor_cores(kernel):
    """Disassembling takes half as long as compiling, so ptxas is asked only once what it makes of each kind of MMA."""
    kinds = frozenset(re.findall(r"\b(?:mma\.sync|wgmma\.mma_async|tcgen05\.mma)\.[\w.:]+", kernel.asm["ptx"]))
    if kinds not in _tensor_cores:
        _tensor_cores[kinds] = sorted(set(re.findall(r"\b(HMMA|HGMMA|UTCHMMA)\b", disassemble(kernel))))
    return _tensor_cores[kinds]


def describe(kernel):
    usage = read_with(triton.knobs.nvidia.cuobjdump, kernel, "-res-usage")
    ptx = kernel.asm["ptx"]
    return {
        "kernel": kernel.name,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": kernel.metadata.shared,
        "pipelined_loads": bool(re.search(r"cp\.async\.c[ag]\.shared\.global", ptx)),
        "plain_stores": "st.global" in ptx,
        "asserts": "__assertfail" in ptx,
        "atomics": bool(re.search(r"\b(atom|red)\.global", ptx)),
    } | (describe_hoppers(kernel) if kernel.src.fn.is_gluon() else {"tensor_cores": tensor_cores(kernel)})


def describe_hoppers(kernel):
    code = disassemble(kernel)
    return {
        "tensor_cores": sorted(set(re.findall(r"\b(HMMA|HGMMA|UTCHMMA)\b", code))),
        "tma_loads": "UTMALDG" in code,
        "tma_stores": "UTMASTG" in code,
        "tma_adds": "UTMAREDG" in code,
        "sets_registers": "USETMAXREG" in code,
        # Where ptxas cannot keep MMAs in flight, it waits for each of a step's four.
        "serialised": 2 * code.count("WARPGROUP.DEPBAR") > code.count("HGMMA") > 0,
    }


def describe_launch(arguments, options):
    settings = vars(arguments[-1]) if isinstance(arguments[-1], Constants) else {}
    return {name: each.value for name, each in settings.items()} | {"maxnreg": options.get("maxnreg")}


def main(architecture, names):
    triton.runtime.driver.set_active(AbsentGPU(architecture))
    triton.knobs.runtime.jit_post_compile_hook = lambda **_: None  # a user's hook gets the constexprs as JSON
    tiles.architecture = lambda device: architecture
    tiles.count_sms = lambda device: 132
    run, compiled, context = triton.JITFunction.run, set(), {}

    def compile_only(self, *args, grid, warmup, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        if not warmup and kernel.hash not in compiled:
            compiled.add(kernel.hash)
            print(json.dumps(describe_launch(args, options) | describe(kernel) | context), flush=True)

    triton.JITFunction.run = compile_only
    for name in names:
        function, options = (CONFIGURATIONS | ON_REQUEST | HOPPER)[name]
        for tokens in TOKEN_COUNTS:
            context.update(configuration=name, tokens=tokens)
            function(tokens, **options)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] or CONFIGURATIONS)
