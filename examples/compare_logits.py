"""Whether Megatron, with these flags and this checkpoint, computes what transformers does with `--hf-model`.

Leave out `--bf16`: in 16 bits, rounding sends some tokens to other experts. docs/walkthrough.md runs it on Granite.
"""

import os
from functools import partial

import torch
from megatron.core.enums import ModelType
from megatron.training import argument_utils, pretrain
from megatron.training.arguments import parse_and_validate_args
from megatron.training.global_vars import set_run_config
from megatron.training.losses import language_model_loss
from pretrain_gpt import build_datasets
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXT = "A mixture of experts sends each token to a few small networks, and adds up what they return. "


def add_flags(parser):
    parser.add_argument("--hf-model", required=True, help="A folder, or a name on the hub.")
    parser.set_defaults(skip_train=True, eval_iters=1, eval_interval=1, train_iters=1, mock_data=True)
    parser.set_defaults(no_load_optim=True, no_load_rng=True)
    return parser


@torch.no_grad()
def transformers_logits(name, tokens):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(tokens).logits


def forward_step(tokens, expected, batches, model):
    """In the place of an evaluation's batch."""
    positions = torch.arange(tokens.shape[1]).expand_as(tokens)
    logits = model(tokens.cuda(), positions.cuda(), None, runtime_gather_output=True).float().cpu()
    if expected is not None:
        difference = (logits[..., : expected.shape[-1]] - expected).abs().max()
        print(f"The logits reach {expected.abs().max():.1f}, and differ by at most {difference:.1e}.")
    losses = torch.nn.functional.cross_entropy(logits[0, :-1], tokens[0, 1:], reduction="none").cuda()
    return losses, partial(language_model_loss, torch.ones_like(losses))


if __name__ == "__main__":
    args = parse_and_validate_args(extra_args_provider=add_flags)
    if args.context_parallel_size > 1 or args.pipeline_model_parallel_size > 1:
        raise SystemExit("This script compares on rank 0, which must have all layers and all tokens.")
    ids = AutoTokenizer.from_pretrained(args.hf_model)(TEXT * args.seq_length).input_ids
    tokens = torch.tensor([ids[: args.seq_length]])
    # Before Megatron's model takes its memory.
    expected = transformers_logits(args.hf_model, tokens) if os.environ.get("RANK", "0") == "0" else None
    model = argument_utils.gpt_config_from_args(args)
    data = argument_utils.gpt_data_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, model, data_cfg=data)
    set_run_config(config)
    pretrain(config, build_datasets, ModelType.encoder_or_decoder, partial(forward_step, tokens, expected))
