import pytest
from hypothesis import given
from hypothesis import strategies as st

from rampup import InputError, Recipe
from rampup.recipe.file import read_settings, recipe_text
from rampup.recipe.scaling import explain_rate
from rampup.recipe.schedule import plan_steps
from rampup.techniques.registry import at_batch_size


def test_the_rate_follows_the_global_batch_and_not_the_devices():
    recipe = Recipe(lr=0.001, batch_size=150, lr_scaling="linear")
    assert recipe.replace(devices=3).peak_lr == 0.001
    linear, root = recipe.replace(batch_size=600), recipe.replace(batch_size=600, lr_scaling="sqrt")
    assert linear.peak_lr == 0.004
    assert root.peak_lr == 0.002
    assert explain_rate(linear) == "Learning rate 0.004 = 0.001 x 600/150, by the linear rule."
    assert "square-root rule" in explain_rate(root)


def test_each_optimizer_gets_its_own_first_guess():
    guesses = [at_batch_size(Recipe(optimizer=name, lr=0.01, batch_size=10), 160).peak_lr for name in ("sgd", "adam")]
    assert guesses == [0.16, 0.04]


@pytest.mark.parametrize(
    ("fused", "parts"),
    [
        ("true", ["optimizer", "dropout"]),
        (False, []),
        ("dropout", ["dropout"]),
        (["optimizer", "lookups"], ["optimizer"]),
    ],
)
def test_fused_is_the_sum_of_its_parts(fused, parts):
    assert [part for part in ("optimizer", "dropout") if Recipe(fused=fused).fuses(part)] == parts


def test_warm_up_rises_to_the_peak_and_decay_never_reaches_zero():
    factors = [step.lr_factor for step in plan_steps(Recipe(batch_size=1, warmup=0.2, decay="linear"), 10)]
    assert factors == pytest.approx([0.5, 1, 1, 7 / 8, 6 / 8, 5 / 8, 4 / 8, 3 / 8, 2 / 8, 1 / 8])
    cosine = [step.lr_factor for step in plan_steps(Recipe(batch_size=1, decay="cosine"), 4)]
    assert cosine == pytest.approx([1, 0.853553, 0.5, 0.146447], abs=1e-6)


def test_a_growing_batch_keeps_the_rate_per_row_that_decay_would_give():
    steps = list(plan_steps(Recipe(batch_size=10, decay="linear", grow_batch=4), 800))
    assert [step.rows for step in steps] == [10] * 40 + [20] * 10 + [40] * 5
    assert [step.lr_factor / step.rows for step in steps] == pytest.approx([(1 - s.start / 800) / 10 for s in steps])


@given(st.integers(1, 90), st.integers(1, 50), st.floats(0.1, 4), st.sampled_from([1, 8]), st.integers(0, 20))
def test_steps_tile_the_run_and_a_resume_continues_them(rows, batch_size, epochs, grow_batch, stop):
    recipe = Recipe(batch_size=batch_size, epochs=epochs, warmup=0.1, decay="cosine", grow_batch=grow_batch)
    steps = list(plan_steps(recipe, rows))
    positions = [step.epoch * rows + position for step in steps for position in range(step.start, step.stop)]
    assert positions == list(range(max(1, round(epochs * rows))))
    assert [step for step in steps if step.evaluate] == [s for s in steps if s.stop == rows or s is steps[-1]]
    done = steps[min(stop, len(steps) - 1)]
    assert list(plan_steps(recipe, rows, None, done.samples, done.number)) == steps[done.number :]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batchsize": 4}, "Did you mean 'batch_size'"),
        ({"lr": -1}, "lr=-1 is not valid"),
        ({"lr": float("nan")}, "finite"),
        ({"betas": (0.9, 1)}, "less than 1"),
        ({"precision": "fp8"}, "'bf16'"),
        ({"optimizer": "adma"}, "Choose adam, adamw, lamb, lars, muon, novograd, sgd, soap or own"),
        ({"fused": "all"}, "true, false, or any of optimizer"),
        ({"grow_batch": 4}, "needs decay"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        Recipe(**settings)


@given(st.floats(1e-9, 1e3), st.integers(1, 2**20), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
def test_a_recipe_file_reads_back_however_it_was_saved(tmp_path_factory, lr, batch_size, encoding):
    recipe, path = Recipe(lr=lr, batch_size=batch_size, fused=True), tmp_path_factory.getbasetemp() / "recipe.yaml"
    path.write_text(recipe_text(recipe, "café\nlr: 5"), encoding=encoding, newline="\r\n")
    assert Recipe(**read_settings(path)) == recipe


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 0.1\nlr: 0.2", "line 2"),
        ("lr: [", "line"),
        ("- a", "not a recipe"),
        ("format: 99", "Upgrade"),
        ("warm_up: 0.1", "Did you mean 'warmup'"),
        ("lr: !!python/object/apply:os.getpid []", "line 1"),
        ("#" * 70_000, "limit"),
    ],
    ids=range(7),
)
def test_a_bad_recipe_file_is_named(tmp_path, text, message):
    (path := tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(InputError, match=rf"recipe\.yaml.*{message}"):
        read_settings(path)
