"""Megatron's own training loop for a GPT, with all of Megatron's flags. It needs megatron-core 0.21.

docs/run.md has a command that trains a small MoE model with it, on mock data.
"""

from functools import partial

from megatron.core.enums import ModelType
from megatron.training import argument_utils, pretrain
from megatron.training.arguments import parse_and_validate_args
from megatron.training.datasets.providers import build_gpt_datasets
from megatron.training.global_vars import set_run_config
from megatron.training.losses import language_model_loss


def forward_step(batches, model):
    batch = {name: tensor.cuda() for name, tensor in next(batches).items()}
    losses = model(
        batch["tokens"],
        batch["position_ids"],
        batch.get("attention_mask"),
        labels=batch["labels"],
        loss_mask=batch["loss_mask"],
    )
    return losses, partial(language_model_loss, batch["loss_mask"])


def build_datasets(sizes, vp_stage=None):
    """Every rank reads its batches itself, so that none has to be broadcast."""
    return build_gpt_datasets(sizes, vp_stage, built_on_rank=lambda **_: True)


build_datasets.is_distributed = True  # or Megatron would call it only on the first tensor-parallel rank

if __name__ == "__main__":
    args = parse_and_validate_args()
    if args.context_parallel_size > 1:
        raise SystemExit("This script does not split its batches for --context-parallel-size.")
    model = argument_utils.gpt_config_from_args(args)
    data = argument_utils.gpt_data_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, model, data_cfg=data)
    set_run_config(config)
    pretrain(config, build_datasets, ModelType.encoder_or_decoder, forward_step)
