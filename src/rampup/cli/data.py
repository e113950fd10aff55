"""`rampup data`: getting, converting and looking at data."""

from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from typer import Argument, Option, Typer

from rampup.cli import options, output
from rampup.errors import InputError
from rampup.readers.published import PUBLISHED
from rampup.wording import memory

app = Typer(
    no_args_is_help=True, help="Get, convert and look at data.", epilog="Example: `rampup data inspect ratings.csv`"
)

Data = Annotated[list[str], Argument(help="Files, folders, quoted patterns or a published name.", show_default=False)]
Set = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="How to read a log: user_column, item_column, session_column, time_column, rating_column, time_format, "
        "header, quote, skip_bad_rows, categorical or continuous. With --sessions also session_gap, min_length, "
        "max_length or keep_repeats.",
    ),
]


@app.command(epilog="Example: `rampup data fetch ml-1m`")
def fetch(
    name: Annotated[str, Argument(help=f"One of {', '.join(PUBLISHED)}.", show_default=False)],
    as_json: options.Json = False,
) -> None:
    """Download a published data set into the cache, which RAMPUP_DATA names."""
    from rampup.api import data

    output.show(data.fetch(name), _show_fetched, as_json)


@app.command(epilog="Example: `rampup data prepare 'clicks/*.csv.gz' --set item_column=sku --out prepared`")
def prepare(
    paths: Data,
    assignments: Set = None,
    sessions: Annotated[bool, Option("--sessions", help="Cut a click log into sessions, one folder a day.")] = False,
    shuffle: Annotated[bool, Option("--shuffle", help="Rewrite any Parquet into small shuffled row groups.")] = False,
    seed: Annotated[int, Option(help="Fixes the order that --shuffle gives.")] = 0,
    out: Annotated[Path | None, Option(help="A new or empty folder. The default is in the cache.")] = None,
    as_json: options.Json = False,
) -> None:
    """Turn a raw interaction log into Parquet with id maps, or into sessions by day."""
    from rampup.api import data

    settings = options.changes(assignments, set())
    if sessions and shuffle:
        raise InputError("--shuffle would mix the days that --sessions keeps apart. Leave one of the two out.")
    if sessions:
        output.show(data.prepare_days(paths, settings, out), _show_days, as_json)
    else:
        output.show(data.prepare(paths, settings, shuffle, seed, out), _show_prepared, as_json)


@app.command(epilog="Example: `rampup data inspect sessions/`")
def inspect(
    paths: Data,
    assignments: Set = None,
    memory_budget: Annotated[str | None, Option(help="The loader's budget, if it is not the usual one.")] = None,
    as_json: options.Json = False,
) -> None:
    """Show what Parquet or a log holds, and warn of layouts that will mix or scale badly."""
    from rampup.api import data

    settings = options.changes(assignments, set())
    output.show(data.inspect(paths, settings, memory_budget), _show_inspected, as_json)


def _show_fetched(console: Console, found: dict[str, Any]) -> None:
    if not found["checksums_verified"]:
        console.print(
            "Its publisher updates this set, so it has no fixed checksum. Only the archive's own were checked."
        )
    console.print(f"It is in {found['path']}. Use it with --data {found['name']}.")


def _show_log(console: Console, found: dict[str, Any]) -> None:
    counts = (f"{found[name]:,} {name}" for name in ("rows", "users", "sessions", "items") if name in found)
    span = f", from {found['first_time']} to {found['last_time']} UTC" if "first_time" in found else ""
    console.print(f"{', '.join(counts)}{span}.", style="bold")
    if "roles" in found:
        roles = "; ".join(f"{role} = {name}" for role, name in found["roles"].items())
        console.print(f"Read {found['raw_files']:,} file(s) as: {roles}.")
        if "time" not in found["roles"]:
            console.print("There is no time column, so the order of the rows stands for time.")
        for reason, count in found["dropped"].items():
            console.print(f"Dropped {count:,} row(s): {reason}.", style="yellow")
        for column, count in found["not_numbers"].items():
            console.print(f"{count:,} value(s) of {column} are not numbers, and became null.", style="yellow")
        for remark in found["remarks"]:
            console.print(f"{remark}.", style="yellow")


def _show_prepared(console: Console, found: dict[str, Any]) -> None:
    _show_log(console, found)
    console.print(f"The {'shuffled' if found['shuffled'] else 'prepared'} data is in {output.near(found['path'])}.")


def _show_days(console: Console, found: dict[str, Any]) -> None:
    _show_log(console, found["log"])
    for reason, count in found["filtered"].items():
        console.print(f"Left out {count:,} click(s): {reason}.")
    console.print(
        "{sessions:,} sessions by {cut_by}, with {clicks:,} clicks on {days:,} day(s).".format(**found), style="bold"
    )
    console.print(f"They are in {output.near(found['path'])}. Use that as --data for `rampup train sessions`.")


def _show_inspected(console: Console, found: dict[str, Any]) -> None:
    _show_log(console, found)
    table = output.table("column", "type", "nulls", "list length (mean)")
    for column in found["columns"]:
        lengths = "{min} to {max} ({mean:.1f})".format(**column["lengths"]) if "lengths" in column else ""
        table.add_row(column["name"], column["type"], f"{column['nulls']:,}", lengths)
    console.print(table)
    groups = "{count:,} row group(s) of {min:,} to {max:,} rows".format(**found["row_groups"])
    console.print(f"{found['files']:,} Parquet file(s), {groups}, about {memory(found['decoded_bytes'])} decoded.")
    if found["sorted_by"]:
        console.print(f"Sorted by {', '.join(found['sorted_by'])}.")
    lanes = found["lanes"]
    reading = f"streams it in {lanes} lane(s)" if lanes else "holds it in memory and shuffles it fully"
    console.print(f"The loader {reading}.")
    for warning in found["warnings"]:
        console.print(f"Warning: {warning}", style="yellow")
