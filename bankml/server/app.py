"""The routes of both APIs, behind the checks of `auth`."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import PlainTextResponse
from starlette.exceptions import HTTPException

from bankml.errors import BankmlError
from bankml.server import ollama_routes, openai_routes
from bankml.server.auth import LOOPBACK_ORIGINS, AuthMiddleware, Rules, refusal_response
from bankml.server.errors import RefusalError
from bankml.server.registry import Registry
from bankml.server.worker import Worker


def make_app(registry: Registry, worker: Worker, rules: Rules) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.state.registry, app.state.worker = registry, worker
    app.include_router(openai_routes.router)
    app.include_router(ollama_routes.router)
    anything = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"]}
    origins: Any = {"allow_origins": [*rules.origins], "allow_origin_regex": LOOPBACK_ORIGINS}
    app.add_middleware(CORSMiddleware, **anything, **origins)  # type: ignore[arg-type]
    app.add_middleware(AuthMiddleware, rules)

    @app.api_route("/", methods=["GET", "HEAD"])
    async def greeting() -> Response:
        return PlainTextResponse("bankml is running")

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "requests": worker.requests}

    @app.exception_handler(BankmlError)
    async def refuse(request: Request, error: BankmlError) -> Response:
        return refusal_response(request.scope["path"], error)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        message = f"{request.method} {request.scope['path']!r:.200} is not implemented"
        return refusal_response(request.scope["path"], RefusalError(error.status_code, message))

    return app
