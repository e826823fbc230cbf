"""OpenAI's chat completions, completions and models."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Callable
from itertools import accumulate
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from bankml.server.answering import Ask, Ending, Piece
from bankml.server.exchange import Events, begin, gathered, read_fields, streamed
from bankml.server.fields import MAX_RIVALS, Fields
from bankml.server.shelf import Offered

router = APIRouter(prefix="/v1")

_HARMLESS = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "cache_prompt"}
_HARMLESS |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
_OFF: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logit_bias": ({}, []),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "parallel_tool_calls": (True,),
    "verbosity": ("medium",),
}
_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
Json = dict[str, Any]


@router.get("/models")
def models(request: Request) -> Json:
    return {"object": "list", "data": [*map(_model, request.app.state.shelf.offered())]}


@router.get("/models/{name:path}")
def model(request: Request, name: str) -> Json:
    return _model(request.app.state.shelf.find(name))


@router.post("/chat/completions")
async def chat(request: Request) -> Response:
    fields = await read_fields(request)
    offered = request.app.state.shelf.find(fields.take("model", str))
    limits = fields.count("max_completion_tokens", 1), fields.count("max_tokens", 1)
    options = fields.sampling() | {"max_tokens": limits[0] or limits[1], "logprobs": fields.rivals()}
    tools, choice = fields.take("tools", list), fields.take("tool_choice", str, dict, default="auto")
    if choice not in ("auto", "none"):
        raise fields.refusal("tool_choice", "can be 'auto' or 'none'; forcing a call is not implemented")
    if not tools:
        fields.take("parallel_tool_calls", bool)
    if not (messages := fields.take("messages", list)):
        raise fields.refusal("messages", "must hold at least one message")
    variables = fields.take("chat_template_kwargs", dict, default={})
    ask = Ask(offered, messages, None, tools if choice == "auto" else None, options, variables)

    def choice_of(piece: Piece, ending: Ending | None, streaming: bool) -> Json:
        message: Json = {"content": piece.content} if not streaming or not ending else {}
        if not streaming or (piece == Piece() and not ending):
            message["role"] = "assistant"
        if ending and ending.calls:
            message |= {"tool_calls": _calls(ending, streaming), "content": piece.content or None}
        scores = {"content": piece.scores, "refusal": None}
        return {"delta" if streaming else "message": message, "logprobs": _if_asked(ask, scores)}

    return await _respond(request, fields, ask, "chatcmpl", "chat.completion", ".chunk", choice_of)


@router.post("/completions")
async def complete(request: Request) -> Response:
    fields = await read_fields(request)
    offered, prompt = (
        request.app.state.shelf.find(fields.take("model", str)),
        fields.take("prompt", str, list),
    )
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        (prompt,) = prompt
    if not isinstance(prompt, str) and not (prompt and all(type(token) is int for token in prompt)):
        raise fields.refusal("prompt", "must be one string, or one array of token ids")
    most, rivals = (
        fields.count("max_tokens", 1) or _COMPLETION_TOKENS,
        fields.count("logprobs", 0, MAX_RIVALS),
    )
    ask = Ask(offered, prompt=prompt, options=fields.sampling() | {"max_tokens": most, "logprobs": rivals})
    offset = len(prompt) if isinstance(prompt, str) else 0

    def choice_of(piece: Piece, ending: Ending | None, streaming: bool) -> Json:
        nonlocal offset
        tokens = [score["token"] for score in piece.scores]
        *offsets, offset = accumulate(map(len, tokens), initial=offset)
        scores = {
            "tokens": tokens,
            "token_logprobs": [score["logprob"] for score in piece.scores],
            "top_logprobs": [
                {each["token"]: each["logprob"] for each in (*score["top_logprobs"], score)}
                for score in piece.scores
            ],
            "text_offset": offsets,
        }
        return {"text": piece.content, "logprobs": _if_asked(ask, scores)}

    return await _respond(request, fields, ask, "cmpl", "text_completion", "", choice_of)


async def _respond(
    request: Request,
    fields: Fields,
    ask: Ask,
    id_prefix: str,
    kind: str,
    streamed_suffix: str,
    choice_of: Callable[[Piece, Ending | None, bool], Json],
) -> Response:
    streaming = fields.take("stream", bool)
    stream_options = Fields(fields.take("stream_options", dict, default={}), "stream_options.")
    with_usage = stream_options.take("include_usage", bool)
    fields.refuse_the_rest(_HARMLESS, _OFF)
    events = await begin(request, ask)
    head = {
        "id": f"{id_prefix}-{secrets.token_hex(12)}",
        "object": kind + (streamed_suffix if streaming else ""),
        "created": int(time.time()),
        "model": ask.model.name,
        "system_fingerprint": ask.model.sha256[:12],
    }

    def body(piece: Piece, ending: Ending | None) -> Json:
        reason = ending and ending.reply and ("tool_calls" if ending.calls else ending.reply.finish_reason)
        choice = {"index": 0, **choice_of(piece, ending, bool(streaming)), "finish_reason": reason}
        return head | {"choices": [choice]} | ({"receipt": ending.receipt} if ending else {})

    async def chunks(events: Events) -> AsyncIterator[Json]:
        no_usage = {"usage": None} if with_usage else {}
        async for event in events:
            yield (body(event, None) if isinstance(event, Piece) else body(Piece(), event)) | no_usage
            if with_usage and isinstance(event, Ending):
                yield head | {"choices": [], "usage": _usage(event)}

    if streaming:
        return streamed(
            request, chunks(events), "data: {}\n\n".format, "text/event-stream", "data: [DONE]\n\n"
        )
    whole, ending = await gathered(events)
    return JSONResponse(body(whole, ending) | {"usage": _usage(ending)})


def _if_asked(ask: Ask, scores: Json) -> Json | None:
    return None if ask.options["logprobs"] is None else scores


def _calls(ending: Ending, streaming: bool) -> list[Json]:
    return [
        ({"index": index} if streaming else {})
        | {
            "id": f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
        }
        for index, (name, arguments) in enumerate(ending.calls)
    ]


def _usage(ending: Ending) -> Json:
    assert ending.reply is not None
    usage = ending.reply.usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def _model(offered: Offered) -> Json:
    return {"id": offered.name, "object": "model", "created": int(offered.modified), "owned_by": "bankml"}
