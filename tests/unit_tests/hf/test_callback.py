"""`Trainer` with and without the callback, against a training loop written out by hand."""

import copy
import json

import pytest
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

import moekit
from tests.environment import need, needs
from tests.ranks import device
from tests.tensors import assert_near, gradients, tensor
from tests.unit_tests.conversion.models import batch, dense, disturb
from tests.unit_tests.hf.families import some_text, tiny_model
from tests.unit_tests.router.test_router import A, B, identity_router, top_1

pytestmark = needs("accelerate")

BIASED = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}


def examples():
    """Five, each with some padding or none."""
    return [{name: each[row].cpu() for name, each in batch(seed).items()} for seed in (0, 1) for row in range(3)][:5]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(examples())


class InOrder(Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def trainer_for(model, folder, data=None, callbacks=None, logs=True, **options):
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3, "max_steps": 2, "logging_steps": 1}
    settings |= {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    settings |= {"save_strategy": "no", "disable_tqdm": True, "use_cpu": device().type == "cpu"}
    arguments = TrainingArguments(str(folder), dataloader_pin_memory=False, **settings | options)
    trainer = InOrder(model, arguments, train_dataset=data or examples(), eval_dataset=examples(), callbacks=callbacks)
    if logs:
        trainer.add_callback(moekit.hf.MoECallback(trainer))
    return trainer


def converted(**options):
    return disturb(moekit.moefy(dense(), 4, layers=[1, 3], moe_aux_loss_coeff=0.5, **options))


def by_hand(model, steps):
    """Each step minimises the mean loss per token, plus the balance loss's mean over its batches."""
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.1)
    for step in steps:
        tokens = sum(int((each["labels"][1:] >= 0).sum()) for each in step)
        moekit.set_aux_loss_scale(model, 1 / len(step))
        for each in step:
            inputs = {name: value[None].to(device()) for name, value in each.items()}
            model(**inputs, num_items_in_batch=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        moekit.update_expert_bias(model)
    return model.state_dict()


def lines(folder, name="metrics.jsonl"):
    return [json.loads(line) for line in (folder / name).read_text().splitlines()]


@pytest.mark.parametrize(("data", "loss_scale"), [(None, None), (Stream(), None), (None, 1024)])
@pytest.mark.parametrize("logs", [False, True], ids=["no callback", "callback"])
def test_accumulation_with_a_short_last_step_and_loss_scaling(data, loss_scale, logs, tmp_path):
    if data:  # the Trainer of 5.17 takes no step for the last few batches of a stream
        need("transformers>=5.27")
    model = converted(**BIASED)
    expected = by_hand(copy.deepcopy(model), [examples()[:3], examples()[3:]])
    trainer = trainer_for(model, tmp_path, data, logs=logs)
    if loss_scale:  # what fp16=True gives it on a GPU
        trainer.accelerator.scaler = torch.amp.GradScaler(device().type, init_scale=loss_scale, growth_interval=1)
    trainer.train()
    assert_near(model.state_dict(), expected)
    assert model.model.layers[1].mlp.router.expert_bias.any()


class OwnModel(torch.nn.Module):
    """Its own loss has no gradient, so all that the router learns is balance."""

    def __init__(self, balancing):
        super().__init__()
        self.router = top_1(moe_router_load_balancing_type=balancing, moe_aux_loss_coeff=1)

    def forward(self, x):
        return {"loss": self.router.route(x).weights.sum() * 0}


@pytest.mark.parametrize("balancing", ["aux_loss", "global_aux_loss"])
def test_any_model_with_a_router_needs_no_callback(balancing, tmp_path):
    """Each step is 8 equal batches, so it has the gradient of one. The second's tokens mirror the first's."""
    steps = [tensor([A, A, A, B]), tensor([B, B, B, A])]
    data = [{"x": x.cpu()} for x in steps for _ in range(8)]
    model, expected = OwnModel(balancing), OwnModel("aux_loss")
    trainer_for(model, tmp_path, data, logs=False, gradient_accumulation_steps=8).train()
    for x in steps:
        expected(x)["loss"].backward()
        torch.optim.SGD(expected.parameters(), lr=0.1).step()
        expected.zero_grad()
    assert_near(model.state_dict(), expected.state_dict())

    for each in (model, expected):  # the trainer has left no scale behind
        each(steps[0])["loss"].backward()
    assert_near(gradients(model), gradients(expected))


@pytest.mark.parametrize("loss_scale", [None, 1024])
def test_accelerates_own_loop_needs_no_scale(loss_scale):
    from accelerate import Accelerator

    model = OwnModel("aux_loss")
    expected = copy.deepcopy(model)
    x = tensor([A, A, A, B])
    expected(x)["loss"].backward()
    accelerator = Accelerator(gradient_accumulation_steps=8, cpu=device().type == "cpu")
    if loss_scale:
        accelerator.scaler = torch.amp.GradScaler(device().type, init_scale=loss_scale)
    for _ in range(8):
        accelerator.backward(model(x)["loss"])
    assert_near(model.router.weight.grad / (loss_scale or 1), expected.router.weight.grad)


@pytest.mark.parametrize(("frozen", "moves"), [("model", False), ("model.layers.1.mlp.router", True)])
def test_only_a_wholly_frozen_layer_keeps_its_bias(frozen, moves, tmp_path):
    model = converted(**BIASED)
    model.get_submodule(frozen).requires_grad_(False)
    model.model.norm.requires_grad_(True)
    trainer_for(model, tmp_path, logs=False).train()
    assert model.model.layers[1].mlp.router.expert_bias.any() == moves


class Reporter(TrainerCallback):
    def on_log(self, *_, logs, **__):
        self.seen = getattr(self, "seen", set()) | set(logs)


def test_the_log_and_the_report(tmp_path):
    from moekit.cli.report.training import write_report

    (tmp_path / "metrics.jsonl").write_text('{"earlier": 1}\n')
    options = {"logging_steps": 500, "max_steps": 3, "eval_strategy": "steps", "eval_steps": 2}
    trainer = trainer_for(converted(gate="noisy"), tmp_path, callbacks=[reporter := Reporter()], **options)
    trainer.train()

    assert {"aux_loss", "z_loss", "importance_loss", "load_loss"} <= reporter.seen & set(trainer.state.log_history[0])
    assert lines(tmp_path, "metrics.1.jsonl") == [{"earlier": 1}]
    first, last = lines(tmp_path)
    assert (first["step"], last["step"]) == (2, 3)
    assert first["held_out_loss"] == trainer.state.log_history[1]["eval_loss"]
    for line, tokens in ((first, 15 + 10), (last, 15)):  # without padding, and without the evaluation between them
        routes = {name: sum(counts) for name, counts in line["tokens_per_expert"].items()}
        assert routes == {"model.layers.1.mlp": 2 * tokens, "model.layers.3.mlp": 2 * tokens}
    assert "at step 3" in write_report(tmp_path)[0]


@pytest.mark.filterwarnings("error:collect_stats")
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_transformers_own_moe_is_logged_and_trains_as_without(family, tmp_path):
    from moekit.cli.report.training import write_report

    data = [{"input_ids": row, "labels": row} for row in some_text(3).cpu()]
    plain = tiny_model(family)
    plain.config.output_router_logits = True
    model = copy.deepcopy(plain)
    with torch.no_grad():
        outputs = [plain.train()(each["input_ids"][None].to(device())) for each in data]
    trainer_for(plain, tmp_path / "plain", data, logs=False).train()
    trainer = trainer_for(model, tmp_path, data)
    trainer.train()
    assert_near(model.state_dict(), plain.state_dict())

    first = lines(tmp_path)[0]
    assert first["aux_loss"] == pytest.approx(sum(float(each.aux_loss) for each in outputs) / 3)
    by_layer = [torch.cat(each) for each in zip(*(each.router_logits for each in outputs), strict=True)]
    chosen = [each.topk(model.config.num_experts_per_tok).indices.flatten() for each in by_layer]
    expected = [each.bincount(minlength=by_layer[0].shape[1]).tolist() for each in chosen]
    assert list(first["tokens_per_expert"].values()) == expected
    assert "at step 2" in write_report(tmp_path)[0]


def test_a_run_resumes(tmp_path):
    options = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1}
    whole = trainer_for(converted(**BIASED), tmp_path, **options)
    whole.train()
    losses = [line["loss"] for line in lines(tmp_path)]
    resumed = trainer_for(moekit.load_moefied(tmp_path / "checkpoint-1"), tmp_path, **options)
    resumed.train(str(tmp_path / "checkpoint-1"))
    assert_near(resumed.model.state_dict(), whole.model.state_dict())
    assert_near([line["loss"] for line in lines(tmp_path)], losses)


@pytest.mark.parametrize(
    ("adapted", "moves"),
    [({}, False), ({"modules_to_save": ["router"]}, True)],
    ids=["frozen", "saved whole"],
)
def test_a_reloaded_adapter_gives_the_trained_logits(adapted, moves, tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model

    base = converted(**BIASED, moe_router_bias_update_rate=0.3)
    model = get_peft_model(copy.deepcopy(base), LoraConfig(r=2, target_modules=["q_proj"], **adapted))
    trainer_for(model, tmp_path, logs=False, remove_unused_columns=False).train()
    model.save_pretrained(tmp_path / "adapter")
    reloaded = PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert_near(reloaded.eval()(**batch()).logits, model.eval()(**batch()).logits)
    assert any(each.any() for name, each in model.named_buffers() if name.endswith("expert_bias")) == moves


def test_refusals(tmp_path):
    with pytest.raises(ValueError, match="takes the trainer"):
        moekit.hf.MoECallback(tmp_path)
    with pytest.raises(ValueError, match="found no MoE layer"):
        trainer_for(dense(), tmp_path).train()
    for logs in (False, True):
        model = OwnModel("aux_loss")
        model.router = identity_router(2, ep_size=2)
        with pytest.raises(ValueError, match="without ep_group"):
            trainer_for(model, tmp_path, [{"x": torch.ones(4, 2)}], logs=logs).train()
