"""A folder in an S3 bucket, and the three requests that read it: list, head and get.

Requests go through urllib3, so a public bucket needs neither botocore nor credentials. Only when
a server denies anonymous access does botocore find the user's AWS credentials and sign the
request. Audi's bucket is always read anonymously.

`Bucket` and `Client` hold no secrets, so they are safe to pickle. Each process keeps its own
connections and credentials in a `_Connection`.
"""

import logging
import os
import re
import threading
import time
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache, partial
from itertools import islice
from multiprocessing.pool import ThreadPool
from typing import Any, BinaryIO, NamedTuple, Self
from urllib.parse import quote, unquote_plus, unquote_to_bytes, urlencode, urlsplit
from urllib.request import getproxies, proxy_bypass
from xml.etree import ElementTree

import urllib3
from typing_extensions import override

from devkit.errors import DataError, MissingError, RequestError, needs_extra, reading
from devkit.reporting import progress_bar
from devkit.storage.store import File, Store, is_hidden, range_stream

MIRROR = "audi-autonomous-driving-dataset"
"""The name of Audi's public bucket, which holds each file of A2D2."""

_AWS_ENDPOINT = "https://s3.{region}.amazonaws.com"
_DEFAULT_REGION = "us-east-1"
_PAGE_SIZE = 1000
_LISTING_THREADS = 8
_BUFFER_BYTES = 64 << 10
_METADATA_PAUSE_S = 60
_RETRY = urllib3.Retry(6, backoff_factor=0.25, status_forcelist=(408, 429, 500, 502, 503, 504))
_TIMEOUT = urllib3.Timeout(connect=10, read=30)
_CAUSE_BY_STATUS = {
    404: "does not exist",
    412: "has changed since it was listed. Open it, or run the command, again",
}
_HOW_TO_LOG_IN = (
    "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
    "or run `aws configure` or `aws sso login`"
)

Extent = Callable[[str], int | None]
"""A function that says how many of a folder's first names to list. None means all of them."""


class UnreachableError(DataError):
    """The server does not answer, even after retries."""


class AccessDeniedError(DataError):
    """The server denies access, and there are no credentials that it accepts."""


class ObjectInfo(NamedTuple):
    """The name, the size in bytes and the ETag of a file in a bucket."""

    name: str
    size: int
    etag: str


class Listing(NamedTuple):
    """The files (`entries`) and the subfolders (`children`) directly in one folder of a bucket."""

    folder: str
    entries: list[ObjectInfo]
    children: list[str]


@dataclass(frozen=True)
class Bucket(Store):
    """A store of the files under one folder of an S3 bucket."""

    is_remote = True

    client: "Client"
    prefix: str
    """The folder in the bucket. It is empty, or ends in a slash."""
    extent: Extent | None = field(default=None, compare=False)
    """The part of each folder that is listed. None lists everything."""

    @classmethod
    def at(cls, url: str) -> Self:
        """Make the store for an `s3://bucket/folder` URL, without sending a request."""
        # One slash is enough, since pathlib turns two into one.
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
        """Raise a `RequestError` if the bucket has nothing under the prefix."""
        if not any(next(self.client.pages(self.prefix, 1))):
            raise RequestError(f"{self} does not exist, or is not a folder.")

    def listings(self) -> Iterator[Listing]:
        """List the folders within `extent`, level by level, and those of one level in parallel."""
        level = [""]
        with ThreadPool(_LISTING_THREADS) as pool:  # an executor's threads would delay the exit
            while level:
                below: list[str] = []
                with progress_bar("Listing folders", len(level), shown=len(level) > 32) as advance:
                    for listing in pool.imap(self._listing, level):
                        below += (f"{listing.folder}{child}/" for child in listing.children)
                        advance(1)
                        yield listing
                level = [folder for folder in below if self._name_limit(folder) != 0]

    @override
    def walk(self) -> Iterator[tuple[str, list[str]]]:
        return ((each.folder, [entry.name for entry in each.entries]) for each in self.listings())

    @override
    def has(self, path: str) -> bool:
        # A HEAD request could not tell a missing file from a forbidden one.
        entries, _ = next(self.client.pages(self.prefix + path, 1))
        return any(entry.name == "" for entry in entries)

    @override
    def open(self, path: str) -> BinaryIO:
        key, size, etag = self._head(self.prefix + path)
        return range_stream(size, partial(self.client.get, key, etag), _BUFFER_BYTES)

    @override
    def state(self, path: str) -> tuple[int, str]:
        return self._head(self.prefix + path)[1:]

    @override
    def above(self, name: str) -> File | None:
        ends = [0, *(slash.end() for slash in re.finditer("/", self.prefix))][:-1]
        for parent in (Bucket(self.client, self.prefix[:end]) for end in reversed(ends)):
            with suppress(AccessDeniedError):  # a user's rights often cover only one folder
                if parent.has(name):
                    return File(parent, name)
        return None

    @cached_property
    def _head(self) -> Callable[[str], ObjectInfo]:
        return lru_cache(1024)(self.client.head)

    def _name_limit(self, folder: str) -> int | None:
        return self.extent(folder) if self.extent else None

    def _listing(self, folder: str) -> Listing:
        listing, limit = Listing(folder, [], []), self._name_limit(folder)
        pages = self.client.pages(self.prefix + folder, limit or _PAGE_SIZE)
        for entries, children in islice(pages, 1 if limit else None):
            listing.entries.extend(entry for entry in entries if not is_hidden(entry.name))
            listing.children.extend(child for child in children if not is_hidden(child))
        return listing


@dataclass(frozen=True)
class Client:
    """The address of one bucket, with the requests that read it."""

    bucket: str
    endpoint: str
    """The URL of the user's own S3 server. It is empty for AWS."""
    region: str
    """The region to try first. If it is empty, the user's AWS profile decides."""

    @classmethod
    def of(cls, bucket: str) -> Self:
        """Make the client of a bucket, on the server and in the region that the variables name."""
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL", "")
        endpoint, _ = _split_login(endpoint)
        if endpoint and not re.match(r"https?://[^/]", endpoint, re.IGNORECASE):
            raise RequestError(f"AWS_ENDPOINT_URL is {endpoint!r}; it must start with http(s)://.")
        region = "eu-central-1" if bucket == MIRROR else os.environ.get("AWS_REGION", "")
        return cls(bucket, endpoint.rstrip("/"), region if region or endpoint else _DEFAULT_REGION)

    def url(self, key: str) -> str:
        """Return the `s3://` URL of a key, for messages."""
        return f"s3://{self.bucket}/{key}".removesuffix("/")

    def pages(self, folder: str, size: int) -> Iterator[tuple[list[ObjectInfo], list[str]]]:
        """List the files and subfolders directly in a folder, in pages of at most `size` names."""
        query = {"list-type": "2", "prefix": folder, "delimiter": "/", "encoding-type": "url"}
        connection = _connection(self, os.getpid())
        while True:
            target = "?" + urlencode(query | {"max-keys": str(size)}, quote_via=quote)
            content = connection.request(_HttpRequest("GET", folder, target, {})).data
            with reading(self.url(folder), f"a listing from {connection.server()}"):
                entries, children, token = _parse_listing(content, folder)
            yield entries, children
            if not token:
                return
            query["continuation-token"] = token

    def head(self, key: str) -> ObjectInfo:
        """Ask for the size and ETag of a file."""
        headers = self._request_file("HEAD", key, {}).headers
        return ObjectInfo(key, int(headers["Content-Length"]), headers.get("ETag", "").strip('"'))

    def get(self, key: str, etag: str, start: int, stop: int) -> bytes:
        """Fetch the bytes `start:stop` of a file, provided that it still has this ETag."""
        headers = {"Range": f"bytes={start}-{stop - 1}", "If-Match": f'"{etag}"' if etag else "*"}
        response = self._request_file("GET", key, headers)
        content = response.data if response.status == 206 else response.data[start:stop]
        if len(content) != stop - start:
            raise DataError(self.url(key), f"gave {len(content):,} of {stop - start:,} bytes")
        return content

    def _request_file(
        self, method: str, key: str, headers: dict[str, str]
    ) -> urllib3.BaseHTTPResponse:
        request = _HttpRequest(method, key, f"/{quote(key)}", headers)
        return _connection(self, os.getpid()).request(request)


def _parse_listing(content: bytes, folder: str) -> tuple[list[ObjectInfo], list[str], str]:
    """Return the files and subfolders on a page of a listing, and the token of the next page."""
    page = ElementTree.fromstring(content)
    if (kind := page.tag.rpartition("}")[2]) != "ListBucketResult":
        raise ValueError(f"it is a <{kind}>")
    namespace = page.tag.removesuffix(kind)
    decode = unquote_plus if page.findtext(f"{namespace}EncodingType") == "url" else str

    def text(element: ElementTree.Element, tag: str) -> str:
        return element.findtext(namespace + tag) or ""

    def name(element: ElementTree.Element, tag: str) -> str:
        return decode(text(element, tag)).removeprefix(folder)

    entries = [
        ObjectInfo(name(file, "Key"), int(text(file, "Size")), text(file, "ETag").strip('"'))
        for file in page.findall(f"{namespace}Contents")
    ]
    children = [name(child, "Prefix")[:-1] for child in page.findall(f"{namespace}CommonPrefixes")]
    token = text(page, "NextContinuationToken")
    if text(page, "IsTruncated") == "true" and not token:
        raise ValueError("it is incomplete, and has no continuation token")
    return entries, children, token


class _HttpRequest(NamedTuple):
    method: str
    key: str
    target: str
    """The part of the URL after the bucket's name: a query for a listing, or else a path."""
    headers: dict[str, str]


class _Connection:
    """What one process has learned about a bucket: its region, and which requests to sign."""

    def __init__(self, client: Client) -> None:
        self._client, self._region, self._signer = client, client.region, _Signer()
        self._needs_signature: dict[str, bool] = {}

    def server(self, region: str = "") -> str:
        """Return the URL of the server for a region, by default the bucket's."""
        return self._client.endpoint or _AWS_ENDPOINT.format(region=region or self._region)

    def request(self, request: _HttpRequest) -> urllib3.BaseHTTPResponse:
        """Send a request, signed if necessary, and raise a `DataError` unless it succeeds."""
        try:
            response = self._send_until_allowed(request)
            if response.status not in (200, 206):
                raise DataError(self._client.url(request.key), _describe_failure(response))
        except DataError as error:
            if self._client.endpoint and not isinstance(error, UnreachableError):
                cause = f"{error.cause} (asked {self._client.endpoint}, as AWS_ENDPOINT_URL says)"
                raise type(error)(error.file, cause) from None
            raise
        return response

    def _send_until_allowed(self, request: _HttpRequest) -> urllib3.BaseHTTPResponse:
        """Try with and without a signature, beginning with what worked for the last request."""
        action = "s3:ListBucket" if request.target.startswith("?") else "s3:GetObject"
        # A file can be public even if the credentials are refused. The third try finds them anew.
        tries = (True, False, True) if self._needs_signature.get(action) else (False, True)
        for signed in (False,) if self._client.bucket == MIRROR else tries:
            try:
                response = self._send_to_region(request, signed)
            except _CredentialsError as error:
                cause = f"is not public, and {error}"
                continue
            # S3 answers an expired or invalid session token with 400.
            if response.status not in ((400, 401, 403) if signed else (401, 403)):
                self._needs_signature[action] = signed
                return response
            code = _error_field(response, "Code") or response.status
            cause = f"was refused ({code}). Audi's bucket is public, so check your proxy"
            if signed:
                self._signer.forget_credentials()
                cause = (
                    f"is not public, and your AWS credentials were refused ({code}). They must be "
                    f"valid in the bucket's region (AWS_REGION) and allow {action}. "
                    f"{_HOW_TO_LOG_IN}"
                )
        raise AccessDeniedError(self._client.url(request.key), cause)

    def _send_to_region(self, request: _HttpRequest, signed: bool) -> urllib3.BaseHTTPResponse:
        """Send a request, and repeat it if the answer says that the bucket is in another region."""
        response = self._send(request, signed, region := self._region)
        if response.status >= 300:
            named = response.headers.get("x-amz-bucket-region") or _error_field(response, "Region")
            if named != region and re.fullmatch(r"[\w-]+", named, re.ASCII):
                self._region = named
                return self._send(request, signed, named)
        return response

    def _send(self, request: _HttpRequest, signed: bool, region: str) -> urllib3.BaseHTTPResponse:
        server, headers = self.server(region), request.headers
        url = f"{server}/{self._client.bucket}{request.target}"
        if signed:
            headers = self._signer.sign(request.method, url, headers, region)
        try:
            # A redirect is never followed, since it could take the session token to another host.
            return _pool(server, os.getpid()).request(
                request.method, url, headers=headers,
                retries=_RETRY, timeout=_TIMEOUT, redirect=False, decode_content=False,
            )  # fmt: skip
        except urllib3.exceptions.HTTPError as error:
            cause = f"{server} does not answer ({getattr(error, 'reason', error)})"
            url = self._client.url(request.key)
            raise UnreachableError(url, f"{cause}. Check the connection") from error


@cache
def _connection(client: Client, process: int) -> _Connection:
    """Return this process's connection to a bucket. A forked worker must not share its locks."""
    return _Connection(client)


@cache
def _pool(server: str, process: int) -> urllib3.PoolManager:
    """Return this process's sockets to a server. A forked worker must not share them."""
    address = urlsplit(server)
    if not (proxy := getproxies().get(address.scheme)) or proxy_bypass(address.netloc):
        return urllib3.PoolManager(maxsize=64)
    url, login = _split_login(proxy if "://" in proxy else f"http://{proxy}")
    encoded = b64encode(unquote_to_bytes(login)).decode()
    headers = {"Proxy-Authorization": f"Basic {encoded}"} if login else {}
    return urllib3.ProxyManager(url, proxy_headers=headers, maxsize=64)


def _split_login(url: str) -> tuple[str, str]:
    """Return a URL without its login, and the login. Errors quote URLs, and so would show it."""
    scheme = url[: url.find("://") + 3] if "://" in url else ""
    login, _, address = url.removeprefix(scheme).rpartition("@")
    return scheme + address, login


def _error_field(response: urllib3.BaseHTTPResponse, tag: str) -> str:
    """Read one word from S3's error document. Its other text can quote the session token."""
    match = re.search(rf"<{tag}>([\w-]+)</{tag}>".encode(), response.data)
    return match[1].decode() if match else ""


def _describe_failure(response: urllib3.BaseHTTPResponse) -> str:
    status = f"{response.status} {response.reason}"
    if 300 <= response.status < 400:
        return f"was redirected ({status}). Set AWS_REGION or AWS_ENDPOINT_URL to where it is"
    return _CAUSE_BY_STATUS.get(response.status, f"was refused: {status}")


class _CredentialsError(Exception):
    """A request cannot be signed. The message gives the remedy, and holds no secret."""


class _Signer:
    """The user's AWS credentials, which botocore finds, refreshes and signs with."""

    _thread = threading.local()

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._session: Any = None
        self._skip_metadata_until = 0.0

    def sign(self, method: str, url: str, headers: dict[str, str], region: str) -> dict[str, str]:
        """Return a request's headers with a signature added, or raise `_CredentialsError`."""
        try:
            with needs_extra("s3"):
                from botocore.auth import S3SigV4Auth
                from botocore.awsrequest import AWSRequest
        except MissingError as error:
            raise _CredentialsError(f"needs your AWS credentials. {error}") from None
        request = AWSRequest(method, url, {**headers, "Host": urlsplit(url).netloc})
        self._thread.is_signing = True
        try:
            session = self._find_session(region)
            keys = session.get_credentials().get_frozen_credentials()  # refreshes them when due
            S3SigV4Auth(keys, "s3", region or session.get_config_variable("region")).add_auth(
                request
            )
        except Exception as error:  # each source of credentials fails in its own way
            self.forget_credentials()
            cause = f"no usable AWS credentials were found ({_without_secrets(error)})"
            raise _CredentialsError(f"{cause}. {_HOW_TO_LOG_IN}") from None
        finally:
            self._thread.is_signing = False
        # http.client would quote an invalid header, and so the token, in its error.
        if not all(key.isascii() and key.isprintable() for key in keys if key):
            self.forget_credentials()
            raise _CredentialsError("your AWS credentials hold a line break or a stray character")
        return dict(request.headers)

    def forget_credentials(self) -> None:
        """Look for the credentials again next time, since the user may have replaced them."""
        self._session = None

    def _find_session(self, region: str) -> Any:
        """Return a botocore session that has credentials and a region."""
        from botocore.exceptions import NoCredentialsError
        from botocore.session import Session

        with self._lock:
            if session := self._session:
                return session
            for name in list(logging.root.manager.loggerDict):
                if name.startswith("botocore"):
                    logging.getLogger(name).addFilter(self._may_log)
            session = Session()
            if not session.get_config_variable("region"):  # assuming a role needs one
                session.set_config_variable("region", region or _DEFAULT_REGION)
            # Outside EC2 the metadata service takes seconds to fail, too long for each file.
            if skips_metadata := time.monotonic() < self._skip_metadata_until:
                session.get_component("credential_provider").remove("iam-role")
            if session.get_credentials() is None:
                if not skips_metadata:
                    self._skip_metadata_until = time.monotonic() + _METADATA_PAUSE_S
                raise NoCredentialsError
            self._session = session
            return session

    @classmethod
    def _may_log(cls, record: logging.LogRecord) -> bool:
        """Drop what botocore logs while it signs for us, since that includes keys and tokens."""
        return not getattr(cls._thread, "is_signing", False)


def _without_secrets(error: Exception) -> str:
    """Describe an error of botocore. Only some kinds are known never to quote a secret."""
    from botocore import exceptions

    harmless = (
        exceptions.ConfigParseError, exceptions.InvalidConfigError, exceptions.NoCredentialsError,
        exceptions.PartialCredentialsError, exceptions.ProfileNotFound, exceptions.SSOError,
        exceptions.TokenRetrievalError,
    )  # fmt: skip
    if isinstance(error, exceptions.ClientError):
        return f"{error.operation_name}: {error.response.get('Error', {}).get('Code')}"
    return str(error) if isinstance(error, harmless) else type(error).__name__
