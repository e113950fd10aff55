"""A copy on this machine of data in a bucket, for the readers that go through all of it to prepare it."""

import os
import shutil
from pathlib import Path

from rampup.buckets import Listed, address_of, download, in_parallel, objects_at, root_of
from rampup.errors import InputError
from rampup.loader.paths import PathLike
from rampup.loader.table_formats import refuse_tables_in_a_bucket
from rampup.readers.cache import cache_entry
from rampup.wording import memory


def on_disk(place: PathLike) -> str:
    """Gives any other place as it is. The copy lies in the cache, and is made again once an object has changed."""
    if (address := address_of(place)) is None:
        return os.fspath(place)
    objects, above = objects_at(address), len(root_of(address).parts) - 1
    if [each.address for each in objects] != [address]:
        refuse_tables_in_a_bucket(root_of(address), [each.address for each in objects])

    def fill(folder: Path) -> None:
        def copy(each: Listed) -> None:
            if ".." in each.address.parts:
                raise InputError(f"{each.address} has .. in its key, so no file can have its name. Rename it.")
            path = folder.joinpath(*each.address.parts[above:])
            path.parent.mkdir(parents=True, exist_ok=True)
            download(each.address, path)

        if (size := sum(each.size for each in objects)) > shutil.disk_usage(folder).free:
            raise InputError(f"{address} holds {memory(size)}, too much to copy. Set RAMPUP_DATA to a larger disk.")
        list(in_parallel(copy, objects))

    stamps = [(str(each.address), each.size, each.changed_ns) for each in objects]
    return str(cache_entry("copied", stamps, fill).joinpath(*address.parts[above:]))
