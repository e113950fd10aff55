"""What programs may rely on: the names that the user docs show. To bring `surface.txt` up to date, run this file."""

import inspect
import os
import re
import subprocess
import sys
from importlib.metadata import entry_points, version
from pathlib import Path

import pytest
from typer.main import get_command

import rampup
from rampup.bench import file as sweep_file
from rampup.cli.app import app
from rampup.launch.sites import Site, built_in_sites
from rampup.loader.batch import Batch
from rampup.loader.randomness import RowRandom
from rampup.readers.images.images import Images
from rampup.readers.logs.roles import LogOptions
from rampup.readers.sessions.cutting import SessionOptions
from rampup.runs.results import Evaluation, Result
from rampup.tuning.outcome import Outcome

ROOT = Path(__file__).parents[1]
PINNED = Path(__file__).with_name("surface.txt")
IN_THE_REFERENCE = ("rampup ", "rampup.Recipe(")  # The manual lists every flag and recipe key from the code.
HANDED_OUT = {
    Batch: "mask index to",
    RowRandom: "integers random uniform normal shared",
    Images: "classes arrays undecoded",
}
FILES = {
    "benchmarks.yml": sweep_file._Section.__subclasses__() + sweep_file.Template.__subclasses__(),
    "result.json": [Result, Evaluation],
    "scale.json": [Outcome],
}


def commands(command=None, path="rampup"):
    command = command or get_command(app)
    yield path, command
    for name, each in getattr(command, "commands", {}).items():
        if not each.hidden:
            yield from commands(each, f"{path} {name}")


def parameters(name, function, positions=True):
    yield name
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name != "self" and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            shown = "..." if inspect.isfunction(each.default) else repr(each.default)
            default = "" if each.default is each.empty else f"={shown}"
            yield f"{name}({each.name}{default})" + f" at {place}" * (positions and each.kind < each.VAR_POSITIONAL)


def surface():
    for name in rampup.__all__:
        thing, name = getattr(rampup, name), f"rampup.{name}"
        if thing is rampup.Recipe:
            yield from (f"{name}({key}={field.default!r})" for key, field in thing.model_fields.items())
        else:
            yield from [name] if name.endswith("Error") else parameters(name, thing)
        for member, value in [*vars(thing).items()] if inspect.isclass(thing) else ():
            if not member.startswith(("_", "model_")) and member not in getattr(thing, "__annotations__", ()):
                yield from parameters(f"{name}.{member}", value) if inspect.isfunction(value) else [f"{name}.{member}"]
    for kind, members in HANDED_OUT.items():
        for member in members.split():
            name, value = f"{kind.__name__}.{member}", getattr(kind, member, None)
            assert value is not None or member in kind.__annotations__, name
            yield from parameters(name, value) if inspect.isfunction(value) else [name]
    for file, kinds in FILES.items():
        for kind in kinds:
            yield from (f"{file} {kind.__name__} {field.alias or key}" for key, field in kind.model_fields.items())
    for path, command in commands():
        yield path
        yield from (f"{path} {flag}" for each in command.params for flag in each.opts if flag.startswith("-"))
    for entry in sorted(entry_points(group="rampup.workloads")):
        yield from parameters(f"workload {entry.name}", entry.load(), positions=False)
    yield from (f"log option {key}" for options in (LogOptions, SessionOptions) for key in options.model_fields)
    yield from (f"site {name}" for name in built_in_sites())
    yield from (f"site key {key}" for key in Site.model_fields)


def name_in(line):
    """The parameter, flag, key or member that a line of the surface is about."""
    parameter = re.search(r"\((\w+)", line)
    return spelt_alike(parameter[1] if parameter else re.split(r"[ .]", line)[-1])


def spelt_alike(name):
    """The docs show `--top-k` for the flag and for the argument `top_k` alike."""
    return name.lstrip("-").replace("-", "_")


def names_shown(text):
    """The words that Markdown has as code."""
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    return set(map(spelt_alike, re.findall(r"[\w-]+", code)))


def documented():
    manual = "\n".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    examples = "\n".join(f"```{path.read_text()}```" for path in ROOT.glob("examples/*.*") if path.suffix != ".ipynb")
    shown = names_shown(manual) | names_shown(examples)
    return {line for line in surface() if name_in(line) in shown or line.startswith(IN_THE_REFERENCE)}


def broken_unannounced(pinned, now, changelog):
    announced = names_shown(changelog.split("\n## ")[1])
    return {line for line in pinned - now if name_in(line) not in announced}


def test_what_the_docs_have_shown_still_exists_or_has_an_upgrade_step():
    pinned = set(PINNED.read_text().splitlines())
    assert not broken_unannounced(pinned, set(surface()), (ROOT / "CHANGELOG.md").read_text())


def test_what_the_docs_show_is_pinned():
    assert not documented() - set(PINNED.read_text().splitlines()), f"Run {__file__}."


def test_only_the_newest_upgrade_steps_excuse_a_break():
    pinned = {"rampup train --lr", "rampup.Recipe(warmup=0)", "rampup.Loader.set_epoch"}
    changelog = "# Changelog\n## Next\nWrite `--rate` for `--lr`, and warmup.\n## Last\n`set_epoch` is new."
    assert broken_unannounced(pinned, set(), changelog) == {"rampup.Recipe(warmup=0)", "rampup.Loader.set_epoch"}


def test_no_option_of_a_workload_is_hidden_by_a_recipe_key():
    for entry in entry_points(group="rampup.workloads"):
        assert not inspect.signature(entry.load()).parameters.keys() & rampup.Recipe.model_fields, entry.name


def test_the_help_of_every_command_has_an_example_that_parses():
    root = get_command(app)
    for path, command in commands():
        (example,) = re.findall(r"^Example: `(.*)`$", command.epilog or "")
        words = example.split(" -- ")[0].split()
        assert " ".join(words).count(path), path
        known = {flag for _, each in commands() if each.name in words for own in each.params for flag in own.opts}
        assert {word for word in words if word.startswith("--")} <= known, path
    assert root.epilog


@pytest.mark.parametrize(("flag", "answer"), [("--help", "scale"), ("--version", f"rampup {version('rampup')}")])
def test_help_and_version_import_nothing_heavy(flag, answer):
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "rampup", flag], capture_output=True, text=True)
    imported = {line.rpartition("| ")[2].strip() for line in done.stderr.splitlines()}
    assert answer in done.stdout
    assert imported & {"torch", "jax", "numpy", "pyarrow", "pydantic"} == set()


def test_bash_completes_commands_and_flags():
    def completed(line):
        asking = {"_RAMPUP_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        return subprocess.check_output([sys.executable, "-m", "rampup"], env=os.environ | asking, text=True).split()

    assert completed("rampup sc") == ["scale"]
    assert completed("rampup scale --mar") == ["--margin"]


if __name__ == "__main__":
    earlier, now = set(PINNED.read_text().splitlines()), set(surface())
    if broken := broken_unannounced(earlier, now, (ROOT / "CHANGELOG.md").read_text()):
        sys.exit(f"Put these back, or give their upgrade steps in CHANGELOG.md: {sorted(broken)}")
    PINNED.write_text("".join(f"{line}\n" for line in sorted((earlier & now) | documented())))
