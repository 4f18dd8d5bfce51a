import base64
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import tasnir_a2d2 as ta
from devkit.storage import s3 as client


@pytest.fixture
def logins_through(monkeypatch):
    """Opens a bucket through a proxy that refuses everything. Gives its logins, and the error."""
    logins = []

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            header = self.headers["Proxy-Authorization"]
            logins.append(header and base64.b64decode(header.removeprefix("Basic ")).decode())
            self.send_error(407)

        do_CONNECT = do_GET

        def log_message(self, *arguments):
            pass

    def open_bucket(scheme, proxy):
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"{scheme}://127.0.0.1:{server.server_port}")
        monkeypatch.setenv(f"{scheme}_proxy", proxy.format(f"127.0.0.1:{server.server_port}"))
        with pytest.raises(ta.DataError) as error:
            ta.open("s3://bucket")
        return logins, str(error.value)

    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setattr(client, "_RETRY", client._RETRY.new(total=0))
    with HTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield open_bucket
        server.shutdown()
    client._pool.cache_clear()


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize(
    ("proxy", "login"),
    [
        ("http://me:se+cret@{}", "me:se+cret"),
        ("me:se%2Bcret%20@{}/", "me:se+cret "),
        ("http://me@work:se#c/r?et@{}", "me@work:se#c/r?et"),
        ("http://me:%E2%82%ACä@{}", "me:€ä"),
        ("http://{}", None),
    ],
)
def test_the_proxy_gets_the_login_as_it_was_typed(logins_through, scheme, proxy, login):
    logins, message = logins_through(scheme, proxy)
    assert logins == [login]
    assert "407" in message


def test_an_error_does_not_show_the_password(logins_through):
    _, message = logins_through("http", "http://me:secret@127.0.0.1:port")
    assert "127.0.0.1:port" in message
    assert "secret" not in message
