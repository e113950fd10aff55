import pytest

import rampup
from rampup.errors import InputError


def test_a_candidate_is_judged_with_no_probe_and_no_search(scripted):
    machine = scripted()
    outcome = machine.scale(candidate={"batch_size": 1024})
    assert outcome.verdict == "kept"
    assert outcome.winner.batch_size == 1024
    assert outcome.speedup.low > 5
    assert {"probe", "search"}.isdisjoint(machine.stages())


def test_a_candidates_steps_become_epochs_so_that_its_recipe_has_one_length(scripted):
    winner = scripted().scale(candidate={"batch_size": 1000, "steps": 700}).winner
    assert (winner.epochs, winner.steps) == (7, None)


def test_a_candidate_that_loses_quality_is_not_offered(scripted):
    outcome = scripted().scale(candidate={"batch_size": 1024, "epochs": 0.2, "eval_every": 0.1})
    assert outcome.verdict in ("worse", "no_gain")
    assert outcome.offered == outcome.prototype


@pytest.mark.usefixtures("shared_launcher")
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "is not a file"),
        ("lr: [", "A recipe is YAML"),
        ("learning_rate: 1", "Unknown recipe key"),
        ("cooldown: 0.5", "needs decay"),
        ("batch_size: 16", "the prototype's own recipe"),
        ("cuda_graphs: true", "needs a CUDA GPU"),
    ],
)
def test_a_broken_candidate_is_refused_before_any_training(toys_file, tmp_path, text, message):
    if text:
        (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        rampup.scale(f"{toys_file}:improvable", candidate=tmp_path / "mine.yaml", out=tmp_path / "out", quiet=True)
    assert list(tmp_path.glob("out/trials/*/model.safetensors")) == []
