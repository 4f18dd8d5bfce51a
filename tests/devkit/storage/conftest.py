import os
import threading
from urllib.parse import parse_qs, unquote

import pytest

import tasnir_a2d2 as ta
from devkit.storage import s3 as client
from tests.tasnir_a2d2.export import outputs


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Tiny synthetic frames and a drive, laid out like Audi's bucket."""
    folder = tmp_path_factory.mktemp("storage") / "a2d2"
    options = {"scale": 0.125, "lidar_density": 0.02}
    ta.synthetic.write_labelled(folder, **options)
    ta.synthetic.write_drive(folder, seconds=0.3, cameras=["front_center", "side_left"], **options)
    (folder / "LICENSE.txt").write_text("A licence.")
    return folder


@pytest.fixture(scope="session")
def files_in():
    return outputs.contents


@pytest.fixture(scope="session")
def contents():
    """All that a dataset gives, in a form that can be compared."""

    def read(sample):
        readers = {
            "image": lambda: sample.image().tobytes(),
            "label": lambda: sample.label().tobytes(),
            "instances": lambda: sample.instances().tobytes(),
            "lidar": lambda: sample.lidar(frame="vehicle").xyz.tobytes(),
            "boxes": lambda: [box.corners.tobytes() for box in sample.boxes()],
            "bus": lambda: sample.timestamp_us and repr(sample.bus()),
        }
        return sample.timestamp_us, {name: readers[name]() for name in sample.modalities}

    return lambda dataset: {sample.key: read(sample) for sample in dataset}


@pytest.fixture(scope="session")
def clean(data, contents):
    return contents(ta.open(data))


class Server:
    """moto's S3 behind a layer that records each request and can spoil its answer."""

    def __init__(self):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends
        from moto.server import create_backend_app

        self._app, self._backend = create_backend_app("s3"), s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._lock = threading.Lock()
        self.reset()

    def reset(self):
        self.listed, self.fetched, self.signed, self.keys_listed = [], [], False, 0
        self.fault = lambda path, start: None

    def put(self, bucket, files, acl="public-read", etag=None):
        from moto.s3.models import get_canned_acl

        if bucket not in self._backend.buckets:
            self._backend.create_bucket(bucket, "us-east-1")
        for key, content in files.items():
            self._backend.put_object(bucket, key, content, etag=etag).set_acl(get_canned_acl(acl))
        return f"s3://{bucket}"

    def __call__(self, environ, start_response):
        from werkzeug.test import run_wsgi_app

        path = unquote(environ["RAW_URI"].partition("?")[0])
        start = int(environ.get("HTTP_RANGE", "bytes=0-")[6:].partition("-")[0])
        with self._lock:  # moto's objects are not safe across threads
            chunks, status, headers = run_wsgi_app(self._app, environ, buffered=True)
            body, fault = b"".join(chunks), self.fault(path, start)
            self._record(environ, path, start, body)
        if fault == "busy":
            start_response("503 Slow Down", [("Content-Length", "0")])
            return [b""]
        start_response(status, list(headers))
        spoilt = {"drop": body[: len(body) // 2], "flip": bytes(len(body))}
        return [spoilt.get(fault, body)]

    def _record(self, environ, path, start, body):
        self.signed |= "HTTP_AUTHORIZATION" in environ or "Signature" in environ["QUERY_STRING"]
        if "list-type" in (query := parse_qs(environ["QUERY_STRING"], keep_blank_values=True)):
            self.listed.append(query["prefix"][0])
            self.keys_listed += body.count(b"<Key>")
        elif environ["REQUEST_METHOD"] == "GET":
            self.fetched.append((path, start))


@pytest.fixture(scope="session")
def server():
    pytest.importorskip("moto.server", reason="needs moto's S3 server, from the dev extra")
    from werkzeug.serving import WSGIRequestHandler, make_server

    quiet = type("Quiet", (WSGIRequestHandler,), {"log": lambda *arguments: None})
    http = make_server("127.0.0.1", 0, app := Server(), threaded=True, request_handler=quiet)
    threading.Thread(target=http.serve_forever, daemon=True).start()
    app.endpoint = f"http://127.0.0.1:{http.server_port}"
    yield app
    http.shutdown()


@pytest.fixture
def s3(server, monkeypatch):
    """Every s3:// URL leads to the local server, and retries do not wait."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(client, "RETRY", client.RETRY.new(backoff_factor=0))
    server.reset()
    return server


@pytest.fixture(scope="session")
def published(data, files_in):
    """The files that the mirror has."""
    wanted = ("camera_lidar", "cams_lidars.json", "LICENSE.txt")
    return {key: content for key, content in files_in(data).items() if key.startswith(wanted)}


@pytest.fixture(scope="session")
def uploaded(server, published):
    return server.put(client.MIRROR, published | {"CHECKSUMS.txt": b"large"})


@pytest.fixture
def mirror(s3, uploaded):
    return uploaded
