"""What the language models share: a pretrained model and its tokenizer, or new ones for the training text."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from rampup.errors import InputError
from rampup.extras import require
from rampup.loader.ragged import Ragged
from rampup.readers.cache import cache_entry

Size = Literal["base", "large", "tiny"]

TINY = (2000, 128, 2, 4, 256)  # the vocabulary, the width, the layers, the heads and the MLP's width

_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]  # in BART's order
_TEXTS_AT_ONCE = 10_000


@dataclass(frozen=True)
class Tokens:
    tokenizer: Any
    start: int = 0
    pad: int = 1
    end: int = 2
    mask: int = 4

    def encode(self, texts: Sequence[str]) -> Ragged:
        """With no start or end. Text that looks like a special token stays text."""
        self.tokenizer.encode_special_tokens = True

        def make(folder: Path) -> None:
            values, lengths = [np.zeros(0, np.int32)], [0]
            for start in range(0, len(texts), _TEXTS_AT_ONCE):
                some = list(texts[start : start + _TEXTS_AT_ONCE])
                rows = [each.ids for each in self.tokenizer.encode_batch_fast(some, add_special_tokens=False)]
                values.append(np.fromiter(chain.from_iterable(rows), np.int32))
                lengths += map(len, rows)
            np.save(folder / "values.npy", np.concatenate(values))
            np.save(folder / "offsets.npy", np.cumsum(lengths))

        folder = cache_entry("tokens", _digest([self.tokenizer.to_str(), *texts]), make)
        return Ragged(np.load(folder / "values.npy"), np.load(folder / "offsets.npy"))

    def framed(self, rows: Ragged, length: int) -> Ragged:
        """Between a start and an end, and cut to `length` with them."""
        rows = rows.truncated(length - 2)
        places = np.column_stack([rows.offsets[:-1], rows.offsets[1:]]).ravel()
        values = np.insert(rows.values, places, np.tile([self.start, self.end], len(rows)))
        return Ragged(values, rows.offsets + 2 * np.arange(len(rows) + 1))

    def decode(self, rows: list[list[int]]) -> list[str]:
        return [text.strip() for text in self.tokenizer.decode_batch(rows)]

    def files(self) -> dict[str, str]:
        return {"tokenizer.json": self.tokenizer.to_str()}


def random_rows(count: int, length: int, seed: int, dtype: DTypeLike) -> Ragged:
    """Synthetic rows of ordinary tokens that every size knows."""
    values = np.random.default_rng(seed).integers(len(_SPECIAL), TINY[0], count * length, dtype)
    return Ragged(values, np.arange(count + 1) * length)


def tokens_for(pretrained: str | None, vocabulary: int, texts: Sequence[str]) -> Tokens:
    return _of_pretrained(pretrained) if pretrained else _learnt(texts, vocabulary)


def _learnt(texts: Sequence[str], vocabulary: int) -> Tokens:
    """Byte-level BPE, which can write any text. It has up to `vocabulary` tokens, and at least its 256 bytes."""
    library = require("tokenizers")

    def make(folder: Path) -> None:
        tokenizer, level = library.Tokenizer(library.models.BPE()), library.pre_tokenizers.ByteLevel
        tokenizer.pre_tokenizer, tokenizer.decoder = level(add_prefix_space=True), library.decoders.ByteLevel()
        how = {"special_tokens": _SPECIAL, "initial_alphabet": level.alphabet(), "show_progress": False}
        tokenizer.train_from_iterator(texts, library.trainers.BpeTrainer(vocab_size=vocabulary, **how))
        tokenizer.post_processor = library.processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
        tokenizer.save(str(folder / "tokenizer.json"))

    folder = cache_entry("tokenizers", _digest([str(vocabulary), *texts]), make)
    return Tokens(library.Tokenizer.from_file(str(folder / "tokenizer.json")))


def _from_pretrained(loader: Any, name: str, **options: Any) -> Any:
    require("transformers").utils.logging.disable_progress_bar()
    try:
        return loader.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0].rstrip(".")
        raise InputError(f"pretrained={name} cannot be loaded: {reason}. Give a hub's name or a folder.") from None


def require_family(pretrained: str, family: str, size_given: bool) -> None:
    if size_given or _from_pretrained(require("transformers").AutoConfig, pretrained).model_type != family.lower():
        raise InputError(f"pretrained= must name a {family}, which brings its own size. Check it, and leave size out.")


def new_model(kind: Any, config: dict[str, Any], pretrained: str | None, **head: Any) -> Any:
    """In float32. By default a checkpoint would keep its type, and Adam diverges on 16-bit weights.

    `head` has the settings of a last layer that is the data's own, and so is new where it differs from a checkpoint's.
    """
    if pretrained:
        return _from_pretrained(kind, pretrained, dtype="float32", ignore_mismatched_sizes=bool(head), **head)
    return kind(kind.config_class(**config, **head))


def _of_pretrained(name: str) -> Tokens:
    own = _from_pretrained(require("transformers").AutoTokenizer, name)
    ids = own.cls_token_id, own.pad_token_id, own.sep_token_id, own.mask_token_id
    if None in ids:
        raise InputError(f"pretrained={name} lacks a start, end, padding or mask token. Name a BERT or a BART.")
    own.backend_tokenizer.no_truncation()
    own.backend_tokenizer.no_padding()
    return Tokens(own.backend_tokenizer, *ids)


def _digest(texts: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for text in texts:
        digest.update(text.encode(errors="replace") + b"\xff")
    return digest.hexdigest()[:24]


def attention_mask(model: Any, batch: dict[str, Any]) -> Any:
    """Gives the batch's mask in a form that Transformers takes as it is, while the model trains.

    Given a plain one, it waits for the device in each step to learn whether there is any padding.
    """
    if not model.training or "is_padded" not in batch:
        return batch["attention_mask"]
    return batch["attention_mask"].bool()[:, None, None, :] if batch["is_padded"] else None
