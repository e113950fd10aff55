import dataclasses

import pytest
import torch
import toys
from torch.optim.lr_scheduler import OneCycleLR, StepLR

import rampup
from rampup.engine.torch.optimizers import build_optimizer
from rampup.recipe.schedule import plan_steps


def factors(schedule, batch_size):
    return [step.lr_factor for step in plan_steps(rampup.Recipe(batch_size=batch_size, epochs=3), 70, schedule)]


def test_the_prototype_gets_the_schedulers_own_rates():
    def build(optimizer):
        return OneCycleLR(optimizer, 0.05, total_steps=21)

    scheduler, rates = build(optimizer := torch.optim.Adam([torch.ones(1, requires_grad=True)])), []
    for _ in range(21):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert [0.05 * each for each in factors(rampup.from_scheduler(build, lr=0.05, steps=21), 10)] == pytest.approx(
        rates
    )


def test_a_schedule_by_epochs_keeps_its_shape_at_another_batch_size():
    schedule = rampup.from_scheduler(lambda optimizer: StepLR(optimizer, 1, 0.5), lr=0.1, steps=3)
    assert factors(schedule, 35) == pytest.approx([1, 1, 0.5, 0.5, 0.25, 0.25])


def test_a_scheduler_that_would_never_be_stepped_is_refused():
    def optimizer(model, recipe):
        return OneCycleLR(torch.optim.SGD(model.parameters()), 0.05, total_steps=9).optimizer

    workload = dataclasses.replace(toys.mlp(), optimizer=optimizer)
    with pytest.raises(rampup.InputError, match="from_scheduler"):
        build_optimizer(workload, workload.recipe, workload.model())
