"""Who gets an answer. All requests go to the test's own server, with other headers and paths."""

import json
import signal
import socket
import subprocess
import sys
import webbrowser
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

import tasnir_a2d2 as ta
from tests.support import IMAGE_KEY
from tests.tasnir_a2d2.browser.client import get, request, serve, token_of


def test_nothing_is_served_without_the_token(server):
    token = token_of(server)
    assert request(server, f"/?token={token}").status == 200
    wrong = token[:-1] + ("a" if token[-1] != "a" else "b")
    for path in [
        "/", "/?token=", f"/?token={wrong}", "/?token=%C3%A9", "/?ticket=", "/dataset",
        f"/{wrong}/dataset", f"/dataset?token={token}", "/page/app.js", f"//{token}/dataset",
    ]:  # fmt: skip
        response = request(server, path)
        assert response.status == 403, path
        assert token.encode() not in response.body


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "example.invalid"}, 403),
        ({"Host": "localhost.example.invalid:80"}, 403),
        ({"Host": "127.0.0.1:80@example.invalid"}, 403),
        ({"Origin": "http://example.invalid"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec_Fetch_Site": "same-site", "Sec_Fetch_Dest": "image"}, 403),
        ({"Sec_Fetch_Site": "cross-site", "Sec_Fetch_Dest": "iframe"}, 403),
        ({"Sec_Fetch_Site": "cross-site", "Sec_Fetch_Dest": "document"}, 200),  # a link
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),  # an SSH tunnel
    ],
)
def test_other_hosts_and_origins_are_refused(server, headers, status):
    assert request(server, f"/{token_of(server)}/dataset", **headers).status == status


def test_only_frames_and_the_page_are_served(labelled, labelled_folder):
    before = {path: path.stat().st_mtime_ns for path in labelled_folder.rglob("*")}
    with serve(labelled.select(key=IMAGE_KEY)) as server:
        token, outside = token_of(server), next(s.key for s in labelled if s.key != IMAGE_KEY)
        assert get(server, "thumbnail", key=IMAGE_KEY).status == 200
        for key in outside, "../cams_lidars.json", str(labelled_folder / "cams_lidars.json"):
            for name in "thumbnail", "picture", "frame", "pixel":
                assert get(server, name, key=key).status == 404
        for path in "../guard.py", "%2e%2e/guard.py", "..%2fguard.py":
            assert request(server, f"/{token}/page/{path}").status == 404
        for method in "POST", "PUT", "DELETE":
            assert request(server, f"/{token}/frames", method).status == 405
        query = f"key in (select key from read_csv('{labelled_folder}/SYNTHETIC.txt'))"
        assert get(server, "frames", where=query).status == 400
    assert {path: path.stat().st_mtime_ns for path in labelled_folder.rglob("*")} == before


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("frames", {"page": "two"}, "page"),
        ("frames", {"sort": "brigthness"}, "'brightness'"),
        ("frames", {"class": "Dragon"}, "Dragon"),
        ("picture", {"side": 10**6}, "side"),
        ("picture", {"opacity": "nan"}, "opacity"),
        ("picture", {"layer": "lidar", "color": "pink"}, "pink"),
        ("pixel", {"u": -1}, "outside"),
        ("drive", {"drive": "nowhere"}, "nowhere"),
    ],
)
def test_a_wrong_value_in_the_address_is_named(server, name, values, message):
    response = get(server, name, key=IMAGE_KEY, **values)
    assert response.status == 400
    assert message in response.body.decode()


def test_the_web_browser_gets_an_address_that_works_once(server, monkeypatch):
    opened = []
    monkeypatch.setattr(webbrowser, "open", opened.append)
    server.open()
    assert token_of(server) not in opened[0]
    path = f"/?{urlsplit(opened[0]).query}"
    assert request(server, path).headers["location"] == f"/?token={token_of(server)}"
    assert request(server, path).status == 403


def test_a_port_in_use_is_reported(labelled):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ta.RequestError, match=f"port {port} cannot be used"):
            serve(labelled, port=port)


def test_the_command_prints_its_address_and_ends_at_ctrl_c(labelled_folder):
    options = [labelled_folder, "--no-open", "--key", IMAGE_KEY, "--workers", "2"]
    command = [sys.executable, "-m", "tasnir_a2d2", "browse", *options]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        try:
            server = SimpleNamespace(url=run.stdout.readline().strip())
            assert server.url.startswith("http://127.0.0.1:")
            assert json.loads(get(server, "dataset").body)["frames"] == 1
            assert get(server, "thumbnail", key=IMAGE_KEY, layer="boxes").status == 200
            run.send_signal(signal.SIGINT)
            assert run.communicate(timeout=60)[1].count("\n") == 1
            assert run.returncode == 0
        finally:
            run.kill()
