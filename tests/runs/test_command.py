"""A command's marks, and its words under another recipe."""

import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rampup import InputError
from rampup.runs.command import Command


def command(line, valid="(.*)"):
    made = Command(words=shlex.split(line), valid=valid)
    made.require_sound()
    return made


def words(made, **changes):
    return made.words_for(made.prototype.replace(**changes), 7, Path("here"))


def test_the_prototype_gets_todays_values_as_they_were_written():
    made = command("run --lr={lr=1e-3} -b {batch-size=64} {epochs=10} '{net=small|large}' runs/{seed}/{lr} {out}")
    assert words(made) == ["run", "--lr=1e-3", "-b", "64", "10", "small", "runs/7/1e-3", "here"]


def test_steps_and_their_warm_up_follow_the_batch_and_the_length():
    made = command("run {batch_size=32} {steps=1000} {warmup_steps=100} {seed}")
    assert words(made, batch_size=64, epochs=0.5) == ["run", "64", "250", "25", "7"]


@pytest.mark.parametrize(("today", "shortest"), [("10", "1"), ("10.0", "0.625")])
def test_only_a_script_that_was_given_a_fraction_of_an_epoch_gets_one(today, shortest):
    made = command(f"run {{epochs={today}}} {{seed}}")
    assert made.values(made.shortest(made.prototype)) == {"epochs": shortest}


def test_an_empty_choice_leaves_its_word_out():
    made = command("run '{amp=|--amp}' '' {seed}")
    assert words(made) == ["run", "", "7"]
    assert words(made, command_choices=["amp=--amp"]) == ["run", "--amp", "", "7"]


def test_other_braces_stay_text():
    made = command("""run {lr=1} {seed} '{"a": 1}' '${HOME}' {{lr}} {}""")
    assert words(made)[3:] == ['{"a": 1}', "${HOME}", "{lr}", "{}"]


@given(st.text(st.characters(codec="utf-8", exclude_characters="{}\0"), min_size=1))
def test_any_word_comes_back_from_the_winners_line(text):
    made = Command(words=["run", text, "{lr=1}", "{seed=3}"], valid="(.*)")
    assert shlex.split(made.line_for(made.prototype, 0)) == ["run", text, "1", "3"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run {lr=0.1}", "no {seed}"),
        ("run {seed}", "marks nothing"),
        ("run {seed} {batchsize=3}", "Did you mean 'batch_size'"),
        ("run {seed} {lr}", "today's value"),
        ("run {seed} {lr=fast}", "a number above 0"),
        ("run {seed} {batch_size=1.5}", "a whole number"),
        ("run {seed} {lr=1} {lr=2}", "one value"),
        ("run {seed} {epochs=1} {steps=2}", "both epochs and steps"),
    ],
)
def test_a_wrong_mark_is_named(line, message):
    with pytest.raises(InputError, match=message):
        command(line)


@pytest.mark.parametrize(("pattern", "message"), [("acc", "0 groups"), ("(a)(b)", "2 groups"), ("(", "no regular")])
def test_a_pattern_needs_one_group(pattern, message):
    with pytest.raises(InputError, match=message):
        command("run {lr=1} {seed}", pattern)
