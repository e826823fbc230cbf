"""Clients for a server on loopback, and ways to steer its model."""

import threading
import time
from contextlib import contextmanager

import ollama
import openai
import requests

import bankml
from bankml.engine import generation
from support.engine import TINY, python_swiglu


def clients(server, key="unused"):
    return (
        openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0),
        ollama.Client(server.url, headers={"Authorization": f"Bearer {key}"}),
    )


def post(server, route, body=None, **options):
    return requests.post(server.url + route, json=body, timeout=120, **options)


def under_way(server):
    return requests.get(f"{server.url}/health", timeout=120).json()["requests"]


def wait_until(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def make_it_say(monkeypatch, tokenizer, text):
    ids = [*tokenizer.encode(text, special=True), tokenizer.eos]

    class Scripted:
        def __init__(self, *_):
            self.seed, self._ids = 0, iter(ids)

        def sample(self, logits):
            return next(self._ids)

    monkeypatch.setattr(generation, "Sampler", Scripted)


class Turnstile:
    """Counts forward passes, and holds them while it is not `open`."""

    def __init__(self):
        self.open, self.passes = threading.Event(), 0

    def __call__(self):
        self.passes += 1
        assert self.open.wait(120)


@contextmanager
def held_server(**options):
    turnstile = Turnstile()
    engine = bankml.load(TINY, {"blk.0.swiglu": python_swiglu(turnstile)}, threads=1)
    with bankml.serve(engine, port=0, **options) as server:
        try:
            yield server, turnstile
        finally:
            turnstile.open.set()
