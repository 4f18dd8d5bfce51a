"""A local S3 server, and a small copy of Audi's bucket. tests/conftest.py loads these fixtures."""

import hashlib
import hmac
import re
import threading
from urllib.parse import parse_qs, parse_qsl, quote, unquote, urlsplit

import pytest

import tasnir_a2d2 as ta
from devkit.storage import s3 as client
from tests.tasnir_a2d2.export import outputs


class Server:
    """moto's S3 behind a layer that records requests, verifies signatures and can spoil answers."""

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
        self.users = {}  # the secret and the session token of each access key
        self.allows = lambda user, action, path: True  # files must also pass their ACL
        self.region = "us-east-1"
        self.intercept = lambda environ: None  # may change the request, or give an answer
        self.asked = []  # the access key of each request, or None if it is anonymous

    def put(self, bucket, files, acl="public-read", etag=None):
        from moto.s3.models import get_canned_acl

        if bucket not in self._backend.buckets:
            self._backend.create_bucket(bucket, "us-east-1")
        for key, content in files.items():
            self._backend.put_object(bucket, key, content, etag=etag).set_acl(get_canned_acl(acl))
        return f"s3://{bucket}"

    def __call__(self, environ, start_response):
        from werkzeug.test import run_wsgi_app

        self.signed |= "HTTP_AUTHORIZATION" in environ or "Signature" in environ["QUERY_STRING"]
        environ["signed_path"] = urlsplit(environ["RAW_URI"]).path
        answer = self.intercept(environ)
        path = unquote(environ["RAW_URI"].partition("?")[0])
        if answer := answer or self._refusal(environ, path):
            start_response(*answer[:2])
            return [answer[2].encode()]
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

    def _refusal(self, environ, path):
        pattern = r"AWS4-HMAC-SHA256 Credential=(\w+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)"
        signed = re.fullmatch(pattern, environ.get("HTTP_AUTHORIZATION", ""))
        user, scope, names, signature = signed.groups() if signed else [None] * 4
        self.asked.append(user)
        secret, token = self.users.get(user, (None, None))
        sent_token = environ.get("HTTP_X_AMZ_SECURITY_TOKEN")
        query = dict(parse_qsl(environ["QUERY_STRING"], keep_blank_values=True))
        action = ("list", query["prefix"]) if "list-type" in query else ("read", path)

        def error(status, code, more=""):  # S3's errors do quote the token
            return (
                status,
                [],
                f"<Error><Code>{code}</Code><Token>{sent_token}</Token>{more}</Error>",
            )

        if "HTTP_AUTHORIZATION" in environ:
            if secret is None:
                return error("403 Forbidden", "InvalidAccessKeyId")
            if sent_token != token:
                return error("400 Bad Request", "ExpiredToken")
            if scope.split("/")[1:] != [self.region, "s3", "aws4_request"]:
                region = f"<Region>{self.region}</Region>"
                return error("400 Bad Request", "AuthorizationHeaderMalformed", region)
            if signature != _signature(environ, secret, scope, names):
                return error("403 Forbidden", "SignatureDoesNotMatch")
        return None if self.allows(user, *action) else error("403 Forbidden", "AccessDenied")

    def _record(self, environ, path, start, body):
        if "list-type" in (query := parse_qs(environ["QUERY_STRING"], keep_blank_values=True)):
            self.listed.append(query["prefix"][0])
            self.keys_listed += body.count(b"<Key>")
        elif environ["REQUEST_METHOD"] == "GET":
            self.fetched.append((path, start))


def _signature(environ, secret, scope, names):
    """Signature Version 4 from its specification. moto's own check would use botocore, as we do."""
    path = quote(unquote(environ["signed_path"]))
    pairs = parse_qsl(environ["QUERY_STRING"], keep_blank_values=True)
    query = "&".join(f"{quote(k, safe='')}={quote(v, safe='')}" for k, v in sorted(pairs))
    headers = [f"{n}:{environ['HTTP_' + n.upper().replace('-', '_')]}" for n in names.split(";")]
    payload = environ["HTTP_X_AMZ_CONTENT_SHA256"]
    request = "\n".join([environ["REQUEST_METHOD"], path, query, *headers, "", names, payload])
    digest = hashlib.sha256(request.encode()).hexdigest()
    text = "\n".join(["AWS4-HMAC-SHA256", environ["HTTP_X_AMZ_DATE"], scope, digest])
    key = f"AWS4{secret}".encode()
    for part in *scope.split("/"), text:
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()


@pytest.fixture(scope="session")
def mirror_folder(tmp_path_factory):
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
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
    monkeypatch.setattr(client, "_RETRY", client._RETRY.new(backoff_factor=0))
    client._connection.cache_clear()
    server.reset()
    return server


@pytest.fixture(scope="session")
def published(mirror_folder, files_in):
    """The files that the mirror has."""
    wanted = ("camera_lidar", "cams_lidars.json", "LICENSE.txt")
    return {
        key: content for key, content in files_in(mirror_folder).items() if key.startswith(wanted)
    }


@pytest.fixture(scope="session")
def uploaded(server, published):
    return server.put(client.MIRROR, published | {"CHECKSUMS.txt": b"large"})


@pytest.fixture
def mirror(s3, uploaded):
    return uploaded
