"""The three anonymous requests that reading a public bucket takes. No credential is looked for.

A folder in a public S3 bucket.
"""

import os
import re
from base64 import b64encode
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache, partial
from itertools import islice
from multiprocessing.pool import ThreadPool
from typing import BinaryIO, NamedTuple, Self
from urllib.parse import quote, unquote_plus, unquote_to_bytes, urlencode, urlsplit
from urllib.request import getproxies, proxy_bypass
from xml.etree import ElementTree

import urllib3

from devkit.errors import DataError, RequestError, reading
from devkit.reporting import progress_bar
from devkit.storage import store as ranges
from devkit.storage.store import File, Store, is_hidden

MIRROR = "audi-autonomous-driving-dataset"
PAGE = 1000
RETRY = urllib3.Retry(6, backoff_factor=0.25, status_forcelist=(408, 429, 500, 502, 503, 504))
_TIMEOUT = urllib3.Timeout(connect=10, read=30)
_REFUSALS = {
    403: "is not public. Access is anonymous; copy or mount a private bucket instead",
    404: "does not exist",
    412: "has changed since it was listed. Open it, or run the command, again",
}


class ObjectInfo(NamedTuple):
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

    def pages(self, folder: str, size: int = PAGE) -> Iterator[tuple[list[ObjectInfo], list[str]]]:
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

    def head(self, key: str) -> ObjectInfo:
        headers = self._request("HEAD", key, f"/{quote(key)}").headers
        return ObjectInfo(key, int(headers["Content-Length"]), headers.get("ETag", "").strip('"'))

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


def _parsed(content: bytes, folder: str) -> tuple[list[ObjectInfo], list[str], str | None]:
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
        ObjectInfo(name(file, "Key"), int(text(file, "Size")), text(file, "ETag").strip('"'))
        for file in page.findall(f"{space}Contents")
    ]
    children = [name(child, "Prefix")[:-1] for child in page.findall(f"{space}CommonPrefixes")]
    token = text(page, "NextContinuationToken")
    if text(page, "IsTruncated") == "true" and not token:
        raise ValueError("it is incomplete, and does not say how to go on")
    return entries, children, token


Extent = Callable[[str], int | None]
"""For a folder, how many of its first names to list. None is all."""

_THREADS = 8
_BUFFER = 64 << 10


class Listing(NamedTuple):
    folder: str
    entries: list[ObjectInfo]
    children: list[str]


@dataclass(frozen=True)
class Bucket(Store):
    is_remote = True

    client: Client
    prefix: str
    """Empty, or ending in a slash."""
    extent: Extent | None = field(default=None, compare=False)

    @classmethod
    def at(cls, url: str) -> Self:
        # One slash is enough, since that is what pathlib leaves of two.
        if not (match := re.fullmatch(r"(?i:s3):/+([\w.-]+)/*(.*?)/*", url, re.ASCII)):
            raise RequestError(f"{url} is not of the form s3://bucket/folder.")
        name, folder = match.groups()
        if folder.lower().endswith(".tar"):
            raise RequestError(
                f"{url}: a tar cannot be indexed over the network. Download it, or open the same "
                f"files one by one at s3://{MIRROR}."
            )
        return cls(Client.of(name), folder and f"{folder}/")

    def __reduce__(self) -> tuple[object, ...]:
        return Bucket, (self.client, self.prefix, self.extent)

    def __str__(self) -> str:
        return self.client.url(self.prefix)

    def require_files(self) -> None:
        if not any(next(self.client.pages(self.prefix, 1))):
            raise RequestError(f"{self} does not exist, or is no folder.")

    def listings(self) -> Iterator[Listing]:
        """Level by level, so that unwanted folders cost nothing and the others load in parallel."""
        level = [""]
        with ThreadPool(_THREADS) as pool:  # unlike an executor's, its threads hold up no exit
            while level:
                below: list[str] = []
                with progress_bar("Listing folders", len(level), shown=len(level) > 32) as advance:
                    for listing in pool.imap(self._listing, level):
                        below += (f"{listing.folder}{child}/" for child in listing.children)
                        advance(1)
                        yield listing
                level = [folder for folder in below if self._most(folder) != 0]

    def walk(self) -> Iterator[tuple[str, list[str]]]:
        return ((each.folder, [entry.name for entry in each.entries]) for each in self.listings())

    def has(self, path: str) -> bool:
        # A HEAD could not tell a missing file from a forbidden one.
        entries, _ = next(self.client.pages(self.prefix + path, 1))
        return any(entry.name == "" for entry in entries)

    def open(self, path: str) -> BinaryIO:
        key, size, etag = self._head(self.prefix + path)
        return ranges.stream(size, partial(self.client.get, key, etag), _BUFFER)

    def state(self, path: str) -> tuple[int, str]:
        return self._head(self.prefix + path)[1:]

    def above(self, name: str) -> File | None:
        starts = [0, *(slash.end() for slash in re.finditer("/", self.prefix))][:-1]
        parents = (Bucket(self.client, self.prefix[:end]) for end in reversed(starts))
        return next((File(parent, name) for parent in parents if parent.has(name)), None)

    @cached_property
    def _head(self) -> Callable[[str], ObjectInfo]:
        return lru_cache(1024)(self.client.head)

    def _most(self, folder: str) -> int | None:
        return self.extent(folder) if self.extent else None

    def _listing(self, folder: str) -> Listing:
        listing, most = Listing(folder, [], []), self._most(folder)
        pages = self.client.pages(self.prefix + folder, most or PAGE)
        for entries, children in islice(pages, 1 if most else None):
            listing.entries.extend(entry for entry in entries if not is_hidden(entry.name))
            listing.children.extend(child for child in children if not is_hidden(child))
        return listing
