"""A Hugging Face `Trainer` with a tiny BERT in float64, on synthetic sentences."""

import random
import tempfile

import torch
import transformers

import rampup


def sentences(count, seed):
    chance = random.Random(seed)
    texts = [[chance.randrange(1, 12) for _ in range(chance.randrange(2, 9))] for _ in range(count)]
    return [{"input_ids": ids, "labels": ids[0] % 2, "unused": "text"} for ids in texts]


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids > 0, "labels": torch.tensor([row["labels"] for row in rows])}


def model():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=12, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    return transformers.BertForSequenceClassification(config).double()


def accuracy(found):
    return {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()}


def arguments(**changes):
    usual = {"learning_rate": 0.01, "weight_decay": 0.1, "warmup_steps": 3, "num_train_epochs": 2, "use_cpu": True}
    usual |= {"output_dir": tempfile.gettempdir(), "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    return transformers.TrainingArguments(**usual | changes)


def trainer(kind=transformers.Trainer, callbacks=None, count=50, **changes):
    return kind(
        model(),
        arguments(**changes),
        collate,
        sentences(count, 0),
        sentences(21, 1),
        compute_metrics=accuracy,
        callbacks=callbacks,
    )


def workload():
    return rampup.from_trainer(trainer)
