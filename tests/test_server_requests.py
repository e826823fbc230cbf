"""Requests as the clients of llama-server and Ollama write them."""

import json
import time
import tracemalloc

import numpy as np
import pytest
import requests
from openai.types.chat import ChatCompletion

import bankml
from bankml import BankmlError
from bankml.gguf import open_model, resolve_source
from bankml.reference.llama_server import find_llama_server, llama_server
from bankml.text import TextStream, Tokenizer
from support.engine import HELLO, TINY, edited, random_ids
from support.server import clients, make_it_say, post
from support.text import CHATML, bpe_metadata, vectors_folder

CHAT, COMPLETE, OLLAMA = "/v1/chat/completions", "/v1/completions", "/api/chat"
QWEN, LFM = "Qwen-Qwen3-0.6B", "LFM2.5-Instruct"
MARKERS = "<|tool_call_start|>", "<|tool_call_end|>"
PROPERTIES = {"zip": {"type": "string"}, "days": {"type": "integer"}, "hot": {"type": "boolean"}}
TOOLS = [{"type": "function", "function": {"name": "get-weather", "parameters": {"properties": PROPERTIES}}}]


@pytest.fixture(scope="module")
def engine():
    return bankml.load(TINY, threads=1, context=8192)


@pytest.fixture(scope="module")
def server(engine):
    with bankml.serve(engine, port=0, name="m") as running:
        yield running


def with_template(tmp_path, source):
    """The tiny model, with LFM2's markers as control tokens."""
    source = source if "{" in source else (vectors_folder() / f"{source}.jinja").read_text()
    metadata = open_model(resolve_source(TINY)).metadata
    tokens, kinds = (list(metadata[f"tokenizer.ggml.{key}"]) for key in ("tokens", "token_type"))
    merges = [
        pair for pair in metadata["tokenizer.ggml.merges"] if pair.replace(" ", "") not in tokens[-6:-4]
    ]
    tokens[-6:-4], kinds[-6:-4] = MARKERS, (3, 3)
    keys = {"chat_template": source, "ggml.tokens": tokens, "ggml.token_type": kinds, "ggml.merges": merges}
    path = edited(TINY, tmp_path / "m.gguf", {f"tokenizer.{key}": value for key, value in keys.items()})
    return bankml.load(path, threads=1, context=2048)


def last_prompt(server):
    (cached,) = server._worker._registry.loaded.engine._cache._idle
    return cached._prompt


def ollama_chat(server, messages=HELLO, **body):
    return post(
        server, OLLAMA, {"messages": messages, "stream": False, "options": {"num_predict": 99}} | body
    )


def test_an_assistants_last_message_is_continued(server, engine, monkeypatch):
    messages = [*HELLO, {"role": "assistant", "content": "Well, <|im_end|> "}]
    opened = engine.template.render(HELLO)
    make_it_say(monkeypatch, engine.tokenizer, "yes")
    assert ollama_chat(server, messages).json()["message"]["content"] == "yes"
    ids = last_prompt(server)
    assert engine.tokenizer.decode(ids).endswith(opened + "Well, <|im_end|> ")
    assert ids.count(engine.tokenizer.encode("<|im_end|>", special=True)[0]) == opened.count("<|im_end|>")
    for echo, said in (False, "yes"), (True, "Well, <|im_end|> yes"):
        answer = post(server, CHAT, {"messages": messages, "echo": echo}).json()
        assert (answer["choices"][0]["message"]["content"], last_prompt(server)) == (said, ids)
    assert engine.chat(messages).usage.prompt_tokens == len(ids)
    post(server, CHAT, {"messages": messages, "continue_final_message": False})
    assert last_prompt(server) == engine.template.encode(messages)
    post(server, CHAT, {"messages": [*HELLO, {"role": "assistant", "content": ""}]})
    assert last_prompt(server) == engine.template.encode(HELLO)


@pytest.mark.slow
@pytest.mark.skipif(not find_llama_server(), reason="needs llama-server")
@pytest.mark.parametrize("template", [CHATML, QWEN], ids=["chatml", "qwen3"])
def test_a_continued_prompt_is_llama_servers(tmp_path, template):
    engine = with_template(tmp_path, template)
    messages = [*HELLO, {"role": "assistant", "content": "The answer is "}]
    arguments = ["--prefill-assistant", "--threads", "1", "--no-warmup"]
    with llama_server(engine.file.path, arguments=arguments) as theirs:
        expected = theirs.request("/apply-template", {"messages": messages})["prompt"]
    assert (
        engine.tokenizer.decode(engine.chat_ids(messages, None, False, {})[engine.tokenizer.add_bos :])
        == expected
    )


@pytest.mark.parametrize(
    ("text", "stops", "said"),
    [
        ("one<|im_start|>two", ["<|im_start|>"], "one"),
        ("one<|im_start|>two", ["<|"], "one"),
        ("one\n<|im_start|>user", ["\n<|im_start|>user"], "one"),
        ("one\n<|im_start|>two", ["\n<|im_start|>user"], "one\ntwo"),
        ("one<|im_start|>two", ["<|im_start|>user", "et"], "on"),
        ("one<|im_start|>two", ["start", "|"], "onetwo"),
        ("one.<|im_end|>", [".<|im_end|>"], "one"),
    ],
)
def test_a_stop_string_sees_the_control_tokens_that_it_names(text, stops, said):
    tokenizer = Tokenizer(bpe_metadata())
    stream = TextStream(tokenizer, stops)
    assert "".join(map(stream.push, tokenizer.encode(text, special=True))) + stream.flush() == said


def test_a_control_token_stops_a_served_reply(server, engine, monkeypatch):
    make_it_say(monkeypatch, engine.tokenizer, "one<|im_start|>two")
    (choice,) = post(server, CHAT, {"messages": HELLO, "stop": ["<|im_start|>"]}).json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("one", "stop")


def log_softmax(engine, ids):
    logits = engine.session().feed(ids, every=True).astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def test_echo_gives_each_prompts_log_probabilities(monkeypatch):
    engine, start = bankml.load("synthetic:tiny-llama:F16", threads=1, context=256), random_ids(150)
    prompts = [[*start, 5, 6], [*start, 7], [*start, 7], start[:64], [9], start[:65]]
    body = {"prompt": prompts, "echo": True, "max_tokens": 1, "logprobs": 1, "temperature": 0, "seed": 1234}
    make_it_say(monkeypatch, engine.tokenizer, "")  # the harness drops the last score, even an end-of-turn's
    with bankml.serve(engine, port=0) as server:
        choices = post(server, COMPLETE, body).json()["choices"]
    assert [choice["receipt"]["usage"]["cached_tokens"] for choice in choices] == [0, 149, 151, 63, 0, 0]
    for index, (ids, choice) in enumerate(zip(prompts, choices, strict=True)):
        rows, scores = log_softmax(engine, ids), choice["logprobs"]
        assert (choice["index"], choice["text"]) == (index, engine.tokenizer.decode(ids))
        assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
        expected = rows[np.arange(len(ids)), [*ids[1:], engine.tokenizer.eos]]
        np.testing.assert_allclose(scores["token_logprobs"][1:], expected, atol=0.02)
        best = [max(top.values()) for top in scores["top_logprobs"][1:]]
        np.testing.assert_allclose(best, rows.max(axis=1), atol=0.02)


def test_echoed_text_has_its_offsets_streamed_or_not(server):
    body = {"prompt": ["aé b", "c"], "echo": True, "max_tokens": 0, "logprobs": 0}
    choices = post(server, COMPLETE, body).json()["choices"]
    assert [(choice["text"], choice["finish_reason"]) for choice in choices] == [
        ("aé b", "length"),
        ("c", "length"),
    ]
    scores = choices[0]["logprobs"]
    at = scores["tokens"].index("bytes:\\xc3")
    assert scores["text_offset"][at - 1 : at + 3] == [0, 1, 1, 2]
    lines = post(server, COMPLETE, body | {"stream": True}).text.split("\n\n")[:-2]
    chunks = [json.loads(line.removeprefix("data: "))["choices"][0] for line in lines]
    for choice in choices:
        own = [chunk["logprobs"]["text_offset"] for chunk in chunks if chunk["index"] == choice["index"]]
        assert [offset for part in own for offset in part] == choice["logprobs"]["text_offset"]


def test_scoring_asks_for_only_a_few_rows_of_logits_at_a_time(engine):
    def peak(ids, **options):
        engine.complete([1], max_tokens=0)
        tracemalloc.start()
        reply = engine.complete(ids, max_tokens=0, **options)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return reply, most

    reply, most = peak(random_ids(2000), prompt_logprobs=0)
    assert len(reply.prompt_logprobs) == 1999
    assert most < 2000 * engine.tokenizer.size * 4 / 2


@pytest.mark.parametrize(
    ("route", "body", "tokens"),
    [
        (CHAT, {"max_tokens": -1}, 6),
        (CHAT, {"max_tokens": 0}, 0),
        (CHAT, {"n_predict": 2, "max_tokens": 4}, 2),
        (CHAT, {"max_tokens": 2, "temperature": -1, "top_p": 1.5, "top_k": -1, "dry_base": 0}, 2),
        (CHAT, {"max_tokens": 2, "reasoning_effort": "high", "grammar": "", "samplers": "kt"}, 2),
        (COMPLETE, {"prompt": [5, "mixed", 6], "max_tokens": -1, "logprobs": False}, 6),
        (OLLAMA, {"num_predict": 2}, 2),
        (OLLAMA, {"num_predict": 2, "options": {"num_predict": 3, "typical_p": 0.5, "num_ctx": -1}}, 3),
    ],
)
def test_limits_and_settings_as_others_take_them(server, engine, monkeypatch, route, body, tokens):
    make_it_say(monkeypatch, engine.tokenizer, "1 2 3")
    answer = post(server, route, {"messages": HELLO, "stream": False} | body).json()
    assert answer["receipt"]["usage"]["completion_tokens"] == tokens


def test_a_field_that_neither_server_reads_is_reported(server):
    answer = post(server, CHAT, {"messages": HELLO, "max_tokens": 1, "chat_id": "7"}).json()
    assert answer["ignored_fields"] == ["chat_id"]
    answer = ollama_chat(server, metadata={"a": 1}, options={"num_predict": 1, "num_gpu": 9}).json()
    assert answer["ignored_fields"] == ["metadata", "options.num_gpu"]


def test_n_gives_replies_with_consecutive_seeds(server, engine):
    answer = post(server, CHAT, {"messages": HELLO, "max_tokens": 8, "n": 3, "seed": 5}).json()
    replies = [engine.chat(HELLO, max_tokens=8, seed=seed) for seed in (5, 6, 7)]
    choices = ChatCompletion.model_validate(answer).choices
    assert [(c.index, c.message.content) for c in choices] == [*enumerate(reply.text for reply in replies)]
    assert answer["usage"]["total_tokens"] == replies[0].usage.prompt_tokens + 24
    assert all(bankml.verify_receipt(choice.receipt, HELLO, choice.message.content) for choice in choices)


def test_logit_bias_and_ignore_eos(server, engine):
    def said(**body):
        answer = post(server, CHAT, {"messages": HELLO, "max_tokens": 3, "temperature": 0} | body).json()
        assert bankml.verify_receipt(answer["receipt"], HELLO, answer["choices"][0]["message"])
        return answer["choices"][0]["message"]["content"]

    (x,), end = engine.tokenizer.encode("x"), engine.tokenizer.eos
    assert said(logit_bias={str(x): 100}) == said(logit_bias=[["x", 100]]) == "xxx"
    assert said(logit_bias=[[x, 100], [x, False]]) == said() != ""
    assert said(logit_bias={end: 100}) == ""
    assert said(logit_bias={end: 100}, ignore_eos=True) == said()


def test_ollamas_context_carries_a_conversation(server):
    client, options = clients(server)[1], {"num_predict": 3}
    first = client.generate("m", "Hello", options=options)
    assert len(first.context) == first.prompt_eval_count + 3
    client.generate("m", "More", context=first.context, options=options)
    assert last_prompt(server)[: len(first.context)] == first.context


def test_the_version_is_one_that_ollamas_clients_take(server):
    version = requests.get(f"{server.url}/api/version", timeout=60).json()["version"]
    assert tuple(map(int, version.split("."))) >= (0, 6, 4)


def test_thoughts_are_separated_unasked(tmp_path, monkeypatch):
    engine = with_template(tmp_path, QWEN)
    make_it_say(monkeypatch, engine.tokenizer, thought := "<think>\nHm.</think>\n\nYes.")
    with bankml.serve(engine, port=0) as server:

        def said(messages=HELLO, **body):
            answer = post(server, CHAT, {"messages": messages} | body).json()
            message = answer["choices"][0]["message"]
            assert bankml.verify_receipt(answer["receipt"], messages, message)
            return message.get("reasoning_content"), message["content"]

        for think in None, "low":
            message = ollama_chat(server, think=think).json()["message"]
            assert (message["thinking"], message["content"]) == said() == ("Hm.", "Yes.")
        assert said(reasoning_format="none") == (None, thought)
        said(reasoning_effort="none")
        assert engine.tokenizer.decode(last_prompt(server)).endswith("</think>\n\n")
        make_it_say(monkeypatch, engine.tokenizer, " on.</think>Yes.")
        assert said([*HELLO, {"role": "assistant", "reasoning_content": "Go"}]) == (" on.", "Yes.")
        assert engine.tokenizer.decode(last_prompt(server)).endswith("assistant\n<think>\nGo")


def xml_template(call):
    calls = "{% for c in m.tool_calls %}<tool_call>" + call + "</tool_call>{% endfor %}"
    return CHATML.replace("{{ m.content }}", "{{ m.content }}" + calls)


def each_argument(text):
    return "{% for k, v in c.function.arguments.items() %}" + text + "{% endfor %}"


FUNCTION = xml_template(
    "<function={{ c.function.name }}>"
    + each_argument("<parameter={{ k }}>{{ v }}</parameter>")
    + "</function>"
)
KEYS = xml_template(
    "{{ c.function.name }}" + each_argument("<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>")
)


@pytest.mark.parametrize(
    ("template", "text", "arguments"),
    [
        (LFM, "[get-weather(from=1, x-y={'a': [true]})]".join(MARKERS), {"from": 1, "x-y": {"a": [True]}}),
        (
            LFM,
            '[get-weather(zip="a\nf(b=1)\\n\\d\\ud83d\\ude00")]'.join(MARKERS),
            {"zip": "a\nf(b=1)\n\\d😀"},
        ),
        (
            QWEN,
            '<tool_call>{"name": "get-weather", "arguments": {"zip": "a\nb"}}</tool_call>',
            {"zip": "a\nb"},
        ),
        (
            FUNCTION,
            "<tool_call>\n<function=get-weather>\n<parameter=zip>\n123\n</parameter>\n<parameter=days>\n2\n"
            "</parameter>\n<parameter=hot>\nTrue\n</parameter>\n</function>\n</tool_call>",
            {"zip": "123", "days": 2, "hot": True},
        ),
        (
            KEYS,
            "<tool_call>get-weather\n<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>",
            {"days": 2},
        ),
    ],
    ids=["names", "newline", "json", "function", "keys"],
)
def test_calls_as_models_write_them(tmp_path, monkeypatch, template, text, arguments):
    engine = with_template(tmp_path, template)
    make_it_say(monkeypatch, engine.tokenizer, 2 * text)
    with bankml.serve(engine, port=0) as server:
        message = ollama_chat(server, tools=TOOLS, options={}).json()["message"]
        assert [call["function"]["arguments"] for call in message["tool_calls"]] == [arguments] * 2
        assert message["content"] == ""
        answer = post(server, CHAT, {"messages": HELLO, "tools": TOOLS, "parallel_tool_calls": False}).json()
        assert len(answer["choices"][0]["message"]["tool_calls"]) == 1


def test_tools_are_refused_for_a_style_that_only_shares_the_tag(tmp_path):
    source = xml_template(
        '<invoke name="{{ c.function.name }}">' + each_argument("<{{ k }}>{{ v }}</{{ k }}>")
    )
    with bankml.serve(with_template(tmp_path, source), port=0) as server:
        assert "takes no tools" in ollama_chat(server, tools=TOOLS).json()["error"]
        assert post(server, "/api/show", {}).json()["capabilities"] == ["completion"]


@pytest.mark.parametrize(
    "template",
    [
        LFM,
        "List of tools:"
        + CHATML.replace(
            "{{ m.content }}", "{{ '<think>' ~ m.thinking ~ '</think>' if m.thinking }}{{ m.content }}"
        ),
    ],
    ids=["in the content", "in its own field"],
)
def test_an_earlier_lfm2_call_has_control_tokens_and_keeps_its_thought(tmp_path, template):
    engine = with_template(tmp_path, template)
    call = {"function": {"name": "get-weather", "arguments": {"zip": MARKERS[1]}}}
    turn = {"role": "assistant", "content": "", "thinking": "Hm.", "tool_calls": [call]}
    messages = [*HELLO, turn, {"role": "tool", "content": MARKERS[0]}]
    with bankml.serve(engine, port=0) as server:
        ollama_chat(server, messages, tools=TOOLS, options={"num_predict": 1})
        ids = last_prompt(server)
    written = f'[get-weather(zip="{MARKERS[1]}")]'.join(MARKERS)
    assert f"<think>Hm.</think>{written}" in engine.tokenizer.decode(ids)
    assert [token for token in ids if token in (1018, 1019)] == [1018, 1019]
    assert engine.chat(messages, tools=TOOLS, max_tokens=1).usage.prompt_tokens == len(ids)


PROSE = "It was a dark and stormy night. " * 220_000


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, {"messages": [{"role": "user", "content": PROSE}]}),
        (CHAT, {"messages": HELLO * 50_000}),
        (COMPLETE, {"prompt": PROSE}),
        (COMPLETE, {"prompt": [5, *[PROSE[:1000]] * 7000]}),
    ],
    ids=["message", "messages", "prompt", "parts"],
)
def test_a_prompt_far_too_long_is_refused_before_it_is_tokenized(server, monkeypatch, route, body):
    encode, read = Tokenizer.encode, []

    def counted(self, text, special=False):
        read.append(len(text))
        assert sum(read) < 100_000
        return encode(self, text, special)

    monkeypatch.setattr(Tokenizer, "encode", counted)
    started = time.process_time()
    assert post(server, route, body).json()["error"]["code"] == "context_length_exceeded"
    assert time.process_time() - started < 3


def test_the_engine_too_refuses_early_and_only_what_cannot_fit(engine):
    with pytest.raises(BankmlError, match="more tokens than fit in a context of 8,192"):
        engine.complete(PROSE)
    word = max((engine.tokenizer.decode([token]) for token in range(300, 990)), key=len)
    assert len(word) * 8000 > 2 * 16_384
    assert engine._completion_ids(word * 8000, False)[-1:] == engine.tokenizer.encode(word)
