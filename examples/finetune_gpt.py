"""pretrain_gpt.py with one more flag, `--train-last-layers N`, so that a real model fits a small machine.

Pass `--use-distributed-optimizer`: the other cannot save the state of only some layers. docs/walkthrough.md has a run.
"""

from functools import partial

from megatron.core.enums import ModelType
from megatron.training import argument_utils, pretrain
from megatron.training.arguments import parse_and_validate_args
from megatron.training.global_vars import set_run_config
from pretrain_gpt import build_datasets, forward_step


def add_flags(parser):
    parser.add_argument("--train-last-layers", type=int, required=True, metavar="N")
    return parser


def freeze_up_to(last_frozen, stages):
    for stage in stages:
        stage.requires_grad_(False)
        for layer in stage.decoder.layers:
            layer.requires_grad_(layer.layer_number > last_frozen)
    return stages


if __name__ == "__main__":
    args = parse_and_validate_args(extra_args_provider=add_flags)
    if args.context_parallel_size > 1 or args.pipeline_model_parallel_size > 1:
        raise SystemExit("This script does not split its batches for context parallelism, or freeze a whole stage.")
    model = argument_utils.gpt_config_from_args(args)
    model.pre_wrap_hooks.append(partial(freeze_up_to, args.num_layers - args.train_last_layers))
    data = argument_utils.gpt_data_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, model, data_cfg=data)
    set_run_config(config)
    pretrain(config, build_datasets, ModelType.encoder_or_decoder, forward_step)
