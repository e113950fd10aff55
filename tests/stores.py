"""Object stores on this machine, each on a free port of the loopback: moto's S3, and a small stand-in for Google's.

python tests/stores.py s3|gs
"""

import json
import logging
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.request import Request, urlopen

SECRET = "test-secret-3f9a1c77"
DENIED = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
BUSY = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"


class Store:
    def __init__(self, process):
        self.process, self.url = process, f"http://127.0.0.1:{int(process.stdout.readline())}"
        # No look-up of credentials, of a region or of the machine's role leaves this server.
        self.variables = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ENDPOINT_URL_S3": self.url,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "2",
            "STORAGE_EMULATOR_HOST": self.url,
        }

    def order(self, **orders):
        """`put` copies a folder of this machine to `at`; `delay` is in seconds; `busy` fails so many reads once."""
        urlopen(Request(f"{self.url}/_orders", json.dumps(orders).encode(), {"Content-Type": "application/json"}))

    def put(self, folder, at):
        self.order(put=str(folder), at=at)


@contextmanager
def serving(kind):
    with subprocess.Popen([sys.executable, __file__, kind], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Store(process)
        finally:
            process.kill()


def _s3():
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.s3.models import s3_backends
    from moto.server import create_backend_app

    backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
    backend.create_bucket("bucket", "us-east-1")
    return create_backend_app("s3"), lambda key, content: backend.put_object("bucket", key, content)


def _gs():
    """It lists, describes and reads, which is all that the loader asks."""
    from werkzeug.wrappers import Request, Response

    objects = {}

    def about(key):
        generation, content = objects[key]
        times = dict.fromkeys(("updated", "timeCreated"), "2020-01-01T00:00:00Z")
        return {"name": key, "bucket": "bucket", "size": str(len(content)), "generation": str(generation), **times}

    def answer(body, status=200):
        return Response(json.dumps(body), status, mimetype="application/json")

    @Request.application
    def app(request):
        _, _, place = request.path.partition("/b/")
        bucket, listed, key = place.partition("/o")
        if bucket != "bucket" or (key and key[1:] not in objects):
            return answer({"error": {"code": 404, "message": "Not found"}}, 404)
        if not listed:
            return answer({"name": bucket})
        if not key:
            return answer(
                {"items": [about(each) for each in objects if each.startswith(request.args.get("prefix", ""))]}
            )
        if request.args.get("alt") != "media":
            return answer(about(key[1:]))
        content = objects[key[1:]][1]
        return Response(content).make_conditional(request, accept_ranges=True, complete_length=len(content))

    return app, lambda key, content: objects.update({key: (time.time_ns(), content)})


def _serve(kind):
    from pathlib import Path

    from werkzeug.serving import make_server
    from werkzeug.wrappers import Request, Response

    (app, put), state = _s3() if kind == "s3" else _gs(), {"delay": 0, "busy": 0}

    def with_faults(environ, start):
        request = Request(environ)
        if request.path == "/_orders":
            state.update(request.json)
            if folder := state.pop("put", None):
                for path in filter(Path.is_file, Path(folder).rglob("*")):
                    put(f"{state['at']}/{path.relative_to(folder)}", path.read_bytes())
            return Response()(environ, start)
        time.sleep(state["delay"])
        if "denied" in request.path:
            return Response(DENIED, 403)(environ, start)
        if state["busy"] and request.range:
            state["busy"] -= 1
            return Response(BUSY, 503)(environ, start)
        return app(environ, start)

    logging.disable(logging.INFO)
    server = make_server("127.0.0.1", 0, with_faults, threaded=True)
    print(server.port, flush=True)
    server.serve_forever()


if __name__ == "__main__":
    _serve(sys.argv[1])
