import pytest
from torch.testing import assert_close

from rampup import InputError


@pytest.fixture
def saved(train, tmp_path):
    for steps in (3, 6, 9, 12):
        train("mlp", out=tmp_path / "run", max_steps=steps)
    return sorted(tmp_path.glob("run/checkpoints/*"))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


def test_a_few_are_kept_and_a_resume_falls_back_past_damaged_ones(train, tmp_path, saved):
    assert [int(path.name.split("-")[1]) for path in saved] == [6, 9, 12]
    flip_a_bit(saved[2])
    saved[1].write_bytes(saved[1].read_bytes()[:100])
    resumed = train("mlp", out=tmp_path / "run", devices=2)
    assert resumed["resumed_from_step"] == 6
    assert sum("is damaged" in note["text"] for note in resumed.events("note")) == 2
    assert_close(resumed.weights, train("mlp").weights, rtol=0, atol=1e-9)


def test_if_all_are_damaged_the_run_is_left_as_it_is(train, tmp_path, saved):
    for path in saved:
        flip_a_bit(path)
    with pytest.raises(InputError, match="Every checkpoint"):
        train("mlp", out=tmp_path / "run")
    assert sorted(tmp_path.glob("run/checkpoints/*")) == saved
