"""Which model answers: switching, changed files, receipts, tool calls and thinking."""

import json
import os
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
import requests

import bankml
from bankml import BankmlError
from bankml.gguf import open_model, resolve_source
from bankml.text.splitter import splitter_of
from bankml.text.syntax import THINK, Syntax
from bankml.text.tool_calls import BARE_STYLE, JSON_STYLE, PYTHON_STYLE, ToolCall
from support.engine import HELLO, TINY, edited
from support.hub import import_file
from support.server import clients, make_it_say, post
from support.text import vectors_folder

CHAT = "/v1/chat/completions"
WEATHER = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
HERMES = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "hot": false}}\n</tool_call>'
CALLS = {
    "Qwen-Qwen3-0.6B": f"Let me see.{HERMES}",
    "LFM2.5-Instruct": 'Let me see.<|tool_call_start|>[weather(city="Oslo", hot=false)]<|tool_call_end|>',
    "meta-llama-Llama-3.2-3B-Instruct": '{"name": "weather", "parameters": {"city": "Oslo", "hot": false}}',
}
OSLO = ToolCall("weather", {"city": "Oslo", "hot": False})


@pytest.fixture(autouse=True)
def own_models_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BANKML_MODELS", str(tmp_path / "models"))


def ask(server, model=None):
    return post(server, CHAT, {"model": model, "messages": HELLO, "max_tokens": 3, "temperature": 0})


def loaded(server):
    return [model.name for model in clients(server)[1].ps().models]


def flip_last_byte(path):
    """In place, and with the old modification time."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(-40, os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(-40, os.SEEK_END)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def with_template(tmp_path, name):
    """Its calls are marked by control tokens, as LFM2's are."""
    metadata = open_model(resolve_source(TINY)).metadata
    tokens, types = list(metadata["tokenizer.ggml.tokens"]), list(metadata["tokenizer.ggml.token_type"])
    tokens[900:902], types[900:902] = ["<|tool_call_start|>", "<|tool_call_end|>"], [3, 3]
    template = (vectors_folder() / f"{name}.jinja").read_text(encoding="utf-8")
    keys = {
        "tokenizer.chat_template": template,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": types,
    }
    return bankml.load(edited(TINY, tmp_path / "model.gguf", keys), threads=1)


@pytest.mark.slow
def test_a_running_server_switches_to_an_import_and_keeps_the_old_model_if_one_fails(tmp_path):
    with bankml.serve(TINY, port=0, threads=1, name="first") as server:
        other = import_file(resolve_source(f"{TINY}:1"), "other")
        import_file(edited(TINY, tmp_path / "odd.gguf", {"llama.expert_count": 8}), "odd")
        assert [model.id for model in clients(server)[0].models.list()] == ["first", "odd", "other"]
        assert ask(server, "other").json()["receipt"]["model_sha256"] == other.sha256
        refused = ask(server, "odd")
        assert (refused.status_code, "expert_count" in refused.text, loaded(server)) == (500, True, ["other"])
        assert ask(server).json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
        assert ask(server, "first").json()["receipt"]["model_sha256"] != other.sha256
        flip_last_byte(other.path)
        assert (ask(server, "other").status_code, loaded(server)) == (410, ["first"])
    with pytest.raises(BankmlError, match="changed since it was imported"):
        bankml.serve("other", port=0)


@pytest.mark.slow
@pytest.mark.parametrize("as_engine", [False, True])
@pytest.mark.parametrize("change", [flip_last_byte, Path.unlink, lambda path: os.truncate(path, 100)])
def test_a_file_that_changes_is_not_served_until_it_is_put_back(tmp_path, change, as_engine):
    path = Path(shutil.copy(resolve_source(TINY), tmp_path / "model.gguf"))
    with bankml.serve(bankml.load(path, threads=1) if as_engine else path, port=0, threads=1) as server:
        expected = ask(server).json()["choices"]
        path.touch()
        assert ask(server).json()["choices"] == expected
        change(path)
        refused = ask(server)
        assert (refused.status_code, str(tmp_path) in refused.text) == (410, False)
        assert requests.get(f"{server.url}/v1/models").json()["data"] == loaded(server) == []
        shutil.copy(resolve_source(TINY), path)
        assert ask(server).json()["choices"] == expected


@pytest.mark.slow
def test_a_receipt_fits_only_its_own_request_answer_and_model(tmp_path):
    path = Path(shutil.copy(resolve_source(TINY), tmp_path / "model.gguf"))
    engine, messages = bankml.load(path, threads=1), [dict(HELLO[0])]
    reply, completion = engine.chat(messages, max_tokens=np.int64(4)), engine.complete([5, 6], max_tokens=2)
    messages[0]["content"] = "Goodbye"
    receipt = reply.receipt
    assert bankml.verify_receipt(json.loads(json.dumps(asdict(receipt))), HELLO, reply.text, model=TINY)
    assert bankml.verify_receipt(completion.receipt, [5, 6], completion.text)
    assert engine.chat(HELLO, max_tokens=4, seed=receipt.settings["seed"]).text == reply.text
    for arguments, options, cause in (
        ((receipt, messages, reply.text), {}, "the request"),
        ((receipt, HELLO, reply.text), {"tools": WEATHER}, "the request"),
        ((replace(receipt, settings=receipt.settings | {"top_k": 1}), HELLO, reply.text), {}, "its settings"),
        ((receipt, HELLO, reply.text + " "), {}, "the answer"),
        ((receipt, HELLO, reply.text), {"model": f"{TINY}:1"}, "the model"),
        (({"version": "0"}, HELLO, reply.text), {}, "not a receipt"),
    ):
        with pytest.raises(BankmlError, match=cause):
            bankml.verify_receipt(*arguments, **options)
    late = bankml.load(path, threads=1).chat(HELLO, max_tokens=1)
    path.write_bytes(path.read_bytes() + b"\0")
    with pytest.raises(BankmlError, match="written to after it was opened"):
        _ = late.receipt


def test_the_sample_receipt_verifies():
    sample = json.loads((Path(__file__).parent / "samples" / "receipt-v1.json").read_text())
    assert bankml.verify_receipt(sample["receipt"], sample["request"], sample["answer"])


@pytest.mark.slow
@pytest.mark.parametrize("template", CALLS)
def test_a_call_reaches_both_clients_and_its_result_goes_back(tmp_path, monkeypatch, template):
    engine = with_template(tmp_path, template)
    make_it_say(monkeypatch, engine.tokenizer, CALLS[template])
    with bankml.serve(engine, port=0, name="m") as server:
        client, other = clients(server)
        reply = client.chat.completions.create(model="m", messages=HELLO, tools=WEATHER)
        (choice,), content = reply.choices, "Let me see." if "see" in CALLS[template] else None
        (call,) = choice.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == OSLO
        assert (choice.message.content, choice.finish_reason) == (content, "tool_calls")
        assert bankml.verify_receipt(reply.receipt, HELLO, choice.message.to_dict(), tools=WEATHER)

        chunks = list(client.chat.completions.create(model="m", messages=HELLO, tools=WEATHER, stream=True))
        assert chunks[-1].choices[0].delta.tool_calls[0].function.arguments == call.function.arguments
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == (content or "")
        message = other.chat("m", HELLO, tools=WEATHER).message
        assert [(each.function.name, each.function.arguments) for each in message.tool_calls] == [OSLO]

        result = {"role": "tool", "content": "9 degrees"}
        client.chat.completions.create(model="m", messages=[*HELLO, choice.message, result], tools=WEATHER)
        other.chat("m", [*HELLO, message, result], tools=WEATHER)
        (cached,) = server._worker._registry.loaded.engine._cache._idle
        prompt = engine.tokenizer.decode(cached._prompt)
        assert prompt.index("Oslo") < prompt.index("9 degrees")
        assert (
            not client.chat.completions.create(model="m", messages=HELLO, tools=WEATHER, tool_choice="none")
            .choices[0]
            .message.tool_calls
        )


@pytest.mark.slow
def test_ollama_gets_thinking_apart_unless_it_turns_it_off(tmp_path, monkeypatch):
    engine = with_template(tmp_path, "Qwen-Qwen3-0.6B")
    make_it_say(monkeypatch, engine.tokenizer, "<think>Hm.</think>\n\nYes.")
    with bankml.serve(engine, port=0, name="m") as server:
        client = clients(server)[1]
        apart, unasked, off = (client.chat("m", HELLO, think=think) for think in (True, None, False))
        assert (apart.message.thinking, apart.message.content) == ("Hm.", "Yes.")
        assert unasked.message == apart.message
        assert off.prompt_eval_count > apart.prompt_eval_count  # the template closes the thought itself
        assert client.show("m").capabilities == ["completion", "tools", "thinking"]


@pytest.mark.parametrize(
    ("style", "text", "thinking", "content", "calls"),
    [
        (0, f"<think>{HERMES}</think> a<b{HERMES}\n{HERMES}", HERMES, "a<b", 2),
        (0, " <thin ice <tool", "", None, 0),
        (0, "<think>cut off", "cut off", "", 0),
        (0, HERMES[:40], "", None, 0),
        (0, HERMES.replace("weather", "unoffered"), "", None, 0),
        (0, '<tool_call>{"name": ["weather"]}</tool_call>', "", None, 0),
        (0, '<tool_call>{"name": "weather", "arguments": {"a": NaN}}', "", None, 0),
        (1, "<|tool_call_start|>[weather(city=open('x').read())]<|tool_call_end|>", "", None, 0),
        (1, "<|tool_call_start|>[weather('Oslo')]<|tool_call_end|>", "", None, 0),
        (1, "<|tool_call_start|>" + "[" * 900, "", None, 0),
        (2, '{"city": "Oslo"}', "", None, 0),
        (2, f"Try {CALLS['meta-llama-Llama-3.2-3B-Instruct']}", "", None, 0),
    ],
    ids=range(12),
)
def test_a_reply_splits_alike_however_it_arrives_and_nothing_is_lost(style, text, thinking, content, calls):
    for step in 1, 3, len(text):
        splitter = splitter_of(
            Syntax(THINK, (JSON_STYLE, PYTHON_STYLE, BARE_STYLE)[style]), {"weather": None}
        )
        parts = [part for at in range(0, len(text), step) for part in splitter.push(text[at : at + step])]
        parts += splitter.finish()
        said = [
            "".join(part for channel, part in parts if channel == name) for name in ("thinking", "content")
        ]
        assert (*said, splitter.calls) == (thinking, text if content is None else content, [OSLO] * calls)
