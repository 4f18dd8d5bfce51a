"""Requests to a test's own server on 127.0.0.1."""

import json
import time
from http.client import HTTPConnection
from urllib.parse import urlencode, urlsplit

import cv2
import numpy as np

import tasnir_a2d2 as ta


def serve(dataset, **options):
    return ta.browse(dataset, open=False, wait=False, **{"workers": 1, **options})


def token_of(server):
    return server.url.partition("token=")[2]


def request(server, path, method="GET", **headers):
    """The response to a path that is sent exactly as it is, with its content as `body`."""
    connection = HTTPConnection("127.0.0.1", urlsplit(server.url).port, timeout=120)
    connection.request(method, path, headers={n.replace("_", "-"): v for n, v in headers.items()})
    response = connection.getresponse()
    response.body = response.read()
    connection.close()
    return response


def get(server, name, **values):
    return request(server, f"/{token_of(server)}/{name}?{urlencode(values, doseq=True)}")


def ask(server, name, **values):
    """The JSON answer, after all work in the background has ended."""
    for _ in range(1200):
        response = get(server, name, **values)
        assert response.status == 200, response.body
        if not (answer := json.loads(response.body)).get("pending"):
            return answer
        time.sleep(0.1)
    raise TimeoutError(answer)


def image(server, name="picture", **values):
    response = get(server, name, **values)
    assert response.status == 200, response.body
    return cv2.imdecode(np.frombuffer(response.body, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]


def keys_of(answer):
    return [frame["key"] for frame in answer["frames"]]
