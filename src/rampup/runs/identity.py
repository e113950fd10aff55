"""What makes two runs the same work. Everything that reuses earlier work asks `difference`."""

from functools import partial
from pathlib import Path
from typing import Any

from rampup.recipe import Recipe
from rampup.runs.files import Record
from rampup.wording import settings_text

# These change where and how long a run goes on, but not its result, so a resume may change them.
FREE_ON_RESUME = (
    *("devices", "nodes", "strategy", "threads", "workers", "micro_batch_size", "batch_norm"),
    *("resident", "compile_cache", "cuda_graphs", "checkpoint_activations", "shard_tables"),
    *("max_steps", "checkpoint_seconds", "stall_seconds"),
)

_HARMLESS = " (if that cannot change the result, add --same-code)"


class NamedFile(Record):
    """An option that is a path."""

    name: str
    content: str | None = None  # a digest, if it is a file


class Options(Record):
    """A workload's options as typed values, without their secrets."""

    given: dict[str, Any] = {}  # those that differ from their defaults
    defaults: dict[str, Any] = {}  # of the others
    files: dict[str, NamedFile] = {}

    def value(self, name: str) -> Any:
        return self.given.get(name, self.defaults.get(name))


class Identity(Record):
    """No part of it is a path. A part that is None is not known, as in format 1, and is then not compared."""

    modules: dict[str, str] | None = None  # digests of the workload's file, under "", and of its local modules
    functions: str | None = None  # a digest of the code that the workload's members reach
    options: Options | None = None
    shapes: str | None = None  # a digest of the parameters' names and shapes
    data: dict[str, str] | None = None  # by split, a digest of the content
    folders: dict[str, str] | None = None  # digests of files and folders that rows come from, and that may hold more
    configuration: dict[str, str] | None = None  # by name, digests of the configuration files that loading reads
    initial_weights: str | None = None  # a digest, or "" without `init_from`
    recipe: Recipe | None = None
    seed: int | None = None

    # All that format 1 knew
    declared_recipe: Recipe | None = None  # which may misstate a workload's own optimizer
    data_sample: str | None = None
    file_bytes: str | None = None

    def without_recipe(self) -> "Identity":
        """The workload alone, whatever recipe and seed it is trained with."""
        return self.model_copy(update={"recipe": None, "declared_recipe": None, "seed": None})

    def of_model(self) -> "Identity":
        """What trained weights depend on to mean the same."""
        return self.without_recipe().model_copy(update={"options": None, "initial_weights": None})


def difference(earlier: Identity, now: Identity, same_code: bool = False) -> str | None:
    """Says what has changed, or gives None for the same work.

    With `same_code` the user vouches for the code, and for the files of which it is not known what the code reads.
    """
    differs = partial(_differs, earlier, now)
    if options := _changed_options(earlier.options, now.options):
        return options
    if recipe := _changed_recipe(earlier, now):
        return recipe
    if differs("seed"):
        return f"the seed has changed: it had seed={earlier.seed}"
    if differs("initial_weights"):
        return "the weights to start from (--init-from) have changed"
    if differs("data"):
        return f"the data has changed, in {', '.join(_differing(earlier.data or {}, now.data or {}))}"
    if None in (earlier.data, now.data) and differs("data_sample"):
        return "the data has changed"
    if differs("shapes"):
        return "the model's parameters have changed in name or shape"
    return None if same_code else _changed_code(earlier, now)


def _changed_code(earlier: Identity, now: Identity) -> str | None:
    if place := _differing_in_both(earlier.folders, now.folders):
        return f"the data in {place} has changed{_HARMLESS}"
    if file := _changed_file(earlier.options, now.options):
        return f"the file that {file} names has changed{_HARMLESS}"
    if file := _differing_in_both(earlier.configuration, now.configuration):
        return f"the configuration in {file} has changed{_HARMLESS}"
    if earlier.modules is not None and now.modules is not None:
        names = [name or "the workload's file" for name in _differing(earlier.modules, now.modules)]
        return f"the code in {', '.join(names)} has changed{_HARMLESS}" if names else None
    if _differs(earlier, now, "functions") or _differs(earlier, now, "file_bytes"):
        return f"the workload's code has changed{_HARMLESS}"
    return None


def _differs(earlier: Identity, now: Identity, part: str) -> bool:
    """A part that either side does not know counts as the same."""
    then, today = getattr(earlier, part), getattr(now, part)
    return then is not None and today is not None and then != today


def _differing(earlier: dict[str, str], now: dict[str, str]) -> list[str]:
    return [name for name in earlier | now if earlier.get(name) != now.get(name)]


def _differing_in_both(earlier: dict[str, str] | None, now: dict[str, str] | None) -> str | None:
    """A file that only one of them read is a cache or a marker, of which the other had none."""
    return next((name for name, digest in (earlier or {}).items() if (now or {}).get(name, digest) != digest), None)


def _changed_recipe(earlier: Identity, now: Identity) -> str | None:
    then, today = (earlier.recipe, now.recipe) if earlier.recipe else (earlier.declared_recipe, now.declared_recipe)
    if then is None or today is None:
        return None
    had = {key: value for key, value in then.changes_from(today).items() if key not in FREE_ON_RESUME}
    return f"the recipe has changed: it had {settings_text(had)}" if had else None


def _changed_options(earlier: Options | None, now: Options | None) -> str | None:
    if earlier is None or now is None:
        return None
    had = {name: earlier.value(name) for name in earlier.given | now.given if earlier.value(name) != now.value(name)}
    for name in earlier.files.keys() ^ now.files.keys():
        with_file, without = (earlier, now) if name in earlier.files else (now, earlier)
        # The run itself may have made the file. A default has no name.
        if with_file.files[name].name == Path(str(without.given.get(name, ""))).name:
            had.pop(name, None)
        else:
            had[name] = earlier.files[name].name if name in earlier.files else earlier.value(name)
    return f"the options have changed: it had {settings_text(had)}" if had else None


def _changed_file(earlier: Options | None, now: Options | None) -> str | None:
    """A file goes by its content. A folder, or a file that the run itself makes, goes by its name."""
    if earlier is None or now is None:
        return None
    for option, then in earlier.files.items():
        today = now.files.get(option, then)
        same = then.content == today.content if then.content and today.content else then.name == today.name
        if not same:
            return option
    return None
