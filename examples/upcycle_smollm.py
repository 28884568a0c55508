"""Upcycle SmolLM2 into a mixture of experts, and fine-tune it with transformers' Trainer. It needs no GPU.

    pip install '.[hf]'
    python examples/upcycle_smollm.py
    moekit report runs/smollm-moe

The text is the documentation strings of Python's standard library, so only the model is downloaded.
"""

import argparse
import importlib
import inspect

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import moekit

MODULES = ("argparse", "collections", "decimal", "difflib", "inspect", "logging", "pathlib", "statistics", "tarfile")
LENGTH = 128

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--out", default="runs/smollm-moe")
parser.add_argument("--steps", type=int, default=40)
flags = parser.parse_args()

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(flags.model)
model = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)

# Every third MLP becomes 4 copies, each cut in two. A token takes 2 of those 8 experts: the dense model's FLOPs.
layers = range(0, model.config.num_hidden_layers, 3)
moekit.moefy(model, num_experts=8, top_k=2, granularity=2, layers=layers)

members = (each for name in MODULES for _, each in inspect.getmembers(importlib.import_module(name), callable))
texts = dict.fromkeys(filter(None, map(inspect.getdoc, members)))
tokens = torch.tensor([token for text in texts for token in tokenizer(text + "\n\n").input_ids])
rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, LENGTH, LENGTH)]
held_out = rows[::20]
training = [row for index, row in enumerate(rows) if index % 20]

arguments = TrainingArguments(
    flags.out,
    max_steps=flags.steps,
    per_device_train_batch_size=4,
    learning_rate=1e-4,
    warmup_steps=4,
    logging_steps=2,
    eval_strategy="steps",
    eval_steps=10,
    eval_on_start=True,
    save_strategy="no",
    dataloader_pin_memory=torch.cuda.is_available(),
)
trainer = Trainer(model, arguments, train_dataset=training, eval_dataset=held_out, processing_class=tokenizer)
trainer.add_callback(moekit.hf.MoECallback(trainer))
trainer.train()
trainer.save_model(f"{flags.out}/model")

model = moekit.load_moefied(f"{flags.out}/model")
prompt = tokenizer("Return a new", return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=24, do_sample=False)[0]))
