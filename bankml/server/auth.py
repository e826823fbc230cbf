"""Who may come in. A web page can reach loopback too, so Host and Origin are checked even there."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from bankml.errors import BankmlError
from bankml.server.errors import RefusalError, error_body

_LOOPBACK_HOSTS = "localhost", "127.0.0.1", "::1"
LOOPBACK_ORIGINS = r"https?://(localhost|127\.0\.0\.1|\[::1\])(:[0-9]+)?"
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:]+))(?::[0-9]*)?")
_OPEN_PATHS = "/", "/health"


class Rules:
    def __init__(self, api_key: str | None, hosts: Sequence[str] | None, origins: Sequence[str]) -> None:
        """If `hosts` is None, any is taken, and the key is the guard."""
        self.api_key = api_key
        self.hosts = None if hosts is None else {host.lower() for host in (*_LOOPBACK_HOSTS, *hosts)}
        self.origins = {origin.lower().rstrip("/") for origin in origins}

    def check(self, method: str, path: str, headers: Headers) -> None:
        host, origin = _HOST.fullmatch(headers.get("host", "").lower()), headers.get("origin")
        if self.hosts is not None and not (host and (host[1] or host[2]) in self.hosts):
            raise RefusalError(403, "this Host is not allowed; the server's --allow-host adds one")
        if origin is not None and not (
            origin.lower() in self.origins or re.fullmatch(LOOPBACK_ORIGINS, origin)
        ):
            raise RefusalError(403, "this Origin is not allowed; the server's --allow-origin adds one")
        if self.api_key and method != "OPTIONS" and path not in _OPEN_PATHS:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode(), self.api_key.encode()):
                raise RefusalError(401, "the API key is missing or wrong", "invalid_api_key")


def refusal_response(path: str, error: BankmlError) -> JSONResponse:
    status, body = error_body(path, error)
    headers = {401: {"WWW-Authenticate": "Bearer"}} | dict.fromkeys((429, 503), {"Retry-After": "1"})  # noqa: RUF024
    return JSONResponse(body, status, headers.get(status))


@dataclass(frozen=True)
class AuthMiddleware:
    app: ASGIApp
    rules: Rules

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] == "http":
            try:
                self.rules.check(scope["method"], scope["path"], Headers(scope=scope))
            except RefusalError as refusal:
                app = refusal_response(scope["path"], refusal)
        await app(scope, receive, send)
