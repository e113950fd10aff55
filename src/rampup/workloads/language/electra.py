"""ELECTRA (Clark et al. 2020): a generator fills in masked tokens, and a discriminator spots those it got wrong."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from rampup.extras import require
from rampup.loader.randomness import RowRandom
from rampup.readers.texts import read_rows
from rampup.recipe import Recipe
from rampup.recipe.recipe import Count
from rampup.workload import Workload
from rampup.workloads.catalogue import Batch, synthetic_rows
from rampup.workloads.language.masked import MASK_SHARE, POSITIONS, bert_config, masked, on_text, with_blanks
from rampup.workloads.language.tokens import Tokens, attention_mask, tokens_for

Size = Literal["small", "base", "large", "tiny"]

_SMALL = {"embedding_size": 128, "hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024}
_GENERATORS = {"small": 4, "base": 3, "large": 4, "tiny": 2}  # how many times as narrow it is
_RATES_AND_BATCHES = {"small": (5e-4, 128), "base": (2e-4, 256), "large": (2e-4, 2048), "tiny": (0.002, 32)}
_STEPS = {"small": 1_000_000, "base": 766_000, "large": 400_000}
_DISCRIMINATORS_WEIGHT = 50  # all the paper's


class Electra(nn.Module):
    """The two share their embeddings. Only the discriminator is of use afterwards, so that is what `forward` runs."""

    def __init__(self, size: Size, pad: int) -> None:
        super().__init__()
        library = require("transformers")
        config = bert_config("base") | _SMALL if size == "small" else bert_config(size)
        config = {"embedding_size": config["hidden_size"], "pad_token_id": pad} | config
        narrow = {name: config[name] // _GENERATORS[size] for name in _SMALL if name != "embedding_size"}
        self.discriminator = library.ElectraForPreTraining(library.ElectraConfig(**config))
        self.generator = library.ElectraForMaskedLM(library.ElectraConfig(**config | narrow))
        self.generator.electra.embeddings = self.discriminator.electra.embeddings
        self.generator.generator_lm_head.weight = self.discriminator.electra.embeddings.word_embeddings.weight

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
        """Gives each token's logit of having been replaced."""
        logits: Tensor = self.discriminator(input_ids, attention_mask).logits
        return logits

    def guesses(self, input_ids: Tensor, attention_mask: Tensor | None, asked: Tensor) -> Tensor:
        states = self.generator.electra(input_ids, attention_mask).last_hidden_state.flatten(0, 1)[asked]
        logits: Tensor = self.generator.generator_lm_head(self.generator.generator_predictions(states))
        return logits


def electra(
    data: Path | None = None,
    size: Size = "base",
    max_length: Annotated[int, Field(ge=4, le=POSITIONS)] | None = None,
    field: str = "text",
    encoding: str | None = None,
    rows: Count | None = None,
) -> Workload:
    """ELECTRA's pretraining, on text or JSON Lines."""
    length, (lr, batch_size) = max_length or (32 if size == "tiny" else 128), _RATES_AND_BATCHES[size]
    recipe = Recipe(
        optimizer="adamw", lr=lr, eps=1e-6, weight_decay=0.01, batch_size=batch_size, clip_norm=1, decay="linear"
    )
    recipe = (
        recipe.replace(epochs=10, warmup=0.1)
        if size == "tiny"
        else recipe.replace(steps=_STEPS[size], warmup=10_000 / _STEPS[size], micro_batch_size=32)
    )
    count = synthetic_rows(data, rows, size, recipe.replace(batch_size=min(batch_size, 256)))
    vocabulary = bert_config("tiny" if size == "tiny" else "base")["vocab_size"]
    tokens, members = on_text(data, field, encoding, partial(tokens_for, None, vocabulary), length, count, recipe)
    return Workload(
        model=partial(Electra, size, tokens.pad),
        transform=partial(_masked, tokens, length),
        loss=lambda model, batch: _scores(model, batch)["loss"],
        metrics=_scores,
        predict=partial(_suspects, tokens),
        open_rows=lambda path: path and with_blanks(tokens, read_rows(path, field, encoding), POSITIONS),
        export_files=tokens.files,
        eval_batch_size=32,
        **members,
    )


def _masked(tokens: Tokens, length: int, rows: Batch, rng: RowRandom, training: bool) -> Batch:
    batch = masked(tokens, length, rows, rng, training)
    if "asked" in batch and not training:
        batch["lots"] = rng.random((len(batch["input_ids"]), length))[:, : batch["input_ids"].shape[1]].ravel()[
            batch["asked"]
        ]
    return batch


def _sampled(logits: Tensor, batch: Batch) -> Tensor:
    """A score is drawn by the rows' own lots, so that it is the same on any number of devices."""
    if "lots" in batch:
        return logits.softmax(1).cumsum(1)[:, :-1].lt(batch["lots"][:, None]).sum(1)
    return (logits - torch.empty_like(logits).exponential_().log()).argmax(1)


def _scores(model: Electra, batch: Batch) -> dict[str, tuple[Tensor, Tensor]]:
    """All are means over the tokens. The generator's loss is scaled up from the share of them that is masked."""
    shown, asked, answers, mask = batch["input_ids"], batch["asked"], batch["answers"], attention_mask(model, batch)
    guesses = model.guesses(shown, mask, asked).float()
    drawn = _sampled(guesses.detach(), batch)

    def spread(values: Tensor, others: Tensor) -> Tensor:
        return others.flatten().index_copy(0, asked, values).view_as(shown)

    logits, present = model(spread(drawn, shown), mask).float(), batch["attention_mask"]
    replaced = spread((drawn != answers).float(), torch.zeros_like(logits))
    guessing = spread(F.cross_entropy(guesses, answers, reduction="none"), torch.zeros_like(logits)) / MASK_SHARE
    spotting = F.binary_cross_entropy_with_logits(logits, replaced, reduction="none")
    by_token = {
        "loss": guessing + _DISCRIMINATORS_WEIGHT * spotting,
        "replaced_token_accuracy": (logits > 0) == (replaced > 0),
        "discriminator_loss": spotting,
        "replaced_share": replaced,
    }
    return {name: ((values * present).sum(1), present.sum(1)) for name, values in by_token.items()}


def _suspects(tokens: Tokens, model: Electra, batch: Batch) -> dict[str, Any]:
    """Gives each row's tokens, and the chance of each that it does not belong there."""
    chances = model(batch["input_ids"], batch["attention_mask"]).sigmoid().tolist()
    rows = list(zip(batch["input_ids"].tolist(), chances, batch["attention_mask"].sum(1).tolist(), strict=True))
    return {
        "tokens": [tokens.decode([[each] for each in ids[1 : length - 1]]) for ids, _, length in rows],
        "replaced": [own[1 : length - 1] for _, own, length in rows],
    }
