"""A character-level GPT for Tiny Shakespeare. Its recipe is already well tuned.

The sizes and the recipe are those that nanoGPT's README gives for a CPU, with about 600 of its 2,000 steps, to fit a
minute. `--data` is a folder with `input.txt`.

Quality is the loss per character over the last 5% of the text. That is a mean of 55,000 values, so the default margin
of 1%, or about 0.02 nats, can be resolved.
"""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import rampup

CONTEXT = 64
WARMUP = 0.05  # nanoGPT's 100 steps of 2,000


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width, bias=False), nn.LayerNorm(width, bias=False)
        self.qkv, self.attention_out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.mlp_in, self.mlp_out = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        query, key, value = self.qkv(self.attention_norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x))))


class GPT(nn.Module):
    def __init__(self, characters, width=128, heads=4, depth=4):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(characters, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width, bias=False), nn.Linear(width, characters, bias=False)
        self.head.weight = self.tokens.weight
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * depth) if "_out" in name else 0.02)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        return self.head(self.norm(self.blocks(x)))


def optimizer(model, recipe):
    """No weight decay on the norms."""
    matrices = [each for each in model.parameters() if each.ndim == 2]
    norms = [each for each in model.parameters() if each.ndim == 1]
    groups = [{"params": matrices}, {"params": norms, "weight_decay": 0}]
    return torch.optim.AdamW(groups, recipe.lr, betas=recipe.betas, weight_decay=recipe.weight_decay)


def schedule(progress):
    """After the warm-up, a cosine down to a tenth of the rate."""
    decayed = max(0, progress - WARMUP) / (1 - WARMUP)
    return 0.1 + 0.9 * (1 + math.cos(math.pi * decayed)) / 2


def loss(model, batch):
    return F.cross_entropy(model(batch["x"]).flatten(0, 1), batch["y"].flatten())


def windows(tokens):
    rows = tokens.unfold(0, CONTEXT + 1, CONTEXT)
    return {"x": rows[:, :-1], "y": rows[:, 1:]}


def workload(data: Path):
    text = (data / "input.txt").read_text()
    ids = {character: n for n, character in enumerate(sorted(set(text)))}
    tokens = torch.tensor([ids[character] for character in text])
    train, valid, test = tokens.tensor_split([int(0.9 * len(tokens)), int(0.95 * len(tokens))])
    return rampup.Workload(
        model=lambda: GPT(len(ids)),
        train=windows(train),
        valid=windows(valid),
        test=windows(test),
        loss=loss,
        optimizer=optimizer,
        schedule=schedule,
        margin="1%",
        recipe=rampup.Recipe(
            optimizer="adamw",
            lr=0.001,
            betas=(0.9, 0.99),
            weight_decay=0.1,
            clip_norm=1.0,
            warmup=WARMUP,
            batch_size=12,
            epochs=0.45,
        ),
    )
