"""The explorer, served to this machine alone, with exact weights computed as they are asked for."""

import socket
import threading
from collections.abc import Callable
from typing import Any

from headwise.core.errors import needs_extra

with needs_extra("serve", "fastapi", "uvicorn"):
    import uvicorn
    from fastapi import FastAPI, HTTPException
    from fastapi.middleware.trustedhost import TrustedHostMiddleware
    from fastapi.responses import HTMLResponse, Response

from headwise.heads import explorer_data
from headwise.heads.survey import Survey
from headwise.viewer.page import to_json

HOST = "127.0.0.1"


def create_app(survey: Survey) -> Any:
    page, layers = survey._page(live=True), list(survey.layers)
    one_at_a_time = threading.Lock()  # each request already uses every core
    app = FastAPI(openapi_url=None)  # its documentation pages would load scripts from elsewhere
    # A site can point its own name at this address; its Host header gives it away.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"])

    @app.get("/")
    def explorer() -> Response:
        return HTMLResponse(page.encode(errors="backslashreplace"))

    @app.get("/weights")
    def weights(layer: int, head: int, q0: int, q1: int, k0: int, k1: int) -> Response:
        """`layer` counts the page's layers. The ranges are half-open."""
        if not 0 <= layer < len(layers):
            raise HTTPException(422, f"there is no layer {layer}; give 0 to {len(layers) - 1}")
        try:
            with one_at_a_time:
                cells = explorer_data.zoom(layers[layer], head, 0, range(q0, q1), range(k0, k1))
        except ValueError as error:
            raise HTTPException(422, str(error)) from None
        return Response(to_json(cells), media_type="application/json")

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
    server = uvicorn.Server(uvicorn.Config(create_app(survey), log_level="warning"))
    announce(f"http://{HOST}:{listener.getsockname()[1]}/")
    server.run(sockets=[listener])
