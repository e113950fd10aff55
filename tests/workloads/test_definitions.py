"""What makes each model what it is."""

import numpy as np
import pandas as pd
import pytest
import torch
from pretended_gpu import context
from scipy.spatial.transform import Rotation
from sounds import save_corpus
from torch.testing import assert_close

from rampup.engine.torch.determinism import without_draws
from rampup.engine.torch.staging import sample
from rampup.readers.molecules import Molecule
from rampup.workloads import molecules
from rampup.workloads.forecasting import tft
from rampup.workloads.language.electra import electra
from rampup.workloads.language.gnmt import Gnmt
from rampup.workloads.language.transformer_xl import Shape, TransformerXl
from rampup.workloads.segmentation.planning import plan_levels
from rampup.workloads.speech import alignment, mels, recognition, voices, waveglow
from rampup.workloads.speech.frames import padded_batch

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_waveglow_inverts_and_knows_its_determinant():
    model = waveglow.WaveGlow(waveglow.Shape(flows=9, layers=2, channels=4)).double()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    mel, sound = torch.randn(1, 80, 1).double(), torch.randn(1, 16).double()
    noise, log_determinant = model.noise_of(mel, sound)
    assert_close(model(mel, noise), sound)
    jacobian = torch.autograd.functional.jacobian(lambda each: model.noise_of(mel, each)[0], sound)
    assert_close(log_determinant[0], jacobian.squeeze().slogdet()[1])


def test_a_molecule_keeps_its_energy_when_it_is_turned_moved_reordered_or_padded():
    from rampup.workloads.molecules.model import Se3Transformer, Shape

    model = Se3Transformer(Shape(layers=3, degrees=4, channels=4, heads=2), [1, 6], [0.0, 0.0], 1.0, "max")
    elements, positions = np.array([6, 1, 1, 6, 1]), np.random.default_rng(0).normal(size=(5, 3))
    turned = Rotation.random(random_state=0).apply(positions) + 3
    bent = positions * [1, 1, 1.2]
    larger = np.tile(elements, 2), np.concatenate([positions, turned])
    cases = [(elements, positions), (elements[::-1].copy(), turned[::-1]), (elements, bent), larger]
    rows = [molecules.as_row(Molecule("", "", *case, ""), cutoff=9) for case in cases]
    alone, together = (molecules._predicted(model, molecules.padded_molecules(some)) for some in (rows[:1], rows))
    assert_close(together[:2], alone.expand(2), rtol=0, atol=1e-5)
    assert (together[2] - alone).abs() > 1e-4


def test_the_forecaster_never_sees_the_future(tmp_path):
    def window(table):
        table.to_csv(tmp_path / "x.csv", index=False)
        workload = tft(tmp_path / "x.csv", "tiny", history=6, horizon=3, known="price", observed="weather")
        torch.manual_seed(0)
        batch = sample(context(workload, tmp_path).feeds["test"], 0, 1, CPU)
        return workload.model().eval()(*(batch[name] for name in ("static", "known", "observed", "scale")))[0], batch

    columns = np.random.default_rng(0).normal(size=(3, 30))
    table = pd.DataFrame(dict(zip(("y", "price", "weather"), columns, strict=True))).assign(step=range(30))
    before, batch = window(table)
    assert batch["start"].tolist() == [27]
    table.loc[27:, ["y", "weather"]] = 1000
    table.loc[29, "price"] = 5
    after, _ = window(table)
    assert torch.equal(after[:2], before[:2])
    assert not torch.equal(after[2], before[2])


def test_transformer_xls_memory_is_the_context_that_it_stands_for():
    def states(length, memory, words):
        torch.manual_seed(0)
        return TransformerXl(Shape(2, 8, 2, 16, 0, length, memory), [20]).double().states(words)

    words = torch.randint(20, (2, 12))
    assert_close(states(4, 8, words), states(12, 0, words))
    assert_close(states(4, 0, words)[:, 4:8], states(4, 0, words[:, 4:8]))
    assert not torch.allclose(states(4, 4, words)[:, 4:8], states(4, 0, words)[:, 4:8], atol=1e-4)


def test_its_clustered_softmax_is_a_distribution_and_is_what_is_trained():
    model, states, answers = (
        TransformerXl(Shape(1, 8, 2, 8, 0, 4, 4), [5, 9, 20]),
        torch.randn(3, 8),
        torch.tensor([12, 2, 5]),
    )
    whole = model.log_probabilities(states)
    assert_close(whole.exp().sum(1), torch.ones(3))
    assert_close(model.losses(states, answers, [torch.tensor([2]), torch.tensor([0])]), -whole[range(3), answers])


@pytest.mark.parametrize(
    "built", [recognition.jasper, recognition.quartznet, voices.fastpitch, voices.fastspeech, voices.tacotron2]
)
def test_padding_changes_no_loss_of_a_speech_model(built, tmp_path):
    """In training, so with the batch's statistics. Without those, a row's neighbours change nothing either."""
    workload = built(save_corpus(tmp_path), "tiny")
    model, rows = workload.model(), [workload.train[number] for number in range(3)]
    batch = padded_batch(rows)
    longer = batch | {
        name: torch.nn.functional.pad(batch[name], (0, 7), value=3) for name in ("mel", "pitch") if name in batch
    }
    with without_draws(model):
        assert_close(workload.loss(model, longer), workload.loss(model, batch), rtol=1e-4, atol=0)
        alone = [workload.loss(model.eval(), padded_batch([row])) for row in rows]
        assert_close(torch.cat(alone), workload.loss(model, batch), rtol=1e-4, atol=0)


def test_nor_of_electra(tmp_path):
    workload = electra(size="tiny", rows=4)
    model, batch = workload.model().eval(), sample(context(workload, tmp_path).feeds["train"], 0, 1, CPU)
    longer = batch | {name: torch.nn.functional.pad(batch[name], (0, 5)) for name in ("input_ids", "attention_mask")}
    with without_draws(model):
        assert_close(workload.loss(model, longer), workload.loss(model, batch))


def test_nor_of_gnmt_whose_single_beam_is_greedy():
    model, ids = Gnmt(9, 8, layers=3, dropout=0), torch.randint(3, 9, (2, 5))
    for weight in model.parameters():
        weight.data *= 8
    mask, target = torch.tensor([[1, 1, 1, 0, 0], [1] * 5]), torch.randint(9, (2, 4))
    assert_close(
        model(ids, mask, target).logits[:1], model(ids[:1, :3], mask[:1, :3], target[:1]).logits, atol=1e-4, rtol=0
    )
    written = model.generate(ids[1:], mask[1:], num_beams=1, max_length=6)
    assert torch.equal(model(ids[1:], mask[1:], written[:, :-1]).logits.argmax(2), written[:, 1:])


def test_the_alignment_is_the_likeliest_path_through_all_characters():
    best = torch.eye(3)[[0, 0, 2, 1, 2, 2]]  # The third frame's best cannot be reached in order.
    scores = torch.stack([best, best]) + torch.tensor([0.1, 0, 0])
    assert alignment.best_durations(scores, [3, 2], [6, 4]).tolist() == [[3, 1, 2], [3, 1, 0]]


def test_the_pitch_of_a_tone_is_found_and_noise_has_none():
    tone = torch.sin(2 * torch.pi * 220 * torch.arange(8000) / mels.RATE)
    assert_close(mels.pitch_hz(tone)[3:-3], torch.full((26,), 220.0), rtol=0.01, atol=0)
    assert not mels.pitch_hz(torch.randn(8000)).any()


@pytest.mark.parametrize(
    ("size", "spacing", "patch", "halvings"),
    [
        ((36, 50, 35), (1, 1, 1), (40, 56, 40), [3, 3, 3]),
        ((320, 319, 20), (0.62, 0.62, 3.6), (320, 320, 20), [6, 6, 2]),
    ],
)
def test_the_plan_is_nnu_nets_own_for_the_hippocampus_and_the_prostate(size, spacing, patch, halvings):
    found, strides, _ = plan_levels(size, spacing, most_voxels=128**3, most_halvings=6)
    assert (found, np.log2(strides).sum(0).tolist()) == (patch, halvings)


@pytest.mark.parametrize("sides", [(12, 8, 4), (5, 8, 9)])
def test_a_patch_is_padded_only_where_its_volume_is_too_short(sides):
    from rampup.workloads.segmentation.patches import _random_patch

    image, mask = _random_patch(torch.ones(1, *sides), torch.ones(sides), (12, 8, 4))
    assert mask.shape == (12, 8, 4)
    assert image.sum() == sides[0] * 8 * 4
