"""Between a request on the server's event loop and its job on the worker's thread."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from bankml.errors import BankmlError
from bankml.server.answering import Ending, Piece, answer
from bankml.server.asking import Ask
from bankml.server.errors import RefusalError, error_body
from bankml.server.fields import Fields
from bankml.server.worker import Job
from bankml.text.messages import MAX_NESTING, plain_data

MAX_BODY_BYTES = 8 * 2**20
MAX_BODY_SECONDS = 60
Events = AsyncIterator[tuple[Piece, Ending | None]]  # each reply ends with an empty piece and its Ending
_watchers: set[asyncio.Task[None]] = set()  # the loop itself holds tasks only weakly


async def read_fields(request: Request) -> Fields:
    too_large = RefusalError(413, f"the body is over the limit of {MAX_BODY_BYTES // 2**20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(MAX_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise RefusalError(408, f"the body did not arrive within {MAX_BODY_SECONDS} s") from None
    return Fields(await run_in_threadpool(_parsed, body))


def _parsed(body: bytearray) -> dict[str, Any]:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not a number")

    try:
        content = json.loads(body, parse_constant=refuse)
    except RecursionError:
        raise BankmlError(f"the body is nested more than {MAX_NESTING} levels deep") from None
    except ValueError as error:
        raise BankmlError(f"the body is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise BankmlError("the body must be a JSON object")
    return dict(plain_data(content, "the body"))


async def begin(request: Request, ask: Ask) -> Events:
    """Returns once the worker has accepted the request, so that a refusal can still set the status."""
    registry, worker = request.app.state.registry, request.app.state.worker
    loop, arrivals = asyncio.get_running_loop(), asyncio.Queue[Any]()

    def send(event: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(arrivals.put_nowait, event)

    async def cancel_on_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":  # also sent once the response ends
            pass
        worker.cancel(job)

    async def take() -> Any:
        if isinstance(event := await arrivals.get(), BankmlError):
            raise event
        return event

    async def events(event: Any) -> Events:
        while event is not None:
            yield (event, None) if isinstance(event, Piece) else (Piece(), event)
            event = await take()

    job = Job(partial(answer, registry, ask), send)
    worker.submit(job)
    _watchers.add(watcher := asyncio.create_task(cancel_on_disconnect()))
    watcher.add_done_callback(_watchers.discard)
    return events(await take())


async def gathered(events: Events) -> list[tuple[Piece, Ending]]:
    """Each reply, whole."""
    replies, whole = [], Piece()
    async for piece, ending in events:
        whole.add(piece)
        if ending:
            replies.append((whole, ending))
            whole = Piece()
    return replies


def streamed(
    request: Request, bodies: AsyncIterator[Any], frame: Callable[[str], str], media_type: str, last: str = ""
) -> StreamingResponse:
    async def lines() -> AsyncIterator[str]:
        try:
            async for body in bodies:
                yield frame(json.dumps(body))
        except BankmlError as error:  # the status has gone, so both APIs put an error in the stream
            yield frame(json.dumps(error_body(request.scope["path"], error)[1]))
        else:
            yield last

    return StreamingResponse(lines(), media_type=media_type, headers={"Cache-Control": "no-cache"})
