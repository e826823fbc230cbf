"""Ollama's chat, generate, tags, show, ps and version."""

import math
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse

from bankml.engine.conversation import messages_of
from bankml.errors import BankmlError
from bankml.gguf import ModelFile, open_model
from bankml.server.answering import Ending, Piece
from bankml.server.asking import Ask
from bankml.server.exchange import begin, gathered, read_fields, streamed
from bankml.server.fields import Fields, Json, Off
from bankml.server.registry import Served, changed
from bankml.text.file_sampling import file_sampling
from bankml.text.messages import without_empty
from bankml.text.syntax import syntax_of
from bankml.version import __version__

router = APIRouter(prefix="/api")

# Clients choose their features by this. It is the first release that has every field that we answer with.
OLLAMA_VERSION = "0.12.11"
_MAX_RIVALS = 20
_EFFORTS = "low", "medium", "high", "max"
_OFF: Off = dict.fromkeys(["format", "suffix", "template", "images", "_debug_render_only"], ("", [], False))
_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_AMOUNT = rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_UNIT_SECONDS)})"
_FOR_EVER_SECONDS = 292 * 365 * 86400  # Go's longest duration, which is how Ollama shows it


@router.api_route("/version", methods=["GET", "HEAD"])
def version() -> Json:
    return {"version": OLLAMA_VERSION, "bankml": __version__}


@router.api_route("/tags", methods=["GET", "HEAD"])
def tags(request: Request) -> Json:
    models = []
    for served in request.app.state.registry.models():
        with suppress(BankmlError):
            models.append(_listed(served, _opened(served)) | {"modified_at": _time(served.modified)})
    return {"models": models}


@router.get("/ps")
def running(request: Request) -> Json:
    registry = request.app.state.registry
    if not (loaded := registry.loaded):
        return {"models": []}
    expires = _time(min(registry.expires, time.time() + _FOR_EVER_SECONDS))
    state = {"expires_at": expires, "size_vram": 0, "context_length": loaded.engine.context}
    return {"models": [_listed(loaded.served, loaded.file) | state]}


@router.post("/show")
async def show(request: Request) -> Response:
    fields = await read_fields(request)
    served = request.app.state.registry.find(fields.take("model", str) or fields.take("name", str))
    file, verbose = await run_in_threadpool(_opened, served), fields.take("verbose", bool)
    template = str(file.metadata.get("tokenizer.chat_template", ""))
    syntax = await run_in_threadpool(syntax_of, template)
    abilities = {"completion": True, "tools": bool(syntax.calls), "thinking": bool(syntax.thought)}
    info = {key: _shown(value, verbose) for key, value in file.metadata.items()}
    return JSONResponse(
        {
            "license": served.licence or str(file.metadata.get("general.license", "")),
            "modelfile": "",
            "parameters": _parameters(file),
            "template": template,
            "details": _details(file),
            "model_info": info | {"general.parameter_count": _weights(file)},
            "capabilities": [name for name, has in abilities.items() if has],
            "modified_at": _time(served.modified),
        }
    )


@router.post("/chat")
async def chat(request: Request) -> Response:
    fields = await read_fields(request)
    messages = fields.take("messages", list)
    for message in (each for each in messages or () if isinstance(each, dict)):
        if message.get("images"):
            raise fields.refusal("images", "is not implemented")
        # Ollama's clients leave out empty content, and its server takes a role in any case.
        message |= {"content": message.get("content") or "", "role": str(message.get("role")).lower()}
    ask = replace(_ask(request, fields), messages=messages or None, tools=fields.take("tools", list))

    def said(piece: Piece, ending: Ending | None) -> Json:
        calls = [
            {"function": {"index": index, "name": name, "arguments": arguments}}
            for index, (name, arguments) in enumerate(ending.calls if ending else ())
        ]
        extras = without_empty({"thinking": piece.thinking, "tool_calls": calls})
        return {"message": {"role": "assistant", "content": piece.content, **extras}}

    return await _respond(request, fields, ask, said)


@router.post("/generate")
async def generate(request: Request) -> Response:
    fields = await read_fields(request)
    ask = _ask(request, fields)
    prompt, system = fields.take("prompt", str), fields.take("system", str)
    earlier = fields.take("context", list, default=[])
    if raw := fields.take("raw", bool):
        if system or earlier:
            raise fields.refusal("raw", "leaves no place for 'system' or 'context'")
        ask = replace(ask, prompts=(prompt,) if prompt else ())
    elif prompt:
        ask = replace(ask, messages=messages_of(system, prompt), earlier_ids=earlier)

    def said(piece: Piece, ending: Ending | None) -> Json:
        context = ending.prompt + ending.reply.tokens if ending and ending.reply and not raw else None
        return {"response": piece.content} | without_empty({"thinking": piece.thinking, "context": context})

    return await _respond(request, fields, ask, said)


def _ask(request: Request, fields: Fields) -> Ask:
    served = request.app.state.registry.find(fields.take("model", str))
    think = fields.take("think", bool, str)
    if isinstance(think, str) and think not in _EFFORTS:
        raise fields.refusal("think", f"must be true, false or one of {', '.join(_EFFORTS)}")
    variables: Json = {} if think is None else {"enable_thinking": bool(think)}
    own = Fields(fields.take("options", dict, default={}), "options.")
    # Open WebUI puts it beside the options.
    most = own.take("num_predict", int, default=fields.take("num_predict", int, default=-1))
    options = own.sampling() | {"max_tokens": most if most > 0 else None}
    return Ask(
        served,
        options=options | {"logprobs": fields.rivals(_MAX_RIVALS)},
        variables=variables | ({"reasoning_effort": think} if isinstance(think, str) else {}),
        thinks=variables.get("enable_thinking"),
        context=max(0, own.take("num_ctx", int, default=0)),
        keep_seconds=_keep_seconds(fields),
        ignored_options=own.rest({}),
    )


def _keep_seconds(fields: Fields) -> float:
    """Seconds, or a duration as Go writes it. Any negative one is for ever."""
    seconds = fields.take("keep_alive", float, str, default=-1)
    if isinstance(text := seconds, str):
        if len(text) > 100 or not re.fullmatch(rf"[-+]?(0|(?:{_AMOUNT})+)", text):
            raise fields.refusal("keep_alive", "must be seconds as a number, or a duration such as '5m'")
        seconds = sum(float(amount) * _UNIT_SECONDS[unit] for amount, unit in re.findall(_AMOUNT, text))
        seconds *= -1 if text.startswith("-") else 1
    return float(seconds) if 0 <= seconds < _FOR_EVER_SECONDS else math.inf


async def _respond(
    request: Request, fields: Fields, ask: Ask, said: Callable[[Piece, Ending | None], Json]
) -> Response:
    streaming, started = fields.take("stream", bool, default=True), time.perf_counter()
    unused = without_empty({"ignored_fields": fields.rest(_OFF) + ask.ignored_options})
    events = await begin(request, ask)

    def body(piece: Piece, ending: Ending | None) -> Json:
        head = {"model": ask.model.name, "created_at": _time(time.time()), **said(piece, ending)}
        head |= without_empty({"logprobs": piece.scores}) | {"done": ending is not None}
        return head | (_closing(ask, ending, time.perf_counter() - started) | unused if ending else {})

    if streaming:
        chunks = (body(piece, ending) async for piece, ending in events if ending or piece != Piece())
        return streamed(request, chunks, "{}\n".format, "application/x-ndjson")
    return JSONResponse(body(*(await gathered(events))[0]))


def _closing(ask: Ask, ending: Ending, seconds: float) -> Json:
    if ending.reply is None:
        return {"done_reason": "load" if ask.keep_seconds else "unload"}
    usage = ending.reply.usage
    times = {"prompt_eval_duration": usage.prompt_seconds, "eval_duration": usage.decode_seconds}
    return {
        "done_reason": ending.reply.finish_reason,
        "total_duration": round(1e9 * seconds),
        "load_duration": round(1e9 * ending.load_seconds),
        "prompt_eval_count": usage.prompt_tokens,
        "prompt_eval_cached_count": usage.cached_tokens,
        "eval_count": usage.completion_tokens,
        # Clients divide by these.
        **{name: max(1, round(1e9 * taken)) for name, taken in times.items() if taken is not None},
        "receipt": ending.receipt,
    }


def _opened(served: Served) -> ModelFile:
    try:
        return open_model(served.path)
    except BankmlError:  # whose message holds the path
        raise changed(served) from None


def _listed(served: Served, file: ModelFile) -> Json:
    names = dict.fromkeys(["name", "model"], served.name)
    return names | {"size": served.nbytes, "digest": served.sha256, "details": _details(file)}


def _details(file: ModelFile) -> Json:
    weights, formats = _weights(file), dict[str, int]()
    for tensor in file.tensors.values():
        formats[tensor.format.name] = formats.get(tensor.format.name, 0) + tensor.nbytes
    return {
        "parent_model": "",
        "format": "gguf",
        "family": file.architecture,
        "families": [file.architecture],
        "parameter_size": f"{weights / 1e9:.1f}B" if weights >= 1e9 else f"{weights / 1e6:.2f}M",
        "quantization_level": max(formats, key=formats.__getitem__),
    }


def _parameters(file: ModelFile) -> str:
    """The file's own sampling settings, in a Modelfile's columns."""
    return "\n".join(f"{name:<30} {value}" for name, value in file_sampling(file.metadata).items())


def _weights(file: ModelFile) -> int:
    return sum(tensor.rows * tensor.cols for tensor in file.tensors.values())


def _shown(value: Any, verbose: bool) -> Any:
    if isinstance(value, list):
        return [_shown(each, verbose) for each in value] if verbose or len(value) <= 512 else []
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")
