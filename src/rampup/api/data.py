"""`data fetch`, `data prepare` and `data inspect`. Each returns what it has to say as a dict."""

import glob
import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from rampup.buckets import address_of
from rampup.disk import expanded
from rampup.errors import InputError
from rampup.loader.parquet.files import ParquetFiles, is_parquet
from rampup.loader.sources import MEMORY_BUDGET, byte_size
from rampup.readers import fetching
from rampup.readers.cache import SEAL, cache_entry, cached, content_digest, making_folder
from rampup.readers.copies import on_disk
from rampup.readers.inspection import describe_files
from rampup.readers.logs.prepared import Manifest, Prepared
from rampup.readers.logs.preparing import prepare as prepare_log
from rampup.readers.logs.roles import LogOptions, roles_named
from rampup.readers.options import options_of, require_known
from rampup.readers.published import PUBLISHED
from rampup.readers.sessions.cutting import MANIFEST, SessionOptions, Sessions, prepare_sessions
from rampup.readers.sessions.days import holds_days
from rampup.readers.shuffling import write_shuffled
from rampup.readers.tables.files import PREPARED, find_entries, require_one_split
from rampup.readers.tables.table import REVISION
from rampup.report.live import Display

_WHOLE = ".rampup-whole"  # what is made inside an existing --out
_MOVING = f"{_WHOLE}.json"  # lists its files while they move up


def locate(data: str | Path, display: Display) -> str:
    """The absolute form of a path or a pattern; or the folder of a published data set, fetched if need be."""
    if address := address_of(data):
        return str(address)
    path = expanded(data)
    if str(data) and (path.exists() or next(glob.iglob(str(path), recursive=True), None)):  # noqa: PTH207
        return str(path.absolute())
    if str(data) in PUBLISHED:
        return str(cached(str(data)) if fetching.is_fetched(str(data)) else fetch(str(data), display)["path"])
    raise InputError(
        f"The data {str(data)!r} does not exist (looked from {Path.cwd()}). Check the path, or name a published data "
        f"set: {', '.join(PUBLISHED)}."
    )


def fetch(name: str, display: Display | None = None) -> dict[str, Any]:
    display = display or Display()
    if name in PUBLISHED:
        display.say(PUBLISHED[name].terms)
    with display.downloading() as progress:
        folder = fetching.fetch(name, progress)
    checked = all(download.md5 for download in PUBLISHED[name].downloads)
    return {"name": name, "path": str(folder), "terms": PUBLISHED[name].terms, "checksums_verified": checked}


def prepare(
    data: Sequence[str], settings: Mapping[str, Any], shuffle: bool, seed: int, out: Path | None
) -> dict[str, Any]:
    """With `shuffle`, Parquet is rewritten with all its columns, unless a setting says that it is a log."""
    display = Display()
    places, options = [on_disk(locate(each, display)) for each in data], _options(settings)
    out = _free(out)
    with display.working("Preparing"):
        log = None if shuffle and not settings and _is_plain_parquet(places) else prepare_log(places, options)
        if not log:
            require_one_split(find_entries(places), places)
        files = ParquetFiles([log.path] if log else places)

        def fill(folder: Path) -> None:
            for path in log.path.glob("_*" if shuffle else "[!.]*") if log else ():
                shutil.copyfile(path, folder / path.name)
            if shuffle:
                write_shuffled(files, folder, folder.parent, seed)

        if out:
            folder = _make_out(out, fill)
        else:
            folder = log.path if log and not shuffle else cache_entry("shuffled", (_content(files, log), seed), fill)
    return {**_about(log), "rows": files.rows, "shuffled": shuffle, "path": str(folder)}


def prepare_days(data: Sequence[str], settings: Mapping[str, Any], out: Path | None) -> dict[str, Any]:
    require_known(settings, LogOptions, SessionOptions)
    display = Display()
    places, out = [on_disk(locate(each, display)) for each in data], _free(out)
    if holds_days(Path(places[0])):
        raise InputError(f"{data[0]} is in sessions by day already. Use it as --data.")
    with display.working("Preparing"):
        folder = prepare_sessions(places, options_of(LogOptions, settings), options_of(SessionOptions, settings))
        if out:
            _make_out(out, partial(shutil.copytree, folder, ignore=shutil.ignore_patterns(SEAL), dirs_exist_ok=True))
    about = Sessions.read(folder / MANIFEST)
    return about.model_dump(exclude={"format"}) | {"log": _described(about.log), "path": str(out or folder)}


def inspect(data: Sequence[str], settings: Mapping[str, Any], budget: str | None) -> dict[str, Any]:
    """A raw log is described as it is once prepared. Parquet is described as it lies, and as a log if it is one."""
    display, budget_bytes = Display(), byte_size(budget or MEMORY_BUDGET)
    places, options = [on_disk(locate(each, display)) for each in data], _options(settings)
    with display.working("Reading"):
        if not _is_plain_parquet(places):
            log = prepare_log(places, options)
            return _about(log) | describe_files(ParquetFiles([log.path]), budget_bytes)
        files = ParquetFiles(places)
        found = describe_files(files, budget_bytes)
        single = [column["name"] for column in found["columns"] if "list<" not in column["type"]]
        try:
            is_log = settings or roles_named(single, options) > 1
            return _about(prepare_log(places, options) if is_log else None) | found
        except InputError as error:
            if settings:
                raise
            return found | {"warnings": [*found["warnings"], f"It cannot be read as an interaction log. {error}"]}


def _free(out: Path | None) -> Path | None:
    """Takes back what a killed command had put into `out`, which must then be empty."""
    if out is None or not (out := expanded(out).absolute()).exists():
        return out
    with suppress(OSError, ValueError):
        for name in [*json.loads((out / _MOVING).read_text()), _MOVING]:
            shutil.rmtree(out / name) if (out / name).is_dir() else (out / name).unlink(missing_ok=True)
    if not out.is_dir() or any(_WHOLE not in path.name for path in out.iterdir()):
        raise InputError(f"{out} exists and is not an empty folder. Choose another --out.")
    return out


def _make_out(out: Path, fill: Callable[[Path], object]) -> Path:
    """An empty folder may be a link, a mount point or the current one, so it is filled and not replaced."""
    target = out / _WHOLE if out.exists() else out
    with making_folder(target, is_whole=lambda path: path == out and path.exists()) as folder:
        if folder:
            fill(folder)
    if target != out:
        names = sorted((path.name for path in target.iterdir()), key=lambda name: name in (PREPARED, MANIFEST))
        (out / _MOVING).write_text(json.dumps(names))
        for name in names:
            (target / name).rename(out / name)
        target.rmdir()
        (out / _MOVING).unlink()
    return out


def _options(settings: Mapping[str, Any]) -> LogOptions:
    if cutting := sorted(settings.keys() & SessionOptions.model_fields.keys()):
        raise InputError(f"{cutting[0]} applies when a log is cut into sessions. Use `data prepare --sessions`.")
    require_known(settings, LogOptions)
    return options_of(LogOptions, settings)


def _is_plain_parquet(places: Sequence[str]) -> bool:
    """Whether it is Parquet that the loader reads in place, and not a log that is raw or prepared."""
    if Prepared(Path(places[0])).manifest.is_file():
        return False
    entries = find_entries(places)
    others = [entry for entry in entries if entry.member or not is_parquet(entry.found.path)]
    return len(others) < len(entries) and all(entry.name.endswith((".json", ".txt")) for entry in others)  # notes


def _content(files: ParquetFiles, log: Prepared | None) -> object:
    beside = sorted(content_digest(path) for path in log.path.glob("_*")) if log else []
    return REVISION, [(content_digest(file.path), repr(file.partition)) for file in files.files], beside


def _about(log: Prepared | None) -> dict[str, Any]:
    return _described(Manifest.read(log.manifest)) if log else {}


def _described(manifest: Manifest) -> dict[str, Any]:
    about = manifest.model_dump(mode="json", exclude_none=True, exclude={"format"})
    return {"roles": about.pop("columns"), "raw_files": about.pop("files"), **about}
