"""Tacotron 2 (Shen et al. 2018) from torchaudio's parts, joined so that a row's padding and neighbours have no say."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torchaudio.models import Tacotron2

from rampup.workloads.catalogue import Batch
from rampup.workloads.speech.frames import Frames, mask_of

_DROPOUT = 0.5  # the paper's
_MOST_FRAMES_A_SYMBOL = 20  # Speaking ends there if the model does not stop. People take about 6.

TINY: dict[str, Any] = {
    **dict.fromkeys(("symbol_embedding_dim", "encoder_embedding_dim", "postnet_embedding_dim", "prenet_dim"), 32),
    "decoder_rnn_dim": 96,
    "attention_rnn_dim": 96,
    "attention_hidden_dim": 16,
    "attention_location_n_filter": 4,
    "encoder_n_convolution": 1,
    "postnet_n_convolution": 2,
}


class Tacotron(Tacotron2):  # type: ignore[misc]
    def forward(self, symbols: Tensor) -> dict[str, Tensor]:
        """Speaks rows of symbols that are padded with 0. Gives rows x mels x frames, and each row's frames."""
        lengths = (symbols > 0).sum(1)
        self.decoder.decoder_max_step = _MOST_FRAMES_A_SYMBOL * int(lengths.max())
        with warnings.catch_warnings(action="ignore"):  # that it did not stop
            mel, frames, _, _ = self.decoder.infer(self._encoded(symbols, lengths, lengths.tolist()), lengths)
        frames = frames.long().minimum(_MOST_FRAMES_A_SYMBOL * lengths)
        return {"mel": self._refined(mel, Frames.of(frames, mel.shape[2], self.training)), "frames": frames}

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Gives each row's, where the decoder is shown the true frame before each."""
        wanted, lengths = batch["mel"], batch["mel_lengths"]
        memory = self._encoded(batch["symbols"], batch["symbols_lengths"], batch["symbols_counts"])
        mel, gate, _ = self.decoder(memory, wanted, memory_lengths=batch["symbols_lengths"])
        frames = Frames.of(lengths, wanted.shape[2], self.training, sum(batch["mel_counts"]))
        is_last = ~mask_of(lengths - 1, wanted.shape[2])
        by_frame = {
            "mel": (self._refined(mel, frames) - wanted).square().mean(1),
            "decoder": (mel - wanted).square().mean(1),
            "gate": F.binary_cross_entropy_with_logits(gate, is_last.to(gate.dtype), reduction="none"),
        }
        return {name: (values * frames.mask[:, 0]).sum(1) / lengths for name, values in by_frame.items()}

    def _encoded(self, symbols: Tensor, lengths: Tensor, counts: list[int]) -> Tensor:
        frames = Frames.of(lengths, symbols.shape[1], self.training, sum(counts))
        states = self.embedding(symbols).mT * frames.mask
        for convolution, norm in self.encoder.convolutions:
            states = F.dropout(frames.normalised(norm, convolution(states)).relu(), _DROPOUT, self.training)
        packed = pack_padded_sequence(states.mT, torch.tensor(counts), batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(self.encoder.lstm(packed)[0], batch_first=True)[0]

    def _refined(self, mel: Tensor, frames: Frames) -> Tensor:
        states = mel = mel * frames.mask
        for number, (convolution, norm) in enumerate(self.postnet.convolutions, 1):
            states = frames.normalised(norm, convolution(states))
            states = F.dropout(
                states.tanh() if number < len(self.postnet.convolutions) else states, _DROPOUT, self.training
            )
        return mel + states
