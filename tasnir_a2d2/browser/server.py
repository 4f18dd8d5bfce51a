"""The local web server, which runs in a thread."""

import html
import secrets
import socket
import threading
import time
import webbrowser
from collections.abc import Callable
from pathlib import Path
from typing import Self

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from devkit.errors import Error, RequestError, UnknownKeyError
from tasnir_a2d2.browser.answers import Answers
from tasnir_a2d2.browser.guard import Guard

_HOST = "127.0.0.1"
_PAGE = Path(__file__).parent / "page"


class Browser:
    """A running server, as `browse` returns it. A `with` block closes it at its end.

    Attributes:
        url: The page's address. It holds the token, so whoever has it can see the frames.
    """

    def __init__(self, start: Callable[[], Answers], port: int) -> None:
        self._socket, token = _listening_socket(port), secrets.token_urlsafe(24)
        try:
            self._answers = start()
        except BaseException:
            self._socket.close()
            raise
        self._origin = f"http://{_HOST}:{self._socket.getsockname()[1]}"
        self.url = f"{self._origin}/?token={token}"
        self._guard = Guard(_application(self._answers, token), token)
        config = uvicorn.Config(
            self._guard, ws="none", lifespan="off", proxy_headers=False, server_header=False,
            log_config=None, access_log=False, timeout_graceful_shutdown=2,
        )  # fmt: skip
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._server.run, args=([self._socket],), daemon=True
        )
        self._thread.start()

    def __repr__(self) -> str:
        return f"<Browser at {self.url}>"

    def _repr_html_(self) -> str:
        return f'<a href="{html.escape(self.url)}" target="_blank">Browse the frames</a>'

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def open(self) -> None:
        """Show the page in the user's web browser."""
        # Other users can read a browser's command line, so the token must not be in it.
        webbrowser.open(f"{self._origin}/?ticket={self._guard.new_ticket()}")

    def wait(self) -> None:
        """Serve until Ctrl-C is pressed, and then close."""
        try:
            while self._thread.is_alive():
                time.sleep(0.2)  # on Windows, Ctrl-C does not interrupt `join`
        except KeyboardInterrupt:
            pass
        finally:
            self.close()

    def close(self) -> None:
        """Stop the server and its worker processes."""
        self._server.should_exit = True
        self._thread.join()
        self._socket.close()
        self._answers.close()


def _listening_socket(port: int) -> socket.socket:
    try:
        listening = socket.create_server((_HOST, port))
    except (OSError, OverflowError) as error:
        raise RequestError(f"The port {port} cannot be used: {error}. Choose another.") from error
    # Connections inherit this. Without it, each small answer waits 40 ms for an acknowledgement.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listening


def _application(answers: Answers, token: str) -> Starlette:
    page = HTMLResponse((_PAGE / "index.html").read_text("utf-8").replace("$token", token))
    routes = [*answers.routes(), Mount("/page", StaticFiles(directory=_PAGE))]
    return Starlette(
        routes=[Route("/", lambda request: page), Mount(f"/{token}", routes=routes)],
        exception_handlers={Error: _explain},
    )


async def _explain(request: Request, error: Exception) -> Response:
    """Answer with the error's message, which the page shows in place of what it asked for."""
    status = 400 if isinstance(error, RequestError) else 422
    if isinstance(error, UnknownKeyError):
        status = 404
    return PlainTextResponse(str(error).encode(errors="replace"), status)
