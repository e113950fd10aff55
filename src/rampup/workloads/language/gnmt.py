"""GNMT (Wu et al. 2016) in NVIDIA's second form: stacked LSTMs with residuals, and normalised additive attention."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_END = 2  # The decoder starts from it too.
_LENGTH_PENALTY = 0.6  # the paper's


class Output(NamedTuple):
    logits: Tensor


class Gnmt(nn.Module):
    """It is called as the encoder-decoders of Transformers are."""

    def __init__(self, vocabulary: int, width: int, layers: int, dropout: float) -> None:
        super().__init__()

        def lstm(before: int) -> nn.LSTM:
            return nn.LSTM(before, width, batch_first=True)

        self.tokens, self.dropout = nn.Embedding(vocabulary, width), nn.Dropout(dropout)
        self.forwards, self.backwards = lstm(width), lstm(width)
        self.encoder = nn.ModuleList(lstm(width if number else 2 * width) for number in range(layers - 1))
        self.attending, self.attention = lstm(width), _Attention(width)
        self.decoder = nn.ModuleList(lstm(2 * width) for _ in range(layers - 1))
        self.head = nn.Linear(width, vocabulary)
        # NVIDIA's 0.1 would let a narrower model's signal fade from layer to layer.
        bound = 0.1 * (1024 / width) ** 0.5
        for name, weight in self.named_parameters():
            if name.startswith(("tokens", "head")) or ".weight_" in name:
                nn.init.uniform_(weight, -bound, bound)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, decoder_input_ids: Tensor) -> Output:
        present = attention_mask > 0
        return Output(self._decoded(decoder_input_ids, self._encoded(input_ids, present), present)[0])

    def generate(self, input_ids: Tensor, attention_mask: Tensor, num_beams: int, max_length: int) -> Tensor:
        """Gives each row's best translation by beam search, filled up with the end token."""
        rows, present = len(input_ids), attention_mask > 0
        memory = self._encoded(input_ids, present).repeat_interleave(num_beams, 0)
        present = present.repeat_interleave(num_beams, 0)
        written, states = input_ids.new_full((rows * num_beams, 1), _END), None
        scores = memory.new_full((rows, num_beams), -torch.inf).float()
        scores[:, 0] = 0
        firsts, has_ended = torch.arange(rows, device=memory.device)[:, None] * num_beams, written[:, 0] < 0
        while written.shape[1] < max_length and not has_ended.all():
            logits, states = self._decoded(written[:, -1:], memory, present, states)
            steps = logits[:, 0].float().log_softmax(1).masked_fill(has_ended[:, None], -torch.inf)
            steps[has_ended, _END] = 0
            scores, best = (scores.view(-1, 1) + steps).view(rows, -1).topk(num_beams)
            beams, tokens = (firsts + best // steps.shape[1]).flatten(), (best % steps.shape[1]).view(-1, 1)
            written, has_ended = torch.cat([written[beams], tokens], dim=1), tokens[:, 0] == _END
            states = [(hidden[:, beams], cell[:, beams]) for hidden, cell in states]
        lengths = 1 + (written != _END).sum(1).view(rows, num_beams)
        return written[firsts[:, 0] + (scores / ((5 + lengths) / 6) ** _LENGTH_PENALTY).argmax(1)]

    def _encoded(self, ids: Tensor, present: Tensor) -> Tensor:
        """The backward LSTM reads each row turned round within its own length, so it starts on no padding."""
        embedded = self.dropout(self.tokens(ids))
        places = torch.arange(ids.shape[1], device=ids.device)
        turned = torch.where(present, present.sum(1, keepdim=True) - 1 - places, places)[..., None].expand_as(embedded)
        from_behind = self.backwards(embedded.gather(1, turned))[0].gather(1, turned)
        states = torch.cat([self.forwards(embedded)[0], from_behind], dim=2)
        for number, layer in enumerate(self.encoder):
            states = layer(self.dropout(states))[0] + (states if number else 0)
        return states

    def _decoded(self, ids: Tensor, memory: Tensor, present: Tensor, before: Any = None) -> tuple[Tensor, list[Any]]:
        """Also gives the state of each LSTM, from which a later call can go on."""
        before = before or [None] * (1 + len(self.decoder))
        states, first = self.attending(self.dropout(self.tokens(ids)), before[0])
        context, after = self.attention(states, memory, present), [first]
        for number, layer in enumerate(self.decoder):
            output, own = layer(self.dropout(torch.cat([states, context], dim=2)), before[1 + number])
            states = output + (states if number else 0)
            after.append(own)
        return self.head(states), after


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key = nn.Linear(width, width, bias=False), nn.Linear(width, width)
        self.direction, self.size = (
            nn.Parameter(torch.empty(width).uniform_(-0.1, 0.1)),
            nn.Parameter(torch.full((1,), width**-0.5)),
        )

    def forward(self, states: Tensor, memory: Tensor, present: Tensor) -> Tensor:
        hidden = (self.query(states)[:, :, None] + self.key(memory)[:, None]).tanh()
        scores = hidden @ (self.size * F.normalize(self.direction, dim=0))
        context: Tensor = scores.masked_fill(~present[:, None], -torch.inf).softmax(2) @ memory
        return context
