"""What is said of a trainer's feature that rampup's loop would not honour."""

from rampup.errors import InputError

TO_THE_COMMAND = "Or tune the script as it is: `rampup scale --valid PATTERN -- python train.py ...`."


def cannot_honour(what: str, fix: str = "Leave it out.") -> InputError:
    return InputError(f"rampup's loop cannot honour {what}, and would train something else. {fix} {TO_THE_COMMAND}")


def overridden(thing: object, base: type) -> list[str]:
    """Lists the methods of `base` that the thing's own classes replace."""
    own_classes = [kind for kind in type(thing).__mro__ if kind not in base.__mro__]
    names = {name for owner in (thing, *own_classes) for name in getattr(owner, "__dict__", ())}
    return sorted(name for name in names if callable(getattr(base, name, None)) and not name.startswith("__"))
