"""What `horovodrun` would do for a script: provide gloo's rendezvous, or start it through MPI."""

import hashlib
import os
import shutil
import subprocess
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from rampup.errors import InputError, RunError
from rampup.launch.imports import is_imported

_MOST_BYTES = 2**22  # A guess, far above the socket addresses that gloo stores.
_REQUEST_SECONDS = 3  # As in Horovod's own server.


def uses_horovod(command: Sequence[str]) -> bool:
    """Whether the command's code imports Horovod, or the user has chosen a controller for it."""
    return "HOROVOD_CONTROLLER" in os.environ or is_imported("horovod", command)


def lacks_gloo(python: str) -> bool:
    """Whether that interpreter has a Horovod that was built without gloo, as conda-forge's is."""
    if not Path(python).name.startswith("python"):
        return False
    asking = "from horovod.common.util import gloo_built; print(gloo_built())"
    return subprocess.run([python, "-c", asking], capture_output=True).stdout.split()[-1:] == [b"False"]


def mpiexec_for(python: str) -> str:
    """The one that was installed with that interpreter, if there is one."""
    found = shutil.which("mpiexec", path=Path(shutil.which(python) or python).parent) or shutil.which("mpiexec")
    if not found:
        raise InputError("This Horovod was built without gloo, and mpiexec is not on the PATH. Load its MPI.")
    return found


def digest_of(key: str) -> str:
    """What the server knows of a key. It may be written down, since the key cannot be found from it."""
    return hashlib.sha256(key.encode()).hexdigest()


def rendezvous_variables(host: str, port: int, key: str) -> dict[str, str]:
    """Horovod's client sends no credentials, but asks for `http://ADDR:PORT/scope/name`. So the key rides in ADDR."""
    return {"HOROVOD_GLOO_RENDEZVOUS_ADDR": f"{host}:{port}/{key}/", "HOROVOD_GLOO_RENDEZVOUS_PORT": str(port)}


@contextmanager
def rendezvous_server(host: str, port: int, digests: Collection[str]) -> Iterator[None]:
    """The key-value store over HTTP through which gloo's ranks find each other. It serves the keys with `digests`."""
    values: dict[str, bytes] = {}

    class Handler(BaseHTTPRequestHandler):
        timeout = _REQUEST_SECONDS

        def parse_request(self) -> bool:
            if not super().parse_request():
                return False
            key, _, self.path = self.path.removeprefix("/").partition("/")
            if digest_of(key) not in digests:
                self.send_error(HTTPStatus.FORBIDDEN)
                return False
            return True

        def log_message(self, format: str, *args: object) -> None:
            """Logs nothing, since a request's line has the key."""

        def do_PUT(self) -> None:
            length = self.headers.get("Content-Length", "")
            fits = length.isdecimal() and int(length) <= _MOST_BYTES
            if fits:
                values[self.path] = self.rfile.read(int(length))
            self._answer(b"" if fits else None)

        def do_GET(self) -> None:
            self._answer(values.get(self.path))

        def do_DELETE(self) -> None:
            self._answer(b"")

        def _answer(self, body: bytes | None) -> None:
            self.send_response_only(HTTPStatus.NOT_FOUND if body is None else HTTPStatus.OK)
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            self.wfile.write(body or b"")

    try:
        server = ThreadingHTTPServer((host, port), Handler)
    except OSError as error:
        raise RunError(f"Horovod's rendezvous cannot use {host}:{port}: {error.strerror}. Start again.") from None
    with server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
