"""A Hugging Face `Trainer` that stays as it is: a small GPT-2 that learns the characters of a text from scratch.

It reads a folder with `input.txt`, such as Tiny Shakespeare, and needs the `trainer` extra:

    rampup scale examples/hf_trainer.py --data path/to/that/folder
"""

import tempfile
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import rampup

CONTEXT = 64


def trainer(characters, train, valid):
    sizes = {"n_positions": CONTEXT, "n_embd": 64, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=characters, bos_token_id=0, eos_token_id=0, **sizes))
    arguments = TrainingArguments(
        tempfile.gettempdir(),
        learning_rate=5e-4,
        weight_decay=0.1,
        warmup_steps=100,
        lr_scheduler_type="cosine",
        num_train_epochs=1,
        per_device_eval_batch_size=64,
        eval_strategy="epoch",
        save_strategy="no",
    )
    return Trainer(model, arguments, train_dataset=train, eval_dataset=valid)


def read(data):
    """Gives the number of characters, and the windows to train, validate and test on."""
    text = (data / "input.txt").read_text()
    ids = {character: number for number, character in enumerate(sorted(set(text)))}
    windows = torch.tensor([ids[character] for character in text]).unfold(0, CONTEXT, CONTEXT)
    rows = [{"input_ids": window, "labels": window} for window in windows]
    held = len(rows) // 20
    return len(ids), rows[: -2 * held], rows[-2 * held : -held], rows[-held:]


def workload(data: Path):
    characters, train, valid, test = read(data)
    return rampup.from_trainer(lambda: trainer(characters, train, valid), test=test)
