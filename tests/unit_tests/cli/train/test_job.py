import pytest
import torch
import torch.nn.functional as F
from megatron.core.transformer.enums import AttnBackend

from moekit.cli.train.command import check_agreement
from moekit.cli.train.corpus import prepare_corpus
from moekit.cli.train.job import plan_job
from moekit.cli.train.overrides import parse_overrides
from moekit.cli.train.settings import choose_layout
from moekit.io.messages import RunError


@pytest.mark.parametrize(
    ("assignment", "value"),
    [
        ("moe_router_pre_softmax=True", True),
        ("add-bias-linear = false", False),
        ("moe_z_loss_coeff=1e-3", 0.001),
        ("moe_z_loss_coeff=none", None),
        ("moe_router_load_balancing_type=none", "none"),
        ("moe_router_dtype=fp32", "fp32"),
        ("fp8=false", None),
        ("moe_layer_freq=[0,1]", [0, 1]),
        ("moe_layer_freq=2", 2),
        ("recompute_modules=['moe']", ["moe"]),
        ("activation_func=relu", F.relu),
        ("params_dtype=bfloat16", torch.bfloat16),
        ("attention_backend=unfused", AttnBackend.unfused),
    ],
)
def test_set_reads_a_value_by_its_fields_type(assignment, value):
    (parsed,) = parse_overrides([assignment]).values()
    assert (parsed, type(parsed)) == (value, type(value))


def test_set_outranks_the_flags(settings):
    overrides = ("num_moe_experts=12", "expert_model_parallel_size=4", "bf16=true")
    job = plan_job(settings(experts=6, overrides=overrides), corpus=None)
    config = job.transformer_config()
    assert (config.num_moe_experts, config.params_dtype) == (12, torch.bfloat16)
    assert (job.layout.ep, job.layout.ranks, job.micro_batch_size) == (4, 4, 4)
    config = plan_job(settings(dtype="bf16", overrides=("bf16=false",)), corpus=None).transformer_config()
    assert (config.params_dtype, config.bf16, config.fp16) == (torch.float32, False, False)


def test_ranks_must_have_the_same_flags_and_data(settings, tmp_path):
    def rank(name, text, **flags):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.txt").write_text(text * 200)
        chosen = settings(data=tmp_path / name / "a.txt", out=tmp_path / name, **flags)
        return plan_job(chosen, prepare_corpus(chosen, tmp_path / name)).must_agree()

    first = rank("first", "a")
    with pytest.raises(RunError, match="Ranks 0 and 2 differ in --seed"):
        check_agreement([first, rank("other paths", "a"), rank("other seed", "a", seed=7)])
    with pytest.raises(RunError, match="Ranks 0 and 1 differ in --data"):
        check_agreement([first, rank("other text", "b")])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"experts": 7}, "num_moe_experts=7 is not divisible by the 2"),
        ({"top_k": 9}, "moe_router_topk=9 is more than"),
        ({"top_k": 5, "limit_devices": 1}, "more than the 4 experts that moe_router_topk_limited_devices=1"),
        ({"batch_size": 3}, "--batch-size 3 cannot be split evenly over 2 ranks"),
        ({"micro_batch_size": 3}, "with --micro-batch-size 3"),
        ({"nproc": 3, "ep": 2}, "--ep 2 does not divide the 3 ranks"),
        ({"heads": 5}, "over 5 attention heads"),
        ({"overrides": ("moe_router_topkk=2",)}, "no such field. Did you mean moe_router_topk?"),
        ({"overrides": ("moe_router_topk",)}, "must have the form name=value"),
        ({"overrides": ("moe_router_topk=two",)}, "expected a whole number"),
        ({"overrides": ("add_bias_linear=no",)}, "expected true or false"),
        ({"overrides": ("activation_func=swish",)}, "expected gelu or relu"),
        ({"overrides": ("moe_layer_freq=[0,0,0]",)}, "at least one 1"),
        ({"overrides": ("moe_token_dropping=true",)}, "does not support moe_token_dropping"),
        ({"overrides": ("pipeline_model_parallel_size=2",)}, "--pp 2 does not divide --layers 3"),
        ({"layers": 10**9, "overrides": ("no_rope_freq=2",)}, "layers are over the limit"),
        ({"tp": 3}, "--tp 3 does not divide --seq-length"),
        ({"tp": 2, "ep": 2, "nproc": 2}, "--ep 2 with --tp 2 and --pp 1 makes 4, which does not divide the 2 ranks"),
        ({"overrides": ("num_query_groups=3",)}, "num_query_groups"),
        ({"overrides": ("recompute_granularity=full",)}, "recompute_method"),
        ({"overrides": ("hidden_dropout=2",)}, "hidden_dropout=2 must be"),
        ({"overrides": ("kv_channels=-2",)}, "kv_channels=-2 must be"),
        ({"overrides": ("window_size=[4]",)}, "--set window_size"),
        ({"overrides": ("qk_clip=true",)}, "does not support qk_clip"),
        ({"overrides": ("bf16=true", "params_dtype=fp32")}, "contradict"),
        ({"overrides": ("add_bias_linear=true",), "layer": "stock", "ep": 1}, "Use --ep 2"),
    ],
    ids=str,
)
def test_bad_options_are_explained(settings, flags, message):
    with pytest.raises(RunError, match=message):
        plan_job(settings(**flags), corpus=None)


@pytest.mark.parametrize(
    ("ep", "nproc", "world_size", "gpus", "chosen"),
    [
        (None, None, None, None, (2, 2)),
        (None, None, None, 1, (1, 1)),
        (None, None, None, 8, (2, 2)),
        (None, 1, None, None, (1, 1)),
        (4, 8, None, 8, (4, 8)),
        (None, None, 3, None, (1, 3)),
        (16, None, 16, 8, (16, 16)),
    ],
)
def test_choice_of_ranks(ep, nproc, world_size, gpus, chosen):
    layout = choose_layout({"expert_model_parallel_size": ep}, nproc, world_size, gpus)
    assert (layout.ep, layout.ranks) == chosen


def test_more_ranks_than_gpus():
    with pytest.raises(RunError, match="2 ranks need a GPU each, but there are 1"):
        choose_layout({"expert_model_parallel_size": 2}, None, None, gpus=1)
