"""Per-rank checkpoints laid out with plain torch, from a model whose tensors are given whole.

What `reshard` writes for a layout is compared with what this writes for it.
"""

import itertools
import math
import re
from argparse import Namespace
from dataclasses import dataclass, field

import torch

TRACKER = "latest_checkpointed_iteration.txt"
NESTED = {
    "input_layernorm": "input_layernorm",
    "linear_qkv": "query_key_value",
    "linear_proj": "dense",
    "linear_fc1": "dense_h_to_4h",
    "linear_fc2": "dense_4h_to_h",
}


@dataclass
class Model:
    """Each tensor is stacked with its two Adam moments: `[3, *shape]`."""

    layers: list[dict]  # a layer's experts are a list under "experts"
    first: dict = field(default_factory=dict)
    last: dict = field(default_factory=dict)
    head: torch.Tensor | None = None  # None if tied
    args: dict = field(default_factory=dict)


def random_model(layers=4, experts=4, tied=True, gated=True, **args):
    def values(*shape):
        return torch.randn(3, *shape)

    def mlp(prefix=""):
        rows = 8 if gated else 4
        shapes = {"linear_fc1.weight": (rows, 4), "linear_fc1.bias": (rows,), "linear_fc2.weight": (4, 4)}
        return {prefix + key: values(*shape) for key, shape in shapes.items()}

    def layer():
        attention = {"linear_proj.weight": values(4, 8), "linear_qkv.weight": values(16, 4)}
        tensors = {"input_layernorm.weight": values(4)} | {f"self_attention.{k}": v for k, v in attention.items()}
        if not experts:
            return tensors | mlp("mlp.")
        return tensors | {"mlp.router.weight": values(experts, 4), "experts": [mlp() for _ in range(experts)]}

    first = {"word_embeddings.weight": values(8, 4), "position_embeddings.weight": values(2, 4)}
    last = {"final_layernorm.weight": values(4), "final_layernorm.bias": values(4)}
    args = {"num_attention_heads": 8, "group_query_attention": True, "num_query_groups": 4} | args
    return Model([layer() for _ in range(layers)], first, last, None if tied else values(8, 4), args)


def shard(key, stacked, rank, size):
    if "linear_fc1" in key and stacked.shape[1] == 8:  # gated
        return torch.cat([half.chunk(size, 1)[rank] for half in stacked.chunk(2, 1)], 1)
    if any(part in key for part in ("word_embeddings", "output_layer", "linear_qkv", "linear_fc1", "rows")):
        return stacked.chunk(size, 1)[rank]
    return stacked.chunk(size, 2)[rank] if "linear_proj" in key or "linear_fc2" in key else stacked


def states(model, stages=None, tp=1, ep=1, etp=None, virtual=1, nested=False, optimizer=True, grouped=False):
    """Each rank's folder name and state dict."""
    stages, etp = stages or [len(model.layers)], etp or tp
    pp, ends = len(stages) // virtual, [0, *itertools.accumulate(stages)]
    args = model.args | {
        "num_layers": len(model.layers),
        "untie_embeddings_and_output_weights": model.head is not None,
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "virtual_pipeline_model_parallel_size": virtual if virtual > 1 else None,
    }
    if any("experts" in layer for layer in model.layers):
        args |= {"expert_model_parallel_size": ep, "expert_tensor_parallel_size": etp}
    if nested:
        args["pipeline_model_parallel_blocks"] = ",".join(map(str, stages))
    else:
        layout = "E" + "|".join("t" * count for count in stages) + "L"
        args["pipeline_model_parallel_layout"] = layout if len(set(stages)) > 1 else None
    result = {}
    for stage, process in itertools.product(range(pp), range(math.lcm(tp, etp * ep))):
        t, e = process % tp, process // etp % ep
        chunks = [
            _chunk(model, range(ends[chunk], ends[chunk + 1]), chunk, len(stages), (t, tp), (t % etp, etp), (e, ep))
            for chunk in range(stage, len(stages), pp)
        ]
        chunks = [_grouped(chunk, args) for chunk in chunks] if grouped else chunks
        state = {"args": Namespace(**args), "iteration": 7, "checkpoint_version": 3.0}
        for index, chunk in enumerate(chunks):
            weights = {key: stacked[0].clone() for key, stacked in chunk.items()}
            state["model" + str(index) * (virtual > 1)] = _nest(weights, model.head is None) if nested else weights
        if optimizer:
            entries = [entry for chunk in chunks for entry in chunk.items()]
            state["optimizer"] = _optimizers(entries, ep > 1 or etp != tp, nested)
            state["opt_param_scheduler"] = {"num_steps": 7}
        result[f"mp_rank_{t:02d}" + f"_{stage:03d}" * (pp > 1) + f"_{e:03d}" * (ep > 1)] = state
    return result


def save(root, ranks):
    for name, state in ranks.items():
        (folder := root / "iter_0000007" / name).mkdir(parents=True)
        torch.save(state, folder / "model_optim_rng.pt")
    (root / TRACKER).write_text("7")
    return root


def load(root, file="model_optim_rng.pt"):
    assert (root / TRACKER).read_text() == "7"
    with torch.serialization.safe_globals([Namespace]):
        paths = sorted(root.glob(f"iter_0000007/*/{file}"))
        return {path.parent.name: torch.load(path, weights_only=True, mmap=True) for path in paths}


def assert_same(found, expected, where=""):
    """Arguments may have gained entries, and models their empty extra states. The order of a model's tensors counts."""
    if isinstance(expected, Namespace):
        assert {name: getattr(found, name, None) for name in vars(expected)} == vars(expected), where
    elif isinstance(expected, torch.Tensor):
        assert found.dtype == expected.dtype, where
        assert torch.equal(found, expected), where
    elif isinstance(expected, dict):
        order = list if "/model" in where else set
        assert order(key for key in found if "_extra_state" not in str(key)) == order(expected), where
        for key in expected:
            assert_same(found[key], expected[key], f"{where}/{key}")
    elif isinstance(expected, list):
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{where}/{index}")
    else:
        assert found == expected, where


def _chunk(model, layers, chunk, chunks, tp, etp, ep):
    tensors = {f"embedding.{key}": value for key, value in model.first.items()} if chunk == 0 else {}
    for local, layer in enumerate(model.layers[each] for each in layers):
        tensors |= {f"decoder.layers.{local}.{key}": value for key, value in layer.items() if key != "experts"}
        count = len(layer.get("experts", ())) // ep[1]
        for index in range(count):
            expert = layer["experts"][ep[0] * count + index]
            tensors |= {f"decoder.layers.{local}.mlp.experts.local_experts.{index}.{k}": v for k, v in expert.items()}
    if chunk == chunks - 1:
        tensors |= {f"decoder.{key}": value for key, value in model.last.items()}
        head = model.first.get("word_embeddings.weight") if model.head is None and chunk else model.head
        tensors |= {} if head is None else {"output_layer.weight": head}
    return {key: shard(key, value, *(etp if "experts" in key else tp)) for key, value in tensors.items()}


def _grouped(tensors, args):
    """With Transformer Engine's names for the experts. Their moments, but not their weights, may be interleaved."""
    modules = {}
    for key, stacked in tensors.items():
        if not (match := re.fullmatch(r"(.*\.experts)\.local_experts\.(\d+)\.(\w+)\.(\w+)", key)):
            modules[key] = {key: [stacked]}
            continue
        experts, expert, linear, kind = match.groups()
        if linear == "linear_fc1" and (block := args.get("moe_mlp_glu_interleave_size")):
            gates, ups = (half.split(block, 1) for half in stacked[1:].chunk(2, 1))
            stacked = torch.cat([stacked[:1], torch.cat([*itertools.chain(*zip(gates, ups, strict=True))], 1)])
        key = f"{experts}.{linear}.{kind}" + ("" if args.get(f"moe_single_grouped_{kind}") else expert)
        modules.setdefault((experts, linear), {}).setdefault(key, []).append(stacked)
    return {
        key: torch.stack(own, 1) if re.search(r"\.experts\.\w+\.(weight|bias)$", key) else own[0]
        for module in modules.values()
        for key, own in module.items()
    }


def _nest(weights, tied):
    model = {"language_model": {}}
    for key, value in weights.items():
        module, rest = key.split(".", 1)
        if module == "embedding":
            model["language_model"].setdefault(module, {})[rest.removesuffix(".weight")] = {"weight": value}
        elif module == "decoder":
            model["language_model"].setdefault("encoder", {})[".".join(NESTED.get(x, x) for x in rest.split("."))] = (
                value
            )
        elif tied:
            model["word_embeddings_for_head"] = {"weight": value}
        else:
            model["language_model"]["output_layer"] = {"weight": value}
    return model


def _optimizers(entries, experts_apart, nested):
    """Adam's state dicts: the parameters with weight decay, and then the others."""
    chain = []
    for is_expert in (False, True)[: 1 + experts_apart]:
        own = [(key, stacked) for key, stacked in entries if not experts_apart or ("experts" in key) == is_expert]
        state, groups = {}, []
        for decays in (True, False):
            members = [stacked for key, stacked in own if (stacked.ndim > 2 and "bias" not in key) == decays]
            numbers = list(range(len(state), len(state) + len(members)))
            for number, (_, mean, square) in zip(numbers, members, strict=True):
                state[number] = {"step": torch.tensor(7.0), "exp_avg": mean.clone(), "exp_avg_sq": square.clone()}
            recent = {} if nested else {"is_expert_parallel": is_expert, "default_config": True}
            groups += [{"wd_mult": float(decays), "lr": 0.1, "params": numbers} | recent] * bool(members)
        chain.append({"state": state, "param_groups": groups})
    return chain if experts_apart else chain[0]
