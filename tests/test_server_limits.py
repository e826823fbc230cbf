"""The server's auth, its refusals, its queue, and clients that hang up."""

import gc
import http.client
import json
import random
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psutil
import pytest
import requests

import bankml
from bankml import BankmlError
from bankml.gguf import resolve_source
from bankml.server.exchange import MAX_BODY_BYTES
from support.engine import HELLO, TINY, python_swiglu
from support.server import held_server, post, under_way, wait_until

pytestmark = pytest.mark.slow
CHAT, OLLAMA = "/v1/chat/completions", "/api/chat"
SHORT = {"messages": HELLO, "max_tokens": 2}


@pytest.fixture(scope="module")
def server():
    with bankml.serve(TINY, port=0, threads=1, context=256, allow_origins="https://lab.example") as running:
        yield running


def sent(server, route, body):
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=120)
    connection.request("POST", route, json.dumps(body))
    return connection


@pytest.mark.parametrize(
    ("route", "fields", "name"),
    [
        *(
            (CHAT, {name: value}, name)
            for name, value in {
                "n": 0,
                "logit_bias": {"5000": 9},
                "grammar": "root ::= x",
                "samplers": "i",
            }.items()
        ),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": [{"type": "function", "function": {"name": "f"}}]}, "takes no tools"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text parts"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": "\ud800"}]}, "surrogate"),
        (CHAT, {"temperature": "hot"}, "'temperature' must be a number"),
        (CHAT, {"repeat_penalty": 0}, "repeat_penalty"),
        (CHAT, {"reasoning_budget_tokens": 9}, "reasoning_budget_tokens"),
        (CHAT, {"top_logprobs": 101, "logprobs": True}, "top_logprobs"),
        (CHAT, {"stop": [5]}, "stop string"),
        (CHAT, {"chat_template_kwargs": {"special": True}}, "special"),
        ("/v1/completions", {"messages": None, "prompt": "a", "suffix": "b"}, "suffix"),
        ("/v1/completions", {"messages": None, "prompt": [1, [2]]}, "prompt"),
        ("/v1/completions", {"messages": None, "prompt": [10**6]}, "outside the vocabulary"),
        (OLLAMA, {"options": {"top_k": "few"}}, "options.top_k"),
        (OLLAMA, {"think": "hard"}, "think"),
        (OLLAMA, {"options": {"num_ctx": 4}}, "the context is 4"),
        (OLLAMA, {"think": True}, "no thinking"),
        (OLLAMA, {"keep_alive": "soon"}, "keep_alive"),
        (OLLAMA, {"messages": [{"role": "user", "images": ["AA=="]}]}, "images"),
        ("/api/generate", {"messages": None, "prompt": "a", "template": "{{ .Prompt }}"}, "template"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(server, route, fields, name):
    response = post(server, route, {"messages": HELLO} | fields)
    error = response.json()["error"]
    assert response.status_code == 400
    assert name in (error["message"] if route.startswith("/v1") else error)


def test_options_that_change_nothing_are_taken(server):
    idle = {"n": 1, "user": "me", "logit_bias": {}, "tools": [], "stop": None, "parallel_tool_calls": False}
    assert post(server, CHAT, SHORT | idle).json()["usage"]["completion_tokens"] == 2
    body = b"\xef\xbb\xbf" + json.dumps(SHORT, indent=1).replace("\n", "\r\n").encode()
    assert post(server, CHAT, data=body).status_code == 200


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "not valid JSON"),
        (b"[]", 400, "JSON object"),
        (b'{"temperature": NaN}', 400, "NaN"),
        (b"\xff\xff\xff", 400, "not valid JSON"),
        (b'{"a":' * 70 + b"1" + b"}" * 70, 400, "64 levels"),
        (b"[" * 100_000, 400, "64 levels"),
        (b" " * (MAX_BODY_BYTES + 1), 413, "8 MiB"),
        (iter([b" " * MAX_BODY_BYTES, b" "]), 413, "8 MiB"),
    ],
    ids=range(8),
)
def test_a_bad_body_is_refused(server, body, status, cause):
    response = post(server, OLLAMA, data=body)
    assert (response.status_code, cause in response.json()["error"]) == (status, True)


def test_no_request_can_name_a_file(server):
    for name in str(resolve_source(TINY)), TINY, "../models", "HuggingFaceTB/SmolLM2-135M-Instruct", "a\0b":
        for route in CHAT, OLLAMA, "/api/show":
            assert post(server, route, {"model": name, "messages": HELLO}).status_code == 404
    assert post(server, "/api/pull", {"model": "x"}).json() == {
        "error": "POST '/api/pull' is not implemented"
    }


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "LOCALHOST:80"}, 200),
        ({"Host": "[::1]:8080"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "localhost.rebound.example"}, 403),
        ({"Origin": "http://localhost:3000"}, 200),
        ({"Origin": "https://lab.example"}, 200),
        ({"Origin": "http://localhost.rebound.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_host_and_origin_are_checked(server, headers, status):
    response = post(server, CHAT, SHORT, headers=headers)
    assert response.status_code == status
    assert response.headers.get("access-control-allow-origin") == (
        (status == 200 and headers.get("Origin")) or None
    )


def test_another_address_needs_a_key_and_a_key_is_enforced(server):
    with pytest.raises(BankmlError, match="needs an API key"):
        bankml.serve(TINY, "0.0.0.0", 0)
    with pytest.raises(BankmlError, match="cannot listen"):
        bankml.serve(TINY, port=urlsplit(server.url).port)
    with bankml.serve(TINY, port=0, threads=1, api_key="s3cret") as locked:
        keys = {"": 401, "Bearer wrong": 401, "Bearer é": 401, "Basic s3cret": 401, "bearer s3cret": 200}
        for key, status in keys.items():
            assert post(locked, CHAT, SHORT, headers={"Authorization": key}).status_code == status
        assert (requests.get(f"{locked.url}/api/tags").status_code, under_way(locked)) == (401, 0)


def test_health_answers_while_the_queue_fills_and_a_client_that_leaves_gives_up_its_place():
    with held_server(queue=1) as (server, turnstile):
        running = sent(server, CHAT, SHORT)
        wait_until(lambda: turnstile.passes == 1)
        waiting = sent(server, CHAT, SHORT)
        wait_until(lambda: under_way(server) == 2)
        refused = post(server, CHAT, SHORT), post(server, OLLAMA, {"messages": HELLO})
        assert [(each.status_code, each.headers["Retry-After"]) for each in refused] == [
            (429, "1"),
            (503, "1"),
        ]
        waiting.close()
        wait_until(lambda: under_way(server) == 1)
        turnstile.open.set()
        assert (running.getresponse().status, turnstile.passes) == (200, 2)


@pytest.mark.parametrize(("stream", "words"), [(True, 1), (False, 1), (False, 1500)])
def test_a_client_that_hangs_up_stops_its_generation_and_its_prompt(stream, words):
    with held_server() as (server, turnstile):
        messages = [{"role": "user", "content": " the" * words}]
        connection = sent(server, CHAT, {"messages": messages, "stream": stream, "max_tokens": 4000})
        wait_until(lambda: turnstile.passes == 1)
        connection.close()
        wait_until(server._worker._jobs[0].cancelled.is_set)
        turnstile.open.set()
        wait_until(lambda: under_way(server) == 0)
        assert turnstile.passes == 1
        assert post(server, CHAT, SHORT).status_code == 200


def test_a_kernel_that_raises_costs_one_request():
    failures = [ZeroDivisionError(), ZeroDivisionError()]

    def fail():
        if failures:
            raise failures.pop()

    with bankml.serve(bankml.load(TINY, {"swiglu": python_swiglu(fail)}, threads=1), port=0) as server:
        assert post(server, CHAT, SHORT).json()["error"]["type"] == "server_error"
        assert "ZeroDivisionError" in post(server, OLLAMA, {"messages": HELLO}).json()["error"]
        assert post(server, CHAT, SHORT).json()["receipt"]["kernels"]["swiglu"] == ["python"]


def test_32_clients_get_their_own_answers_or_a_clean_refusal_and_memory_stays_flat():
    engine = bankml.load(TINY, {"attention": "reference"}, 1, 128)  # whose bits no batching changes
    asked = [[{"role": "user", "content": f"Client {number}"}] for number in range(32)]
    expected = [engine.chat(each, max_tokens=24, seed=number).text for number, each in enumerate(asked)]
    assert len(set(expected)) == 32

    def client(number):
        rng, (seed, messages) = random.Random(number), (number % 32, asked[number % 32])
        route, options = rng.choice([CHAT, OLLAMA]), {"seed": seed}
        body = options | {"max_tokens": 24} if route == CHAT else {"options": options | {"num_predict": 24}}
        connection = sent(server, route, body | {"messages": messages, "stream": True})
        try:
            if (hangs_up := rng.random()) < 0.1:
                return "hung up"
            response = connection.getresponse()
            if response.status != 200:
                assert (response.status, "busy" in str(json.load(response))) == (
                    429 if route == CHAT else 503,
                    True,
                )
                return "refused"
            if hangs_up < 0.3:
                return response.readline() and "hung up"
            lines = [json.loads(line.removeprefix(b"data: ")) for line in response if b"{" in line]
            parts = (line["choices"][0]["delta"] if route == CHAT else line["message"] for line in lines)
            assert "".join(part.get("content", "") for part in parts) == expected[seed]
            return "answered"
        finally:
            connection.close()

    with bankml.serve(engine, port=0, queue=8) as server, ThreadPoolExecutor(32) as pool:
        outcomes, resident, objects = [], [], []
        for wave in range(4):
            outcomes += pool.map(client, range(320 * wave, 320 * (wave + 1)))
            wait_until(lambda: under_way(server) == 0)
            gc.collect()
            resident.append(psutil.Process().memory_info().rss)
            objects.append(len(gc.get_objects()))
    assert set(outcomes) == {"answered", "refused", "hung up"}
    assert resident[-1] - resident[1] < 20e6
    assert objects[-1] - objects[1] < 20_000
