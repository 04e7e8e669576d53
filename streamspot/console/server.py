"""Builds the console's web application, and serves it on a thread beside a monitor."""

import contextlib
import sys
import threading
from collections.abc import Generator
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import uvicorn
from fastapi import APIRouter, Body, FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.types import ASGIApp

from streamspot.console.auth import SESSION_LIFETIME_S, ConsoleAddress, SecurityMiddleware
from streamspot.console.routes import hits, keywords, labels, streams
from streamspot.console.state import ConsoleState, StateDependency
from streamspot.monitor.monitor import Monitor
from streamspot.settings import Settings, WebSettings
from streamspot.util.errors import SettingsError, StreamspotError

_PAGE_DIRECTORY = Path(__file__).parent / "page"
_MAX_CONNECTIONS = 500
# During an export or training, a hit waits this long for the GIL at each row and each write.
_SWITCH_INTERVAL_S = 0.0005

_session_router = APIRouter(prefix="/api/session", tags=["session"])


@_session_router.get("")
def get_session(state: StateDependency, request: Request) -> dict[str, bool]:
    return {
        "needs_password": state.authenticator.requires_password,
        "signed_in": state.authenticator.is_authenticated(request),
    }


@_session_router.post("", status_code=204)
async def sign_in(
    state: StateDependency,
    request: Request,
    response: Response,
    password: Annotated[str, Body(embed=True)],
) -> None:
    """Set a session cookie. A script can send the password as a bearer token instead."""
    authenticator = state.authenticator
    if not authenticator.check_password(password.encode(errors="replace"), request):
        raise HTTPException(401, "the password is wrong")
    if authenticator.requires_password:
        response.set_cookie(
            authenticator.cookie_name,
            authenticator.create_cookie(),
            max_age=SESSION_LIFETIME_S,
            secure=bool(state.settings.web.certificate or state.settings.web.proxy),
            httponly=True,
            samesite="strict",
        )


@_session_router.delete("", status_code=204)
def sign_out(state: StateDependency, response: Response) -> None:
    response.delete_cookie(state.authenticator.cookie_name)


def create_app(state: ConsoleState) -> FastAPI:
    # FastAPI's documentation pages are off, because they load scripts from a CDN.
    app = FastAPI(title="streamspot", version=version("streamspot"), docs_url=None, redoc_url=None)
    app.state.console = state
    for router in (hits.router, streams.router, labels.router, keywords.router, _session_router):
        app.include_router(router)
    app.get("/", include_in_schema=False)(lambda: FileResponse(_PAGE_DIRECTORY / "index.html"))
    app.mount("/page", StaticFiles(directory=_PAGE_DIRECTORY))

    @app.exception_handler(StreamspotError)
    def handle_streamspot_error(_: Request, error: StreamspotError) -> Response:
        return JSONResponse({"detail": str(error)}, 400)

    @app.exception_handler(RequestValidationError)
    def handle_validation_error(_: Request, error: RequestValidationError) -> Response:
        """Describe the first error without its input, which may be a password or large audio."""
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"]))
        return JSONResponse({"detail": f"{location}: {first_error['msg']}"}, 422)

    return app


@contextlib.contextmanager
def serve_console(monitor: Monitor) -> Generator[str]:
    """Serve the console at the monitor's `console` address, and yield its URL."""
    address = ConsoleAddress.from_settings(monitor.config.settings)
    state = ConsoleState(monitor)
    app = SecurityMiddleware(create_app(state), address, state.authenticator)
    server = uvicorn.Server(_load_server_config(app, address.web))
    with address.create_server_socket() as socket:
        thread = threading.Thread(target=server.run, args=([socket],), daemon=True)
        thread.start()
        previous_switch_interval_s = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        try:
            yield address.format_url(socket.getsockname()[1])
        finally:
            state.broadcaster.close()
            server.should_exit = True
            thread.join(2)
            sys.setswitchinterval(previous_switch_interval_s)


def check_console(settings: Settings) -> str:
    """Test the console's address, password and certificate, for `streamspot doctor`."""
    address = ConsoleAddress.from_settings(settings)
    _load_server_config(FastAPI(), address.web)
    with address.create_server_socket():
        return f"can serve at {address.format_url(address.port)}"


def _load_server_config(app: ASGIApp, web: WebSettings) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http="h11",
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        access_log=False,
        server_header=False,
        proxy_headers=bool(web.proxy),
        limit_concurrency=_MAX_CONNECTIONS,
        ssl_certfile=web.certificate,
        ssl_keyfile=web.key,
    )
    try:
        config.load()
    except OSError as error:
        raise SettingsError(f"cannot use {web.certificate} and its key: {error.strerror}") from None
    return config
