from itertools import pairwise

from rampup import Recipe
from rampup.runs.results import Description, Machine
from rampup.tuning.ladder import plan_rungs

MACHINE = Machine.model_construct(gpus=0, precisions=["fp32", "bf16"])
WORKLOAD = Description.model_construct(machine=MACHINE, tunable=["fused", "sparse"], rows={"train": 1000})
START = Recipe(optimizer="sgd", lr=0.01, batch_size=64)


def test_each_rung_adds_one_technique():
    winner = START.replace(
        batch_size=1024, lr=0.5, warmup=0.3, optimizer="lars", precision="bf16", fused=True, devices=4
    )
    rungs = [("", START), *(rung[:2] for rung in plan_rungs(WORKLOAD, START, winner) if not rung.aside)]
    assert {name: above.changes_from(below) for (_, below), (name, above) in pairwise(rungs)} == {
        "Large batch": {"batch_size": 1024},
        "Scaled rate": {"lr": 0.16},
        "Warm-up and decay": {"warmup": 0.3},
        "LARS": {"optimizer": "lars", "lr": 0.5},
        "Mixed precision": {"precision": "bf16"},
        "Fused optimizer": {"fused": ("optimizer",)},
        "Memory kept between steps": {"fused": ("optimizer", "allocator")},
        "Faster embedding look-ups": {"fused": ("optimizer", "allocator", "lookups")},
        "Faster dropout": {"fused": ("optimizer", "allocator", "lookups", "dropout")},
        "Faster packed LSTMs": {"fused": ("optimizer", "allocator", "lookups", "dropout", "lstm")},
        "Flushed denormals": {"fused": True},
        "4 devices": {"devices": 4},
    }


def test_what_applies_and_the_winner_does_without_is_a_side_step():
    rungs = plan_rungs(WORKLOAD, START, START.replace(batch_size=1024))
    asides = [rung.name for rung in rungs if rung.aside]
    assert asides == ["Muon", "SOAP", "AdamW", "LARS", "Mixed precision", "Row-sparse tables"]
