import json

import pytest

from rampup.runs.results import BatchChoice


def test_it_stays_within_memory_explains_itself_and_a_resume_keeps_the_choice(train, tmp_path):
    options = {"limit": 32, "batch_size": "auto", "devices": 2, "epochs": 20, "out": tmp_path / "run"}
    first = train("hungry_in_training", max_steps=2, **options)
    choice = BatchChoice.read(first.path / "batch.json")
    assert [(each.settings["batch_size"], each.status) for each in choice.measurements] == [
        *((size, "completed") for size in (8, 16, 32)),
        (64, "out_of_memory"),
    ]
    size = first["recipe"]["batch_size"]
    assert size in (16, 32, 64)
    assert first["recipe"]["lr"] == pytest.approx(0.001 * (size / 16) ** 0.5)
    assert f"Batch size {size} ({size // 2} on each device): the " in json.dumps(first.events("note"))
    assert train("hungry_in_training", max_steps=4, **options)["resumed_from_step"] == 2
    assert BatchChoice.read(first.path / "batch.json") == choice
