import dataclasses

import pytest
import torch
import toys
from torch import nn, optim

import rampup
from rampup import InputError, Recipe
from rampup.engine.torch.optimizers import Rates, build_optimizer


def built(factory, declared=None, **settings):
    """With `settings` asked for, as by `--set`."""
    workload = dataclasses.replace(toys.mlp(), optimizer=factory, recipe=declared or Recipe())
    return build_optimizer(workload, workload.recipe.replace(**settings), workload.model(), settings)


def of_groups(optimizer, key):
    return [group[key] for group in optimizer.param_groups]


def written_in(model, recipe):
    first = {"params": model[0].parameters(), "lr": 0.002, "betas": (0.5, 0.9), "weight_decay": 0}
    return optim.Adam([first, {"params": model[4].parameters()}], 0.02, (0.8, 0.95), 1e-6, 0.1, amsgrad=True)


class Logged(optim.SGD):
    pass


@pytest.mark.parametrize(
    ("factory", "expected"),
    [
        (written_in, {"lr": 0.02, "betas": (0.8, 0.95), "eps": 1e-6, "weight_decay": 0.1}),
        (
            lambda model, recipe: optim.SGD(model.parameters(), 0.1, 0.9),
            {"optimizer": "sgd", "lr": 0.1, "momentum": 0.9},
        ),
        (lambda model, recipe: optim.Adam(model.parameters(), decoupled_weight_decay=True), {"optimizer": "adamw"}),
        (lambda model, recipe: optim.Adagrad(model.parameters(), recipe.lr), {"optimizer": "own", "eps": 1e-10}),
        (lambda model, recipe: Logged(model.parameters(), recipe.lr), {"optimizer": "own"}),
    ],
)
def test_a_workloads_optimizer_is_recorded_as_what_it_is(factory, expected):
    assert built(factory).recipe.changes_from(Recipe()) == expected


@pytest.mark.parametrize("settings", [{}, {"lr": 0.007, "weight_decay": 0.3}, {"optimizer": "lamb"}])
def test_the_recorded_recipe_builds_the_same_optimizer_again(settings):
    first = built(written_in, **settings)
    again = built(written_in, **first.recipe.model_dump())
    assert type(again.optimizer) is type(first.optimizer)
    assert again.optimizer.state_dict() == first.optimizer.state_dict()


def test_asking_for_the_optimizer_that_the_recipe_has_by_default_gives_that_one():
    optimizer = built(lambda model, recipe: optim.RMSprop(model.parameters(), eps=0.1), optimizer="adam").optimizer
    assert type(optimizer) is optim.Adam
    assert of_groups(optimizer, "eps") == [1e-8]


def test_a_rate_that_is_asked_for_is_the_rate_and_the_groups_keep_their_proportions():
    assert of_groups(built(written_in, lr=0.001).optimizer, "lr") == pytest.approx([0.0001, 0.001])


def test_a_recipe_that_is_relative_to_the_declared_one_multiplies_the_rates():
    workload = dataclasses.replace(toys.mlp(), optimizer=written_in, recipe=Recipe())
    optimizer = build_optimizer(workload, Recipe(lr=0.003), workload.model()).optimizer
    assert of_groups(optimizer, "lr") == pytest.approx([0.006, 0.06])
    assert of_groups(optimizer, "betas") == [(0.5, 0.9), (0.8, 0.95)]


def test_a_group_with_betas_of_its_own_keeps_them_and_the_run_says_so():
    result = built(written_in, betas=(0.7, 0.8))
    assert of_groups(result.optimizer, "betas") == [(0.5, 0.9), (0.7, 0.8)]
    assert "keeps its own betas" in result.notes[0]


def test_another_optimizer_takes_over_hooks_and_settings():
    calls = []

    def hooked(model, recipe):
        optimizer = written_in(model, recipe)
        optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
        optimizer.register_step_post_hook(lambda *_: calls.append("after"))
        return optimizer

    (optimizer := built(hooked, optimizer="adamw").optimizer).step()
    assert calls == ["before", "after"]
    assert of_groups(optimizer, "betas") == [(0.5, 0.9), (0.8, 0.95)]
    assert of_groups(optimizer, "amsgrad") == [True, True]
    assert of_groups(optimizer, "decoupled_weight_decay") == [True, True]


def test_what_another_optimizer_cannot_take_over_is_stated():
    assert "amsgrad=true" in built(written_in, optimizer="lamb").notes[0]


def test_a_setting_that_the_optimizer_lacks_is_stated():
    assert "has no weight_decay" in built(lambda model, _: optim.Rprop(model.parameters()), weight_decay=0.1).notes[0]


class Averaging(optim.SGD):
    train = eval = lambda self: None


@pytest.mark.parametrize(
    ("factory", "settings", "message"),
    [
        (lambda model, recipe: optim.SGD([nn.Parameter(torch.ones(2))]), {}, "outside the model"),
        (lambda model, recipe: optim.LBFGS(model.parameters()), {}, "needs a closure"),
        (lambda model, recipe: Averaging(model.parameters()), {}, r"its own train\(\) and eval\(\)"),
        (lambda model, recipe: optim.SGD(model.parameters(), maximize=True), {"optimizer": "lars"}, "maximize"),
    ],
)
def test_an_optimizer_that_would_not_train_as_written_is_refused(factory, settings, message):
    with pytest.raises(InputError, match=message):
        built(factory, **settings)


def test_a_loss_with_parameters_that_no_optimizer_has_is_refused(tmp_path):
    temperature = nn.Parameter(torch.ones(()))
    workload = dataclasses.replace(toys.mlp(), loss=lambda model, batch: toys.cross_entropy(model, batch) / temperature)
    with pytest.raises(InputError, match="outside the model"):
        rampup.train(workload, out=tmp_path, quiet=True)


def test_a_teacher_in_eval_mode_may_stay_outside_the_model(tmp_path):
    teacher = toys.network().double().eval()

    def loss(model, batch):
        return (model(batch["x"]) - teacher(batch["x"])).square().mean(1)

    workload = dataclasses.replace(toys.mlp(), loss=loss)
    assert rampup.train(workload, out=tmp_path, quiet=True, epochs=1)["status"] == "completed"


def test_a_rate_that_a_hook_sets_is_not_overwritten():
    optimizer = optim.SGD([torch.ones(1, requires_grad=True)], 1.0)
    (rates := Rates(optimizer)).scale(0.5)
    optimizer.param_groups[0]["lr"] /= 10
    rates.scale(0.25)
    assert of_groups(optimizer, "lr") == pytest.approx([0.025])
