"""OpenAI's chat completions, completions and models."""

import codecs
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import replace

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from bankml.server.answering import Ending, Piece
from bankml.server.asking import Ask, Completion
from bankml.server.exchange import begin, gathered, read_fields, streamed
from bankml.server.fields import Fields, Json, Off
from bankml.server.registry import Served
from bankml.text.messages import without_empty

router = APIRouter(prefix="/v1")

MAX_RIVALS = 100  # of a token, with their log-probabilities
MAX_CHOICES = 1024
_OFF: Off = {
    # OpenAI's
    "best_of": (1,),
    "suffix": ("",),
    "response_format": ({"type": "text"}, {}),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "functions": ([],),
    "function_call": ("none",),
    "audio": (),
    "web_search_options": (),
    # llama-server's
    "grammar": ("",),
    "json_schema": (),
    "lora": ([],),
    "n_indent": (0,),
    "t_max_predict_ms": (-1, 0),
    "post_sampling_probs": (False,),
    "reasoning_budget_tokens": (-1,),
    "thinking_budget_tokens": (-1,),
    "preserved_tokens": ([],),
    # Ollama's
    "_debug_render_only": (False,),
}
_LIMITS = "n_predict", "max_completion_tokens", "max_tokens", "num_predict"  # the first that is given counts
_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions


@router.get("/models")
def models(request: Request) -> Json:
    return {"object": "list", "data": [*map(_model, request.app.state.registry.models())]}


@router.get("/models/{name:path}")
def model(request: Request, name: str) -> Json:
    return _model(request.app.state.registry.find(name))


@router.post("/chat/completions")
async def chat(request: Request) -> Response:
    fields = await read_fields(request)
    ask = _ask(request, fields, None, fields.rivals(MAX_RIVALS))
    tools, choice = fields.take("tools", list), fields.take("tool_choice", str, dict, default="auto")
    if choice not in ("auto", "none"):
        raise fields.refusal("tool_choice", "can be 'auto' or 'none'; forcing a call is not implemented")
    if not (messages := fields.take("messages", list)):
        raise fields.refusal("messages", "must hold at least one message")
    if (form := fields.take("reasoning_format", str, default="auto")) not in ("auto", "deepseek", "none"):
        raise fields.refusal("reasoning_format", "can be 'auto', 'deepseek' or 'none'")
    ask = replace(
        ask,
        messages=messages,
        tools=tools if choice == "auto" else None,
        variables=_variables(fields),
        separates_thinking=form != "none",
        most_calls=None if fields.take("parallel_tool_calls", bool, default=True) else 1,
    )

    def choice_of(piece: Piece, ending: Ending | None, streaming: bool) -> Json:
        message: Json = {"content": piece.content} if not streaming or not ending else {}
        if not streaming or (piece == Piece() and not ending):
            message["role"] = "assistant"
        if piece.thinking:
            message["reasoning_content"] = piece.thinking
        if ending and ending.calls:
            message |= {"tool_calls": _calls(ending, streaming), "content": piece.content or None}
        scores = {"content": piece.scores, "refusal": None}
        return {"delta" if streaming else "message": message, "logprobs": _if_asked(ask, scores)}

    return await _respond(request, fields, ask, choice_of)


@router.post("/completions")
async def complete(request: Request) -> Response:
    fields = await read_fields(request)
    asked = fields.take("logprobs", int, bool)
    rivals = fields.take("n_probs", int, default=None if asked is False else asked)
    if rivals is not None and not 0 <= (rivals := int(rivals)) <= MAX_RIVALS:
        raise fields.refusal("logprobs", f"must be from 0 to {MAX_RIVALS}")
    ask = replace(_ask(request, fields, _COMPLETION_TOKENS, rivals), prompts=_prompts(fields))
    if len(ask.prompts) * ask.copies > MAX_CHOICES:
        raise fields.refusal("prompt", f"and 'n' come to more than the limit of {MAX_CHOICES:,} choices")
    ask = replace(ask, options=ask.options | {"prompt_logprobs": rivals if ask.echo else None})
    starts = [len(p) if isinstance(p, str) and not ask.echo else 0 for p in ask.prompts]
    columns = (_Columns(start) for start in starts for _ in range(ask.copies))
    current = next(columns)

    def choice_of(piece: Piece, ending: Ending | None, streaming: bool) -> Json:
        nonlocal current
        scores = current.of(piece.scores)
        current = next(columns, current) if ending else current
        return {"text": piece.content, "logprobs": _if_asked(ask, scores)}

    return await _respond(request, fields, ask, choice_of)


def _ask(request: Request, fields: Fields, default_tokens: int | None, rivals: int | None) -> Ask:
    served = request.app.state.registry.find(fields.take("model", str))
    limits = [fields.take(name, int) for name in _LIMITS]
    most = next((limit for limit in limits if limit is not None), default_tokens)
    return Ask(
        served,
        options=fields.sampling() | {"max_tokens": None if most and most < 0 else most, "logprobs": rivals},
        copies=max(fields.count(name, 1, MAX_CHOICES) or 1 for name in ("n", "n_cmpl")),
        echo=fields.take("echo", bool, default=False),
        uses_cache=fields.take("cache_prompt", bool, default=True),
    )


def _variables(fields: Fields) -> Json:
    variables = {"add_generation_prompt": fields.take("add_generation_prompt", bool)}
    # llama-server can also be told which part to continue, but the message itself shows that.
    if (continues := fields.take("continue_final_message", bool, str)) in ("content", "reasoning_content"):
        continues = True
    reasoning = Fields(fields.take("reasoning", dict, default={}), "reasoning.")
    if effort := reasoning.take("effort", str, default=fields.take("reasoning_effort", str)):
        variables |= {"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort}
    variables |= {"continue_final_message": continues}
    given = {name: value for name, value in variables.items() if value is not None}
    return given | fields.take("chat_template_kwargs", dict, default={})


def _prompts(fields: Fields) -> tuple[Completion, ...]:
    """As llama-server reads it: an array that holds a token id is one prompt, and any other is several."""
    given = fields.take("prompt", str, list)
    is_several = isinstance(given, list) and given and not any(type(part) is int for part in given)
    prompts = tuple(given) if is_several else (given,)
    for prompt in prompts:
        is_parts = isinstance(prompt, list) and prompt and all(type(part) in (int, str) for part in prompt)
        if not is_parts and not isinstance(prompt, str):
            raise fields.refusal("prompt", "must be a string or an array of token ids, or an array of those")
    return prompts


class _Columns:
    """One completion's scores, as OpenAI's parallel arrays. A character may span tokens, and pieces."""

    def __init__(self, offset: int) -> None:
        self._offset, self._decoder = offset, codecs.getincrementaldecoder("utf-8")(errors="replace")

    def of(self, scores: list[Json]) -> Json:
        offsets = []
        for score in scores:
            offsets.append(self._offset)
            self._offset += 0 if score.get("added") else len(self._decoder.decode(bytes(score["bytes"])))
        return {
            "tokens": [*map(_spelt, scores)],
            "token_logprobs": [score["logprob"] for score in scores],
            "top_logprobs": [*map(_best, scores)],
            "text_offset": offsets,
        }


def _best(score: Json) -> Json | None:
    """Two tokens may be spelt alike, and then the likelier one stands, or the other would seem the best."""
    if score["top_logprobs"] is None:
        return None
    best: Json = {}
    for each in *score["top_logprobs"], score:
        best.setdefault(_spelt(each), each["logprob"])
    return best


def _spelt(score: Json) -> str:
    """Part of a character is written in escapes, as OpenAI writes it."""
    try:
        return bytes(score["bytes"]).decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in score["bytes"])


async def _respond(
    request: Request, fields: Fields, ask: Ask, choice_of: Callable[[Piece, Ending | None, bool], Json]
) -> Response:
    streaming = fields.take("stream", bool)
    stream_options = Fields(fields.take("stream_options", dict, default={}), "stream_options.")
    with_usage = stream_options.take("include_usage", bool)
    unused = without_empty({"ignored_fields": fields.rest(_OFF) + stream_options.rest({})})
    events = await begin(request, ask)
    chat_kind = "chat.completion.chunk" if streaming else "chat.completion"
    id_prefix, kind = ("chatcmpl", chat_kind) if ask.messages else ("cmpl", "text_completion")
    head = {
        "id": f"{id_prefix}-{secrets.token_hex(12)}",
        "object": kind,
        "created": int(time.time()),
        "model": ask.model.name,
        "system_fingerprint": ask.model.sha256[:12],
    }

    def choice(index: int, piece: Piece, ending: Ending | None) -> Json:
        reason = ending and ending.reply and ("tool_calls" if ending.calls else ending.reply.finish_reason)
        return {"index": index, **choice_of(piece, ending, bool(streaming)), "finish_reason": reason}

    async def chunks() -> AsyncIterator[Json]:
        start, endings = head | ({"usage": None} if with_usage else {}), list[Ending]()
        async for piece, ending in events:
            chunk = start | {"choices": [choice(len(endings), piece, ending)]}
            if ending:
                chunk |= {"receipt": ending.receipt} | unused
                endings.append(ending)
            yield chunk
        if with_usage:
            yield head | {"choices": [], "usage": _usage(endings, ask.copies)}

    if streaming:
        return streamed(request, chunks(), "data: {}\n\n".format, "text/event-stream", "data: [DONE]\n\n")
    replies = await gathered(events)
    endings = [ending for _, ending in replies]
    choices = [
        choice(index, whole, ending) | ({"receipt": ending.receipt} if len(replies) > 1 else {})
        for index, (whole, ending) in enumerate(replies)
    ]
    closing = {"usage": _usage(endings, ask.copies), "receipt": endings[0].receipt}
    return JSONResponse(head | {"choices": choices} | closing | unused)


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


def _usage(endings: list[Ending], copies: int) -> Json:
    """A prompt counts once, however many replies it has."""
    usages = [ending.reply.usage for ending in endings if ending.reply]
    read = sum(usage.prompt_tokens for usage in usages[::copies])
    written = sum(usage.completion_tokens for usage in usages)
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in usages[::copies])},
    }


def _model(served: Served) -> Json:
    return {"id": served.name, "object": "model", "created": int(served.modified), "owned_by": "bankml"}
