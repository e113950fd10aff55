import hashlib
import shutil
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from rampup import InputError, RunError
from rampup.api.data import locate
from rampup.readers import fetching, limits
from rampup.readers.published import PUBLISHED, Download, Published
from rampup.report.live import Display

RATINGS = b"1::2::3::4\n"


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A folder that a server on loopback serves."""
    (folder := tmp_path / "mirror").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("RAMPUP_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


@pytest.fixture
def publish(mirror, monkeypatch):
    download = Download("toy.zip", hashlib.md5(RATINGS).hexdigest(), "ratings.dat")
    monkeypatch.setitem(PUBLISHED, "toy", Published("unused", (download,), "terms"))
    (mirror / "toy").mkdir()

    def write(members):
        with zipfile.ZipFile(mirror / "toy" / "toy.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
        return mirror / "toy" / "toy.zip"

    return write


def test_a_download_is_unpacked_inside_the_cache_and_not_repeated(publish, cache):
    archive, calls = publish({"toy/ratings.dat": RATINGS, "../../../escape": b"x"}), []
    for _ in range(2):
        assert fetching.fetch("toy", lambda *call: calls.append(call)) == cache / "toy"
    assert calls == [("toy.zip", archive.stat().st_size, archive.stat().st_size)]
    assert sorted(path for path in cache.parent.rglob("[!.]*") if path.is_file()) == [
        cache / "toy" / "escape",
        cache / "toy" / "ratings.dat",
    ]


@pytest.mark.parametrize("fault", ["published checksum", "is damaged", "not the published file"])
def test_a_bad_download_leaves_nothing(publish, cache, monkeypatch, fault):
    monkeypatch.setattr(limits, "IN_MEMORY_BYTES", 1000)
    archive = publish({"ratings.dat": b"0" * (2000 if fault == "not the published file" else 5)})
    if fault == "is damaged":
        archive.write_bytes(archive.read_bytes()[:50])
    with pytest.raises(RunError, match=fault):
        fetching.fetch("toy", print)
    assert list(cache.iterdir()) == []


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "movies.dat").unlink(),
        lambda folder: (folder / "ratings.dat").write_bytes(RATINGS[:4]),
        lambda folder: (folder / ".sizes.json").write_bytes(b""),
        lambda folder: [path.unlink() for path in folder.iterdir()],
    ],
)
def test_a_half_purged_set_is_fetched_again_around_the_users_own_files(publish, damage):
    publish(members := {"ratings.dat": RATINGS, "movies.dat": b"1::Up"})
    damage(folder := fetching.fetch("toy", print))
    (folder / "notes").write_bytes(b"mine")
    assert locate("toy", Display()) == str(folder)
    assert {path.name: path.read_bytes() for path in folder.glob("[!.]*")} == members | {"notes": b"mine"}
    assert fetching.is_fetched("toy")


def test_offline_it_says_what_to_run_elsewhere():
    with pytest.raises(InputError, match="has a network, run `rampup data fetch ml-1m`"):
        fetching.fetch("ml-1m", print)


@pytest.mark.slow
def test_the_real_files_pass_their_checksums_and_serve_as_data(mirror, real_data, rampup_command):
    shutil.copytree(real_data / "mnist", mirror / "mnist")
    assert len(list(fetching.fetch("mnist", lambda *_: None).glob("[!.]*"))) == 4
    (mirror / "ml-1m").mkdir()
    shutil.copy(real_data / "ml-1m.zip", mirror / "ml-1m")
    done = rampup_command("train", "ncf", "--data", "ml-1m", "--dry-run")
    assert "GroupLens" in done.stderr
    assert "6,040 users, 3,706 items" in done.stdout


def test_a_full_disk_is_not_laid_to_the_network(publish, monkeypatch):
    publish({"ratings.dat": RATINGS + np.random.default_rng(0).bytes(2**16)})
    path_open = Path.open

    def on_full_disk(path, *arguments, **options):
        return path_open(Path("/dev/full") if path.name == "toy.zip" else path, *arguments, **options)

    monkeypatch.setattr(Path, "open", on_full_disk)
    with pytest.raises(RunError, match="No space left on device"):
        fetching.fetch("toy", print)
