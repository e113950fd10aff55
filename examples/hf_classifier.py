"""A Hugging Face fine-tune that keeps its tokenizer, its collator and the model's own loss.

It reads JSON Lines with a `text` and a `label`, and needs the `language` extra:

    rampup check examples/hf_classifier.py --data reviews.jsonl --devices 2
    rampup scale examples/hf_classifier.py --data reviews.jsonl --set checkpoint=roberta-base
"""

import json
import random
from pathlib import Path

from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

import rampup


def workload(data: Path, checkpoint: str = "distilbert-base-uncased"):
    records = [json.loads(line) for line in data.read_text().splitlines()]
    random.Random(0).shuffle(records)
    labels, held = sorted({each["label"] for each in records}), len(records) // 5
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    rows = [{**tokenizer(each["text"], truncation=True), "labels": labels.index(each["label"])} for each in records]
    return rampup.Workload(
        # Without a dtype, a checkpoint that was saved in 16 bits would be trained in them.
        model=lambda: AutoModelForSequenceClassification.from_pretrained(
            checkpoint, num_labels=len(labels), dtype="float32"
        ),
        train=rows[held:],
        valid=rows[:held],
        collate=DataCollatorWithPadding(tokenizer),
        loss=lambda model, batch: model(**batch).loss,
        metrics=lambda model, batch: {"accuracy": model(**batch).logits.argmax(dim=1) == batch["labels"]},
        recipe=rampup.Recipe(optimizer="adamw", lr=5e-5, batch_size=8, epochs=3, decay="linear", clip_norm=1),
    )
