"""Thinking and tool calls as Qwen3.5, Gemma 4, gpt-oss and LFM2 write them, with their real templates."""

import io
import json
from functools import cache

import pytest

import bankml
from bankml import BankmlError
from bankml.cli import main
from bankml.gate.texts import seeded_conversations
from bankml.gguf import open_model, resolve_source
from bankml.reference.llama_server import find_llama_server, llama_server
from bankml.text import ChatTemplate, Tokenizer
from bankml.text.splitter import splitter_of
from bankml.text.syntax import syntax_of
from support.engine import HELLO, TINY, edited
from support.families import GEMMA4, HARMONY, LFM2_MOE, QWEN35, pinned_template
from support.server import clients, make_it_say, post
from support.text import bpe_metadata

FAMILIES = QWEN35, GEMMA4, HARMONY, LFM2_MOE
PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}}
SCHEMA = {"type": "object", "properties": PROPERTIES}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Rain", "parameters": SCHEMA}}]
OSLO = {"city": "Oslo", "days": 2}
ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
FINAL = f"{NEXT}<|channel|>final<|message|>"
# What each writes for the thought "Hm.", before an answer, and for a call.
WRITES = {
    QWEN35: (
        "Hm.\n</think>\n\n",
        "",
        "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n"
        "</parameter>\n</function>\n</tool_call>",
    ),
    GEMMA4: (
        "<|channel>thought\nHm.<channel|>",
        "",
        '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>',
    ),
    HARMONY: (
        f"{ANALYSIS}Hm.{NEXT}",
        "<|channel|>final<|message|>",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{json.dumps(OSLO)}",
    ),
    LFM2_MOE: (
        "<think>Hm.</think>",
        "",
        "<|tool_call_start|>[weather(city='Oslo', days=2)]<|tool_call_end|>",
    ),
}
CONTROL = "<|start|> <|end|> <|message|> <|channel|> <|return|> <|call|> <|turn> <turn|> <|tool_call_start|>"
USER_DEFINED = '<think> </think> <|channel> <channel|> <|tool_call> <tool_call|> <|"|>'


@pytest.fixture(scope="module")
def engine_of(tmp_path_factory):
    """The tiny model, with a family's template, and all their markers in place of some invented words."""
    metadata = open_model(resolve_source(TINY)).metadata
    tokens, kinds = (list(metadata[f"tokenizer.ggml.{key}"]) for key in ("tokens", "token_type"))
    markers = dict.fromkeys([*CONTROL.split(), "<|tool_call_end|>"], 3) | dict.fromkeys(
        USER_DEFINED.split(), 4
    )
    tokens[900 : 900 + len(markers)], kinds[900 : 900 + len(markers)] = markers, markers.values()

    @cache
    def load(family):
        keys = {"chat_template": pinned_template(family), "ggml.tokens": tokens, "ggml.token_type": kinds}
        keys = {f"tokenizer.{key}": value for key, value in keys.items()}
        return bankml.load(
            edited(TINY, tmp_path_factory.mktemp("m") / "m.gguf", keys), threads=1, context=4096
        )

    return load


def prompt_of(engine, messages, tools=None, **variables):
    return engine.tokenizer.decode(engine.chat_ids(messages, tools, False, variables))


def calling(*names, **message):
    calls = [{"type": "function", "function": {"name": name, "arguments": OSLO}} for name in names]
    return {"role": "assistant", "content": "", "tool_calls": calls} | message


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FAMILIES, "LFM2-8B-A1B", "google-gemma-2-2b-it"])
def test_a_template_renders_as_in_transformers(name):
    from transformers.utils.chat_template_utils import render_jinja_template

    source = pinned_template(name)
    ours = ChatTemplate({"tokenizer.chat_template": source}, Tokenizer(bpe_metadata()))
    for chat in seeded_conversations(60):
        if "gemma-2" in name and (chat["tools"] or chat["messages"][0]["role"] == "system"):
            continue
        for message in chat["messages"]:  # Gemma 4's template needs it
            message |= {"tool_call_id": "call00001"} if message["role"] == "tool" else {}
        text, markers = ours.render(**chat), {"bos_token": "<s>", "eos_token": "<|im_end|>"}
        assert [text] == render_jinja_template(
            [chat.pop("messages")], chat_template=source, **chat, **markers
        )[0]


@pytest.mark.slow
@pytest.mark.skipif(not find_llama_server(), reason="needs llama-server")
@pytest.mark.parametrize("family", [QWEN35, GEMMA4, HARMONY])
def test_prompts_are_llama_servers(engine_of, family):
    engine, result = engine_of(family), {"role": "tool", "content": "Wet", "tool_call_id": "a"}
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": json.dumps(OSLO)}}
    turn = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]}
    answer = {"role": "assistant", "content": "Take a coat", "reasoning_content": "So."}
    chats = [
        ([{"role": "system", "content": "Be brief."}, *HELLO], None),
        ([*HELLO, turn, result], TOOLS),
        ([*HELLO, turn | {"content": "Let me see."}, result], TOOLS),
        ([*HELLO, turn, result, answer, *HELLO], TOOLS),
        ([*HELLO, answer], None),
        ([*HELLO, answer | {"content": ""}], None),
    ]
    arguments = ["--prefill-assistant", "--threads", "1", "--no-warmup"]
    with llama_server(engine.file.path, arguments=arguments) as theirs:
        for thinks, (messages, tools) in [*((True, chat) for chat in chats), (False, chats[0])]:
            expected = theirs.apply_template(
                messages, tools, messages[-1]["role"] != "assistant", enable_thinking=thinks
            )
            ours = prompt_of(engine, messages, tools, enable_thinking=thinks)
            assert ours.removeprefix("<|begin_of_text|>") == expected.removeprefix("<|begin_of_text|>")


@pytest.mark.parametrize("family", FAMILIES)
def test_the_engine_parses_a_reply_and_takes_it_back(engine_of, monkeypatch, family):
    engine, (thought, answer, call) = engine_of(family), WRITES[family]
    make_it_say(monkeypatch, engine.tokenizer, thought + call)
    reply = engine.chat(HELLO, tools=TOOLS)
    assert (reply.text, reply.thinking, reply.content) == (thought + call, "Hm.", "")
    assert reply.tool_calls == (("weather", OSLO),)
    prompt = prompt_of(engine, [*HELLO, reply.message, {"role": "tool", "content": "Wet"}], TOOLS)
    assert prompt.index("Hm.") < prompt.index("Oslo") < prompt.index("Wet")

    make_it_say(monkeypatch, engine.tokenizer, f"{thought}{answer}a < b")
    stream = engine.stream(HELLO)
    assert "".join(text for channel, text in stream.parts() if channel == "content") == "a < b"
    assert (stream.reply.thinking, stream.reply.content) == ("Hm.", "a < b")
    raw = {"role": "assistant", "content": stream.reply.text}
    assert prompt_of(engine, [*HELLO, raw, *HELLO]) == prompt_of(
        engine, [*HELLO, stream.reply.message, *HELLO]
    )

    make_it_say(monkeypatch, engine.tokenizer, " so")
    for begun, parts in ({"content": "And"}, ("", " so")), ({"thinking": "And"}, (" so", "")):
        reply = engine.chat([*HELLO, {"role": "assistant"} | begun])
        assert (reply.thinking, reply.content) == parts


@pytest.mark.parametrize("family", FAMILIES)
def test_both_apis_parse_a_reply(engine_of, monkeypatch, family):
    engine, (thought, answer, call) = engine_of(family), WRITES[family]
    with bankml.serve(engine, port=0, name="m") as server:
        openai, ollama = clients(server)
        assert ollama.show("m").capabilities == ["completion", "tools", "thinking"]
        make_it_say(monkeypatch, engine.tokenizer, thought + call)
        (choice,) = openai.chat.completions.create(model="m", messages=HELLO, tools=TOOLS).choices
        assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "Hm.")
        assert json.loads(choice.message.tool_calls[0].function.arguments) == OSLO
        message = ollama.chat("m", HELLO, tools=TOOLS).message
        assert (message.thinking, message.tool_calls[0].function.arguments) == ("Hm.", OSLO)

        make_it_say(monkeypatch, engine.tokenizer, f"{thought}{answer}Yes.")
        result = {"role": "tool", "content": "Wet", "tool_name": "weather"}
        chunks = [chunk.message for chunk in ollama.chat("m", [*HELLO, message, result], stream=True)]
        assert "".join(each.content for each in chunks) == "Yes."
        assert "".join(each.thinking or "" for each in chunks) == "Hm."
        kept = post(server, "/v1/chat/completions", {"messages": HELLO, "reasoning_format": "none"}).json()
        assert kept["choices"][0]["message"]["content"] == thought.removesuffix("<|start|>assistant") + "Yes."

        make_it_say(monkeypatch, engine.tokenizer, f"{thought}{answer}No." if family == HARMONY else "No.")
        assert ollama.chat("m", HELLO, think=False).message.content == "No."


def test_the_terminal_keeps_thoughts_out_of_the_answer(engine_of, monkeypatch, capsys):
    engine = engine_of(HARMONY)
    make_it_say(monkeypatch, engine.tokenizer, f"{ANALYSIS}Hm.{FINAL}Yes.")
    monkeypatch.setattr("sys.stdin", io.StringIO("One\nTwo\n"))
    assert main(["chat", str(engine.file.path), "--threads", "1", "--context", "4096"]) == 0
    out, err = capsys.readouterr()
    assert (out, err.count("Hm.")) == ("Yes.\nYes.\n", 2)


@pytest.mark.parametrize(
    ("family", "written"),
    [
        (GEMMA4, 'response:{}{{value:<|"|>{}<|"|>'),
        (HARMONY, 'functions.{} to=assistant<|channel|>commentary<|message|>"{}"'),
    ],
)
def test_each_result_is_named_for_its_own_call(engine_of, family, written):
    results = [{"role": "tool", "content": name.upper(), "tool_name": name} for name in ("wind", "rain")]
    undescribed = [{"type": "function", "function": {"name": "rain"}}]
    prompt = prompt_of(
        engine_of(family), [*HELLO, calling("rain", "wind", thinking=None), *results], undescribed
    )
    assert all(written.format(name, name.upper()) in prompt for name in ("rain", "wind"))
    with pytest.raises(BankmlError, match="more tool results"):
        prompt_of(engine_of(family), [*HELLO, calling("rain"), *results])


def test_harmony_refuses_calls_that_its_template_would_drop(engine_of):
    with pytest.raises(BankmlError, match="one call at a time"):
        prompt_of(engine_of(HARMONY), [*HELLO, calling("rain", "wind"), {"role": "tool", "content": "Wet"}])


def gemma_call(arguments):
    return f"<|tool_call>call:weather{arguments}<tool_call|>".replace("~", '<|"|>')


BROWSE = "<|channel|>analysis to=browser.search code<|message|>{}"
NESTED = {"a-b": [1, "x,y:{", {"c": None}], "d": {"e": True, "f": -1.5}, "g": 'None "\\\n', "h": ""}


@pytest.mark.parametrize(
    ("family", "text", "thinking", "content", "calls"),
    [
        (QWEN35, f"<think>\nHm.{WRITES[QWEN35][2]}\n{WRITES[QWEN35][2]}", "Hm.", "", [OSLO] * 2),
        (QWEN35, "<think>a\nb\n</thin", "a\nb\n</thin", "", []),
        (
            GEMMA4,
            "<|channel><|channel>thought\nA<channel|>B<|channel>thought\nC<channel|>D<channel|>",
            "AC",
            "BD",
            [],
        ),
        (GEMMA4, f"<|channel>thought\nHm.{gemma_call('{}')}{WRITES[GEMMA4][2]}", "Hm.", "", [{}, OSLO]),
        (
            GEMMA4,
            gemma_call('{\'a-b\':[1,~x,y:{~,{c:None}], ~d~:{"e":true,f:-1.5},g:~None "\\\n~,h:~~}'),
            "",
            "",
            [NESTED],
        ),
        (GEMMA4, gemma_call("{city:Oslo}"), "", None, []),
        (GEMMA4, gemma_call("{city:~Oslo}"), "", None, []),
        (HARMONY, " to=functions.weather<|channel|>commentary json<|message|>{}", "", "", [{}]),
        (HARMONY, f"<|channel|>commentary<|message|>Wait.{NEXT}{WRITES[HARMONY][2]}", "", "Wait.", [OSLO]),
        (HARMONY, f"<|channel|>commentary to=assistant{ANALYSIS}A{NEXT}{ANALYSIS}B{FINAL}C", "AB", "C", []),
        (HARMONY, f"{ANALYSIS}Cut{NEXT}<|channel|>fin", "Cut", "", []),
        (HARMONY, "today, no header", "", None, []),
        (HARMONY, BROWSE, "", None, []),
        (HARMONY, WRITES[HARMONY][2][:-1], "", None, []),
    ],
    ids=range(14),
)
def test_a_reply_splits_alike_however_it_arrives(family, text, thinking, content, calls):
    for step in 1, 3, len(text):
        splitter = splitter_of(syntax_of(pinned_template(family)), {"weather": SCHEMA})
        parts = [part for at in range(0, len(text), step) for part in splitter.push(text[at : at + step])]
        parts += splitter.finish()
        said = ["".join(part for at, part in parts if at == name) for name in ("thinking", "content")]
        assert said == [thinking, text if content is None else content]
        assert splitter.calls == [("weather", arguments) for arguments in calls]
