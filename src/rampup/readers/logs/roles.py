"""Which column of a log is which."""

import re
from collections.abc import Sequence

from rampup.errors import InputError, unknown
from rampup.readers.entries import Entry
from rampup.readers.options import TableOptions
from rampup.readers.tables.raw import Column, Head, Kind

Roles = dict[str, tuple[int, ...]]  # by role, the places of its columns. Only a time can have several.

IDS = ("user", "session", "item")

# In lower case and without punctuation. A later pattern counts only if no earlier one matches.
_USUAL_NAMES = {
    "user": ("(user|customer|visitor|client|reviewer|member)(id|idx|no)?|uid",),
    "session": ("(user)?session(id|idx|key)?|sid",),
    "item": ("(item|movie|product|article|track|song|book|video|business)(id|idx|no)?|iid|sku|stockcode|asin|isbn",),
    "time": (
        "timestamp(s|ms)?|ts|datetime|(event|unix|unixreview)time(stamp)?",
        "time|createdat",
        "(event|invoice)?date",
    ),
    "rating": ("rating", "overall|stars"),
}
USUAL_FEATURES = {"categorical": "category(id|code)?|brand", "continuous": "price"}
_KINDS: dict[str, Kind] = {
    "time": "time",
    "rating": "number or word",
    "continuous": "number or word",
    "categorical": "category",
}
_RATING = re.compile(r"\s*(\d|10)([.,]\d+)?\s*")


class LogOptions(TableOptions):
    """A column is given by its name, or by its number from 1. "none" says that the log has no such column."""

    user_column: str | None = None
    session_column: str | None = None
    item_column: str | None = None
    rating_column: str | None = None
    categorical: str | None = None  # side features, as in "brand,colour", or "auto" for the usual ones
    continuous: str | None = None
    pool_splits: bool = False  # Files that are named for validation or test are part of the log.

    def column(self, role: str) -> str | None:
        given: str | None = getattr(self, f"{role}_column")
        return given

    def features(self, kind: str) -> list[str] | None:
        """The names that are given for a kind of side feature, or None if it is left to be found."""
        text = getattr(self, kind)
        return (
            None
            if text in (None, "auto")
            else [each.strip() for each in text.split(",") if each.strip() not in ("", "none")]
        )


def _plain(name: str) -> str:
    return re.sub(r":(token|float)$|[\W_]", "", name.strip().casefold())  # RecBole writes "user_id:token".


def names_user(name: str, options: LogOptions) -> bool:
    given = _plain(options.user_column or "0")
    return bool(re.fullmatch(_USUAL_NAMES["user"][0], _plain(name))) or (
        _plain(name) == given and not given.isdecimal()
    )


def roles_named(names: Sequence[str], options: LogOptions) -> int:
    """How many roles a line names, which tells a header from a title and from data."""
    plain = set(map(_plain, names))
    given = {role: _plain(options.column(role) or "0") for role in _USUAL_NAMES}
    return sum(
        (given[role] in plain and not given[role].isdecimal())
        or any(re.fullmatch("|".join(usual), each) for each in plain)
        for role, usual in _USUAL_NAMES.items()
    )


def log_columns(head: Head, options: LogOptions) -> dict[str, Column]:
    where = str(head.entry)
    if not head.has_header:
        options = _with_known_layout(head, options)
        where += f" has no header with known names, and starts with {' '.join(head.rows[0])[:60]!r}"
    roles = _assign_roles(head.names, options, where)
    return {role: Column(_KINDS.get(role.partition("_")[0], "id"), places) for role, places in roles.items()}


def is_yoochoose(entry: Entry) -> bool:
    return entry.name.startswith("yoochoose-clicks")


def _with_known_layout(head: Head, options: LogOptions) -> LogOptions:
    """Four columns of which the third holds ratings are in MovieLens's order, unless an option says otherwise."""
    order: tuple[str, ...] = ()
    shaped = [fields for fields in head.rows if len(fields) >= 4 and not any(map(str.strip, fields[4:]))]
    if is_yoochoose(head.entry):
        order = ("session", "time", "item")
    elif sum(bool(_RATING.fullmatch(fields[2])) for fields in shaped) > 0.9 * len(head.rows):
        order = ("user", "item", "rating", "time")
    layout = {f"{role}_column": str(place + 1) for place, role in enumerate(order)}
    if is_yoochoose(head.entry) and options.categorical == "auto" and shaped:
        layout["categorical"] = "4"
    given = options.model_dump(exclude_defaults=True)
    agrees = all(layout.get(name) == value for name, value in given.items() if name.endswith("_column"))
    return options.model_copy(update=layout) if agrees else options


def _assign_roles(names: Sequence[str], options: LogOptions, where: str) -> Roles:
    """Raises `InputError` wherever more than one reading is possible."""
    given = {role: text for role in _USUAL_NAMES if (text := options.column(role))}
    roles = {role: given_places(role, text, names, where) for role, text in given.items() if text.lower() != "none"}
    if len({place for places in roles.values() for place in places}) < sum(map(len, roles.values())):
        raise InputError(f"{where}: one column is given for two roles. Correct the _column options.")
    for role in [role for role in _USUAL_NAMES if role not in given]:
        if places := usual_places(role, names, roles, where):
            roles[role] = places
    lacking = {
        "item": "item" not in roles,
        "user": "user" not in roles and "session" not in roles,
        "time": "time" not in roles and "time" not in given and bool(_free(names, roles)),
    }
    for role in filter(lacking.get, lacking):
        others = {"user": ", or session_column=NAME", "time": ", or time_column=none if the rows are in order of time"}
        raise InputError(
            f"{where}: which column is the {role}? The columns are {', '.join(map(repr, names))}. Say it with "
            f"--set {role}_column=NAME{others.get(role, '')}. A column's number, from 1, also serves as its name."
        )
    return {role: roles[role] for role in _USUAL_NAMES if role in roles} | _features(names, roles, options, where)


def is_feature(role: str) -> bool:
    return role.startswith(tuple(USUAL_FEATURES))


def _features(names: Sequence[str], roles: Roles, options: LogOptions, where: str) -> Roles:
    """Their roles are named as in `categorical_brand`, in a form that is safe in SQL and as a file's name."""
    found: Roles = {}
    for kind in ("continuous", "categorical") if options.categorical == "auto" else USUAL_FEATURES:
        places = [given_places(kind, text, names, where)[0] for text in options.features(kind) or ()]
        if getattr(options, kind) == "auto":
            free = _free(names, roles | found).items()
            places = [place for place, name in free if re.fullmatch(USUAL_FEATURES[kind], name)]
        for place in places:
            role = f"{kind}_{re.sub(r'[^a-z0-9]+', '_', names[place].lower()).strip('_') or place + 1}"
            found[role if found.get(role, (place,)) == (place,) else f"{role}_{place + 1}"] = (place,)
    return found


def _free(names: Sequence[str], roles: Roles) -> dict[int, str]:
    taken = {place for places in roles.values() for place in places}
    return {place: _plain(name) for place, name in enumerate(names) if place not in taken and _plain(name)}


def usual_places(role: str, names: Sequence[str], taken: Roles, where: str) -> tuple[int, ...]:
    free = _free(names, taken)
    places = {name: place for place, name in free.items()}
    for number, pattern in enumerate(_USUAL_NAMES[role]):
        if role == "time" and number == 1 and {"date", "time"} <= places.keys():
            return places["date"], places["time"]
        matching = [place for place, name in free.items() if re.fullmatch(pattern, name)]
        if len(matching) > 1:
            both = " or ".join(f"{names[place]!r} (number {place + 1})" for place in matching)
            raise InputError(f"{where}: the {role} could be column {both}. Choose with --set {role}_column=NAME.")
        if matching:
            return (matching[0],)
    if role == "time" and {"year", "month", "day"} <= places.keys():
        return places["year"], places["month"], places["day"]
    return ()


def given_places(role: str, text: str, names: Sequence[str], where: str) -> tuple[int, ...]:
    if text.strip().isdecimal() and 1 <= int(text) <= len(names):
        return (int(text) - 1,)
    for same in (str.strip, _plain):
        matching = [place for place, name in enumerate(names) if same(name) == same(text)]
        if len(matching) > 1:
            raise InputError(f"{where} has several columns named {text!r}. Give {role}_column as a number from 1.")
        if matching:
            return (matching[0],)
    if role == "time" and 1 <= text.count(",") <= 2:
        return tuple(given_places(role, part, names, where)[0] for part in text.split(","))
    raise InputError(f"{where}: {unknown(f'{role} column', text, names)}")
