"""The three anonymous requests that reading a public bucket takes. No credential is looked for."""

import os
import re
from base64 import b64encode
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self
from urllib.parse import quote, unquote_plus, unquote_to_bytes, urlencode, urlsplit
from urllib.request import getproxies, proxy_bypass
from xml.etree import ElementTree

import urllib3

from devkit.errors import DataError, RequestError, reading

MIRROR = "audi-autonomous-driving-dataset"
PAGE = 1000
RETRY = urllib3.Retry(6, backoff_factor=0.25, status_forcelist=(408, 429, 500, 502, 503, 504))
_TIMEOUT = urllib3.Timeout(connect=10, read=30)
_REFUSALS = {
    403: "is not public. Access is anonymous; copy or mount a private bucket instead",
    404: "does not exist",
    412: "has changed since it was listed. Open it, or run the command, again",
}


class Entry(NamedTuple):
    name: str
    size: int
    etag: str


class UnreachableError(DataError):
    """The server does not answer, even after retries."""


@dataclass(frozen=True)
class Client:
    endpoint: str
    bucket: str

    @classmethod
    def of(cls, bucket: str) -> Self:
        region = "eu-central-1" if bucket == MIRROR else os.environ.get("AWS_REGION", "us-east-1")
        own = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        if own and not re.match(r"https?://[^/]", own, re.IGNORECASE):
            raise RequestError(f"AWS_ENDPOINT_URL is {own!r}; it must start with http(s)://.")
        return cls((own or f"https://s3.{region}.amazonaws.com").rstrip("/"), bucket)

    def url(self, key: str) -> str:
        return f"s3://{self.bucket}/{key}".removesuffix("/")

    def pages(self, folder: str, size: int = PAGE) -> Iterator[tuple[list[Entry], list[str]]]:
        """The files and the folders directly in a folder, by their names."""
        query = {"list-type": "2", "prefix": folder, "delimiter": "/", "encoding-type": "url"}
        while True:
            target = "?" + urlencode(query | {"max-keys": str(size)}, quote_via=quote)
            content = self._request("GET", folder, target).data
            with reading(self.url(folder), f"a listing from {self.endpoint}"):
                entries, children, token = _parsed(content, folder)
            yield entries, children
            if not token:
                return
            query["continuation-token"] = token

    def head(self, key: str) -> Entry:
        headers = self._request("HEAD", key, f"/{quote(key)}").headers
        return Entry(key, int(headers["Content-Length"]), headers.get("ETag", "").strip('"'))

    def get(self, key: str, etag: str, start: int, stop: int) -> bytes:
        """A range of the version of a file that has this ETag."""
        headers = {"Range": f"bytes={start}-{stop - 1}", "If-Match": f'"{etag}"' if etag else "*"}
        response = self._request("GET", key, f"/{quote(key)}", headers)
        content = response.data if response.status == 206 else response.data[start:stop]
        if len(content) != stop - start:
            raise DataError(self.url(key), f"gave {len(content):,} of {stop - start:,} bytes")
        return content

    def _request(
        self, method: str, key: str, target: str, headers: dict[str, str] | None = None
    ) -> urllib3.BaseHTTPResponse:
        try:
            response = _pool(self.endpoint, os.getpid()).request(
                method, f"{self.endpoint}/{self.bucket}{target}", headers=headers,
                retries=RETRY, timeout=_TIMEOUT, redirect=False, decode_content=False,
            )  # fmt: skip
        except urllib3.exceptions.HTTPError as error:
            cause = f"{self.endpoint} does not answer ({getattr(error, 'reason', error)})"
            raise UnreachableError(self.url(key), f"{cause}. Check the connection") from error
        if response.status not in (200, 206):
            server = "" if self.endpoint.endswith(".amazonaws.com") else self.endpoint
            origin = server and f" (asked {server}, as AWS_ENDPOINT_URL says)"
            raise DataError(self.url(key), _refusal(response) + origin)
        return response


@cache
def _pool(endpoint: str, process: int) -> urllib3.PoolManager:
    """One for each process, since a forked worker must not share its parent's connections."""
    address = urlsplit(endpoint)
    if (proxy := getproxies().get(address.scheme)) and not proxy_bypass(address.netloc):
        return _through_proxy(proxy)
    return urllib3.PoolManager(maxsize=64)


def _through_proxy(url: str) -> urllib3.ProxyManager:
    """urllib3 gets no login in its URL, since it would quote the password in its errors."""
    scheme, _, rest = (url if "://" in url else f"http://{url}").partition("://")
    login, _, host = rest.rpartition("@")
    encoded = b64encode(unquote_to_bytes(login)).decode()
    headers = {"Proxy-Authorization": f"Basic {encoded}"} if login else {}
    return urllib3.ProxyManager(f"{scheme}://{host}", proxy_headers=headers, maxsize=64)


def _refusal(response: urllib3.BaseHTTPResponse) -> str:
    if response.status in (301, 307) and (region := response.headers.get("x-amz-bucket-region")):
        return f"lies in another region. Set AWS_REGION={region}"
    return _REFUSALS.get(response.status, f"was refused: {response.status} {response.reason}")


def _parsed(content: bytes, folder: str) -> tuple[list[Entry], list[str], str | None]:
    page = ElementTree.fromstring(content)
    space, kind = page.tag[: page.tag.find("}") + 1], page.tag.rpartition("}")[2]
    if kind != "ListBucketResult":
        raise ValueError(f"it is a <{kind}>")
    decode = unquote_plus if page.findtext(f"{space}EncodingType") == "url" else str

    def text(element: ElementTree.Element, tag: str) -> str:
        return element.findtext(space + tag) or ""

    def name(element: ElementTree.Element, tag: str) -> str:
        return decode(text(element, tag)).removeprefix(folder)

    entries = [
        Entry(name(file, "Key"), int(text(file, "Size")), text(file, "ETag").strip('"'))
        for file in page.findall(f"{space}Contents")
    ]
    children = [name(child, "Prefix")[:-1] for child in page.findall(f"{space}CommonPrefixes")]
    token = text(page, "NextContinuationToken")
    if text(page, "IsTruncated") == "true" and not token:
        raise ValueError("it is incomplete, and does not say how to go on")
    return entries, children, token
