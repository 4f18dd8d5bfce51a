"""The rules that keep other users of this machine, and other web sites, away from the data."""

import re
import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# A site can point its own name at 127.0.0.1, so the name must be checked. The port is free,
# because an SSH tunnel may use another one.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?", re.IGNORECASE)
_HEADERS = {
    "content-security-policy": (
        "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}


class Guard:
    """A wrapper of the application, which lets only the user's own read requests through.

    The page's address has the token in its query, and all other addresses start with it. A cookie
    is not used, since browsers would send it to every other port of this machine.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token
        self._tickets: list[str] = []

    def new_ticket(self) -> str:
        """Make a secret that leads to the page once, for a command line that others can read."""
        self._tickets.append(ticket := secrets.token_urlsafe())
        return ticket

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer one request."""

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await (self._intercept(Request(scope)) or self._app)(scope, receive, send_with_headers)

    def _intercept(self, request: Request) -> Response | None:
        """Return the response to a request that must not reach the application."""
        headers, host = request.headers, request.headers.get("host", "")
        if not _OWN_HOST.fullmatch(host):
            return PlainTextResponse("Only the hosts 127.0.0.1 and localhost are served.", 403)
        is_own_site = headers.get("sec-fetch-site", "none") in ("none", "same-origin")
        is_link = headers.get("sec-fetch-dest") == "document"  # as from a notebook
        if headers.get("origin", f"http://{host}") != f"http://{host}" or not (
            is_own_site or is_link
        ):
            return PlainTextResponse("Requests from other sites are refused.", 403)
        if request.method not in ("GET", "HEAD"):
            return PlainTextResponse("This server only reads.", 405, {"allow": "GET, HEAD"})
        if (ticket := request.query_params.get("ticket")) in self._tickets:
            self._tickets.remove(ticket)
            return RedirectResponse(f"/?token={self._token}")
        first_folder = request.scope["path"].removeprefix("/").partition("/")[0]
        given = first_folder or request.query_params.get("token", "")
        if not secrets.compare_digest(given.encode(errors="replace"), self._token.encode()):
            advice = "Open the whole address that `a2d2 browse` printed."
            return PlainTextResponse(f"The token is missing or wrong. {advice}", 403)
        return None
