"""The explorer, served to this machine alone, with exact weights computed as they are asked for."""

import secrets
import socket
import threading
from collections.abc import Callable
from typing import Annotated, Any

from headwise.core.errors import needs_extra

with needs_extra("serve", "fastapi", "uvicorn"):
    import uvicorn
    from fastapi import FastAPI, HTTPException, Query, Request
    from fastapi.middleware.trustedhost import TrustedHostMiddleware
    from fastapi.responses import HTMLResponse, PlainTextResponse, Response

from headwise.heads import explorer_data
from headwise.heads.recording.layers import Layer
from headwise.heads.survey import Survey
from headwise.viewer.page import to_json

HOST = "127.0.0.1"

_PRIVATE = {"Cache-Control": "no-store", "Referrer-Policy": "no-referrer"}
_FORBIDDEN = (
    "Open the whole address that `headwise survey --serve` printed. "
    "It holds a token, which changes each time the server starts.\n"
)


def create_app(survey: Survey, token: str) -> Any:
    """Every route begins with `/token`, which keeps out this machine's other users.

    A cookie would not: a browser sends it to every port of a host, and so to their servers too.
    """
    run = secrets.token_hex(8)  # a page that another run sent must not show this run's weights
    page, layers = survey._page(live=run), list(survey.layers)
    one_at_a_time = threading.Lock()  # each request already uses every core
    app = FastAPI(openapi_url=None)  # its documentation pages would load scripts from elsewhere

    @app.middleware("http")
    async def admit(request: Request, respond: Any) -> Any:
        given = request.scope["path"].removeprefix("/").partition("/")[0]
        if secrets.compare_digest(given.encode(errors="replace"), token.encode()):
            response = await respond(request)
        else:
            response = PlainTextResponse(_FORBIDDEN, 403)
        response.headers.update({"Headwise-Run": run, **_PRIVATE})
        return response

    # A site can point its own name at this address; its Host header gives it away.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"])

    def layer_at(place: int) -> Layer:
        if not 0 <= place < len(layers):
            raise ValueError(f"there is no layer {place}; give 0 to {len(layers) - 1}")
        return layers[place]

    def reply(compute: Callable[[], Any]) -> Response:
        try:
            with one_at_a_time:
                return Response(to_json(compute()), media_type="application/json")
        except ValueError as error:
            raise HTTPException(422, str(error)) from None

    @app.get(f"/{token}/")
    def explorer() -> Response:
        return HTMLResponse(page.encode(errors="backslashreplace"))

    @app.get(f"/{token}/weights")
    def weights(layer: int, head: int, q0: int, q1: int, k0: int, k1: int) -> Response:
        """`layer` counts the page's layers. The ranges are half-open."""
        queries, keys = range(q0, q1), range(k0, k1)
        return reply(lambda: explorer_data.zoom(layer_at(layer), head, 0, queries, keys))

    @app.get(f"/{token}/pair")
    def pair(query: int, key: int, layer: Annotated[list[int] | None, Query()] = None) -> Response:
        """For each `layer` that is given, every head's weight from `query` to `key`."""
        if not layer:  # FastAPI 0.110 fails to report a required list that is missing
            raise HTTPException(422, "give at least one layer")
        return reply(lambda: [explorer_data.pair(layer_at(x), 0, query, key) for x in layer])

    return app


def listen(port: int) -> socket.socket:
    """Take the port, or any free one for 0, before the slow work begins."""
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        reason = (error.strerror or "").split(" (")[0].lower()
        raise OSError(f"cannot serve on port {port}: {reason}; choose another --port") from None


def serve(survey: Survey, listener: socket.socket, announce: Callable[[str], None]) -> None:
    """Serve until interrupted. `announce` is called with the address."""
    token = secrets.token_hex(16)
    server = uvicorn.Server(uvicorn.Config(create_app(survey, token), log_level="warning"))
    announce(f"http://{HOST}:{listener.getsockname()[1]}/{token}/")
    server.run(sockets=[listener])
