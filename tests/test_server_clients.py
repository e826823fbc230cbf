"""The official OpenAI and Ollama clients, on real SmolLM2."""

import json
import math
import re
import signal
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import ollama
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import bankml
from bankml.server.overhead import overhead
from support.server import clients, post, wait_until

pytestmark = pytest.mark.slow
NAME = "smollm2-135m-instruct"
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
PARIS = "The capital of France is Paris."
ITALY = [*FRANCE, {"role": "assistant", "content": PARIS}, {"role": "user", "content": "And of Italy?"}]
GREEDY = {"temperature": 0, "max_tokens": 7}


@pytest.fixture(scope="module")
def server(smollm2):
    with bankml.serve(smollm2(), port=0, context=512) as running:
        yield running


@pytest.fixture(scope="module")
def engine(smollm2):
    return bankml.load(smollm2(), context=512)


def test_openai_holds_a_conversation_and_reuses_the_prompt(server, engine):
    client, _ = clients(server)
    assert [model.id for model in client.models.list()] == [client.models.retrieve(NAME).id] == [NAME]
    first, second = (
        client.chat.completions.create(model=NAME, messages=m, **GREEDY) for m in (FRANCE, ITALY)
    )
    assert (first.choices[0].message.content, first.choices[0].finish_reason) == (PARIS, "length")
    assert "Rome" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1
    ChatCompletion.model_validate(first.to_dict())  # the client itself does not check what it gets
    assert bankml.verify_receipt(
        first.receipt, FRANCE, first.choices[0].message.content, model=engine.file.path
    )


def test_a_stream_ends_with_its_usage_and_then_done(server):
    body = {"messages": FRANCE, "stream": True, "stream_options": {"include_usage": True}, "logprobs": True}
    response = post(server, "/v1/chat/completions", body | GREEDY | {"top_logprobs": 2})
    *events, done, nothing = response.text.split("\n\n")
    assert (done, nothing, response.headers["content-type"][:17]) == ("data: [DONE]", "", "text/event-stream")
    *chunks, last = (
        ChatCompletionChunk.model_validate_json(event.removeprefix("data: ")) for event in events
    )
    assert (last.choices, last.usage.completion_tokens) == ([], 7)
    choices = [chunk.choices[0] for chunk in chunks]
    assert (choices[0].delta.role, "".join(c.delta.content or "" for c in choices)) == ("assistant", PARIS)
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["length"]
    scores = [score for choice in choices for score in choice.logprobs.content]
    assert b"".join(bytes(score.bytes) for score in scores) == PARIS.encode()
    assert all(s.logprob == s.top_logprobs[0].logprob > s.top_logprobs[1].logprob for s in scores)
    assert bankml.verify_receipt(chunks[-1].receipt, FRANCE, PARIS)


def test_completions_take_text_or_ids_and_stop(server, engine):
    client, prompt = clients(server)[0], "One, two, three,"
    expected = engine.complete(prompt, temperature=0, max_tokens=16, logprobs=0)
    for given in prompt, [prompt], engine.tokenizer.encode(prompt):
        (choice,) = client.completions.create(model=NAME, prompt=given, temperature=0, logprobs=1).choices
        assert choice.text == "".join(choice.logprobs.tokens) == expected.text
    assert math.isclose(choice.logprobs.token_logprobs[0], expected.logprobs[0].log_probability, abs_tol=0.05)
    stream = client.completions.create(model=NAME, prompt=prompt, temperature=0, stop=["five"], stream=True)
    choices = [chunk.choices[0] for chunk in stream]
    assert ("".join(choice.text for choice in choices), choices[-1].finish_reason) == (" four, ", "stop")


def test_sampling_options_and_a_seed_mean_the_same_everywhere(server, engine):
    (client, other), story = clients(server), [{"role": "user", "content": "Tell a story."}]
    shared, own = {"temperature": 1.3, "top_p": 0.9, "presence_penalty": 0.5}, {"top_k": 0, "min_p": 0.01}
    texts = set()
    for seed in 5, 2**40 + 6:
        reply = client.chat.completions.create(
            model=NAME, messages=story, max_completion_tokens=12, seed=seed, extra_body=own, **shared
        )
        theirs = other.chat(NAME, story, options=shared | own | {"seed": seed, "num_predict": 12})
        expected = engine.chat(story, max_tokens=12, seed=seed % 2**32, **shared, **own)
        assert reply.choices[0].message.content == theirs.message.content == expected.text
        texts.add(expected.text)
    assert len(texts) == 2


def test_ollama_holds_a_conversation(server, engine):
    client, options = clients(server)[1], {"temperature": 0, "num_predict": 7, "num_thread": 9}
    first = client.chat(f"{NAME.upper()}:latest", FRANCE, options=options)
    assert (first.message.content, first.done_reason, first.eval_count) == (PARIS, "length", 7)
    *parts, last = client.chat(NAME, ITALY, options=options, stream=True, logprobs=True)
    assert "Rome" in "".join(part.message.content for part in parts)
    assert ([part.done for part in parts], last.done) == ([False] * len(parts), True)
    assert sum(len(part.logprobs) for part in parts) == 7
    assert client.generate(NAME, FRANCE[0]["content"], options=options).response == PARIS
    raw = engine.template.render(FRANCE)
    assert client.generate(NAME, raw, raw=True, options=options).response == PARIS
    assert client.generate(NAME, "Hi", system="Be brief.", options=options).prompt_eval_count < 25


def test_ollama_describes_the_model(server, engine):
    client = clients(server)[1]
    (listed,), shown = client.list().models, client.show(NAME)
    assert (listed.model, listed.digest) == (NAME, engine.file.sha256())
    assert (shown.details.family, shown.details.quantization_level) == ("llama", "Q8_0")
    assert (shown.modelinfo["llama.block_count"], shown.capabilities) == (30, ["completion"])
    assert shown.template == engine.file.metadata["tokenizer.chat_template"]


def test_keep_alive_unloads_and_the_next_request_reloads(server):
    client, options = clients(server)[1], {"temperature": 0, "num_predict": 7}
    assert client.generate(NAME, keep_alive=0).done_reason == "unload"
    assert client.ps().models == []
    assert client.chat(NAME, keep_alive="1h30m").done_reason == "load"
    assert 5300 < (client.ps().models[0].expires_at - datetime.now(UTC)).total_seconds() <= 5400
    assert client.chat(NAME, FRANCE, options=options, keep_alive="50ms").message.content == PARIS
    wait_until(lambda: client.ps().models == [])
    assert client.chat(NAME, FRANCE, options=options, keep_alive=-1).message.content == PARIS
    assert client.ps().models[0].expires_at.year > 2200


def test_errors_reach_each_client_in_its_own_shape(server):
    client, other = clients(server)
    with pytest.raises(openai.NotFoundError) as caught:
        client.chat.completions.create(model="gpt-4o", messages=FRANCE)
    assert caught.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model=NAME, messages=FRANCE * 99, stream=True)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(ollama.ResponseError, match="'format' is not implemented") as caught:
        list(other.chat(NAME, FRANCE, format="json", stream=True))
    assert caught.value.status_code == 400


def test_the_command_serves_until_it_is_told_to_stop(smollm2):
    command = [Path(sys.executable).with_name("bankml"), "serve", smollm2(), "--port", "0", "--name", "mine"]
    with subprocess.Popen([*command, "--api-key", "k"], stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.fullmatch(r"Serving mine at (http://127\.0\.0\.1:\d+)\n", process.stdout.readline())[1]
            client, _ = clients(SimpleNamespace(url=url), "k")
            reply = client.chat.completions.create(model="mine", messages=FRANCE, **GREEDY)
            assert json.loads(reply.to_json())["choices"][0]["message"]["content"] == PARIS
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 130


def test_the_overhead_benchmark_times_the_same_reply_on_both_sides():
    engine = bankml.load("synthetic:tiny-llama:Q8_0", threads=1)
    assert re.search(r"5 paired rounds: .* Served over engine: \d\.\d+ \(95%", overhead(engine, rounds=5))
