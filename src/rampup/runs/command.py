"""A user's command as something to tune: the recipe that its marks stand for, and its words for any other recipe."""

import re
from pathlib import Path

from rampup.errors import InputError
from rampup.recipe import Recipe
from rampup.runs.files import Record
from rampup.runs.marks import BARE, filled, is_choice, marks_in, require_sound
from rampup.secrets import shell_line
from rampup.wording import setting

# Both are guesses. A command does not say how many rows it has, and the search needs a rough count of its steps.
_USUAL_STEPS = 4000
_SHORTEST_SHARE = 1 / 16  # of the prototype's length, for a run that is only timed


class Command(Record):
    words: list[str]  # with their marks, and their secrets hidden
    valid: str  # a pattern, as is the next
    test: str | None = None
    lower_is_better: bool = False
    timeout_seconds: float | None = None  # of each run
    budget_seconds: float | None = None  # of everything

    def require_sound(self) -> None:
        require_sound(self.marks)
        for flag, pattern in (("--valid", self.valid), ("--test", self.test)):
            if pattern is not None:
                _require_one_group(flag, pattern)

    @property
    def marks(self) -> dict[str, str]:
        return marks_in(self.words)

    @property
    def name(self) -> str:
        """Of its script, or else of its program."""
        scripts = [word for word in self.words if re.fullmatch(r"[^-{][^{]*\.(py|sh|jl|R)", word)]
        return re.sub(r"[^\w-]+", "-", Path((scripts or self.words)[0]).stem)

    @property
    def numbers(self) -> dict[str, float]:
        """Today's values."""
        return {name: float(text) for name, text in self.marks.items() if name not in BARE and not is_choice(text)}

    @property
    def choices(self) -> dict[str, list[str]]:
        """The first of each is today's."""
        return {name: text.split("|") for name, text in self.marks.items() if name not in BARE and is_choice(text)}

    @property
    def prototype(self) -> Recipe:
        """A length in steps counts as one epoch. A key without a mark keeps its default, which no word gets."""
        given = {key: value for key, value in self.numbers.items() if key not in ("steps", "warmup_steps")}
        return Recipe(optimizer="own", **given)

    @property
    def rows(self) -> int:
        """Of an epoch. Unless the steps are marked, this is a guess."""
        prototype = self.prototype
        return max(1, round(self.numbers.get("steps", _USUAL_STEPS) * prototype.batch_size / prototype.epochs))

    @property
    def has_length(self) -> bool:
        return not self.numbers.keys().isdisjoint({"epochs", "steps"})

    @property
    def takes_whole_epochs(self) -> bool:
        """A script that is given `10` may not take `2.5`. One that is given `10.0` does."""
        return "epochs" in self.numbers and self.marks["epochs"].isdecimal()

    def shortest(self, recipe: Recipe) -> Recipe:
        epochs = self.prototype.epochs * (_SHORTEST_SHARE if self.has_length else 1)
        return recipe.replace(epochs=max(1, round(epochs)) if self.takes_whole_epochs else epochs, max_steps=None)

    def values(self, recipe: Recipe) -> dict[str, str]:
        """Gives each mark's text under a recipe. The warm-up keeps its share of the run."""
        today, prototype = self.numbers, self.prototype
        steps_ratio = recipe.epochs / prototype.epochs * prototype.batch_size / recipe.batch_size
        numbers = {
            "lr": recipe.lr,
            "batch_size": recipe.batch_size,
            "epochs": round(recipe.epochs) if self.takes_whole_epochs else recipe.epochs,
            "steps": max(1, round(today.get("steps", 0) * steps_ratio)),
            "warmup_steps": max(1, round(today["warmup_steps"] * steps_ratio)) if today.get("warmup_steps") else 0,
            "weight_decay": recipe.weight_decay,
        }
        values = {name: self.marks[name] if numbers[name] == today[name] else setting(numbers[name]) for name in today}
        values |= {name: options[0] for name, options in self.choices.items()}
        return values | dict(each.split("=", 1) for each in recipe.command_choices)

    def words_for(self, recipe: Recipe, seed: int, out: Path) -> list[str]:
        return filled(self.words, self.values(recipe) | {"seed": str(seed), "out": str(out)})

    def line_for(self, recipe: Recipe, seed: int) -> str:
        """Gives a line for a shell, with today's seed if the mark has one."""
        return shell_line(self.words_for(recipe, int(self.marks["seed"] or seed), Path(self.marks.get("out") or "out")))

    def label(self, recipe: Recipe) -> str:
        return " ".join(f"{name}={text}" for name, text in self.values(recipe).items())


def _require_one_group(flag: str, pattern: str) -> None:
    try:
        groups = re.compile(pattern).groups
    except re.error as error:
        raise InputError(f"{flag} {pattern!r} is no regular expression: {error}. Correct it.") from None
    if groups != 1:
        raise InputError(
            f"{flag} {pattern!r} has {groups} groups. Put one pair of parentheses around the score, as in "
            r"'accuracy: (\S+)', and write any other as (?:...)."
        )
