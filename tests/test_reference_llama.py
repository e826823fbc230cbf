import sys

import numpy as np
import psutil
import pytest

from bankml import BankmlError
from bankml.gguf import open_model, resolve_source
from bankml.reference.llama import LlamaCpp, LlamaSampler
from bankml.reference.llama_server import find_llama_server, llama_server
from bankml.text import Sampling

IDS = [5, 80, 33, 7, 120]

STAND_IN_SERVER = """
import json, os, sys
from http.server import BaseHTTPRequestHandler, HTTPServer

def option(name):
    return sys.argv[sys.argv.index(name) + 1]

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path in ("/health", "/apply-template") else 404)
        self.end_headers()
        answer = {"prompt": open(option("--chat-template-file")).read(), "pid": os.getpid()}
        self.wfile.write(json.dumps(answer | {"host": option("--host")}).encode())

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()

if option("--model") == "broken":
    sys.exit("no such model")
HTTPServer((option("--host"), int(option("--port"))), Handler).serve_forever()
"""


@pytest.fixture(scope="module")
def path():
    return resolve_source("synthetic:tiny-qwen3:Q8_0", progress=False)


def test_logits_match_the_bindings_own_high_level_class(path):
    import llama_cpp

    with LlamaCpp(path) as model:
        logits = model.feed(IDS)
    theirs = llama_cpp.Llama(str(path), n_threads=1, n_threads_batch=1, flash_attn=True, verbose=False)
    theirs.eval(IDS)
    expected = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(theirs.ctx, -1), logits.shape).copy()
    theirs.close()
    assert logits.dtype == np.float32
    np.testing.assert_array_equal(logits, expected)


def test_it_is_quiet_and_keeps_llama_cpps_defaults(path, capfd):
    import llama_cpp

    with LlamaCpp(path, context=4096) as model:
        assert (llama_cpp.llama_n_batch(model._context), llama_cpp.llama_n_ubatch(model._context)) == (
            2048,
            512,
        )
    with LlamaCpp(path, capture="*") as model:
        model.feed(IDS)
        assert "FLASH_ATTN_EXT" in {node.op for node in model.nodes}
    assert capfd.readouterr() == ("", "")


def test_feeding_continues_and_reset_starts_again(path):
    with LlamaCpp(path) as model:
        first, second = model.feed(IDS), model.feed(IDS)
        assert model.position == 10
        assert not np.array_equal(first, second)
        model.reset()
        np.testing.assert_array_equal(model.feed(np.array(IDS)), first)


@pytest.mark.slow
def test_a_prompt_longer_than_one_batch(path):
    ids = np.random.default_rng(0).integers(0, 256, 2060)
    with LlamaCpp(path, context=2060) as model:
        whole = model.feed(ids)
        model.reset()
        model.feed(ids[:2048])
        np.testing.assert_array_equal(model.feed(ids[2048:]), whole)


def test_captured_tensors_hold_the_models_values(path):
    with (
        LlamaCpp(path) as plain,
        LlamaCpp(path, capture=["*embd", "l_out-*", "Qcur-0", "result_output"]) as model,
    ):
        logits = model.feed(IDS)
        np.testing.assert_array_equal(logits, plain.feed(IDS))
        captured, nodes = model.captured, model.nodes
    embeddings = open_model(path).tensors["token_embd.weight"].values()
    np.testing.assert_array_equal(nodes[0].values, embeddings[IDS])
    np.testing.assert_array_equal(captured["result_output"], logits[None])
    assert captured["l_out-0"].shape == (len(IDS), embeddings.shape[1])
    queries = [node for node in nodes if node.name == "Qcur-0"]
    assert (queries[0].op, queries[-1].op, captured["Qcur-0"].ndim) == ("MUL_MAT", "ROPE", 3)


def test_bad_input_is_an_error_and_changes_nothing(path):
    with LlamaCpp(path, context=8) as model:
        for ids in [], [-1], [model.size], [1.5], "ab", [1] * 9:
            with pytest.raises(BankmlError):
                model.feed(ids)
        assert model.position == 0
        assert np.isfinite(model.feed([1] * 8)).all()
    with pytest.raises(BankmlError, match="closed"):
        model.tokenize("a")
    with LlamaCpp(path, vocab_only=True) as model, pytest.raises(BankmlError, match="vocab_only"):
        model.feed([1])
    with LlamaSampler(Sampling(), 4) as sampler, pytest.raises(BankmlError, match="shape"):
        sampler.sample(np.zeros(5))


def test_a_model_that_cannot_be_opened_is_an_error(path, tmp_path):
    (tmp_path / "page.gguf").write_text("<html></html>")
    with pytest.raises(BankmlError, match=r"could not load.*magic"):
        LlamaCpp(tmp_path / "page.gguf")
    with pytest.raises(BankmlError, match="no file"):
        LlamaCpp(tmp_path / "absent.gguf")
    with pytest.raises(BankmlError, match="threads"):
        LlamaCpp(path, threads=0)


def test_the_server_is_started_on_loopback_and_always_stopped(tmp_path, monkeypatch):
    program = tmp_path / "server"
    program.write_text(f"#!{sys.executable}\n{STAND_IN_SERVER}")
    program.chmod(0o755)
    monkeypatch.setenv("BANKML_LLAMA_SERVER", str(program))
    with llama_server("model", template="the template") as server:
        health = server.request("/health")
        assert health["host"] == "127.0.0.1"
        assert server.apply_template([]) == "the template"
        with pytest.raises(BankmlError, match="404"):
            server.request("/other")
    assert not psutil.pid_exists(health["pid"])
    with pytest.raises(BankmlError, match="no such model"), llama_server("broken"):
        pass


def test_a_missing_server_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("BANKML_LLAMA_SERVER", raising=False)
    assert find_llama_server() is None
    with pytest.raises(BankmlError, match="not on PATH"), llama_server("model"):
        pass
    monkeypatch.setenv("BANKML_LLAMA_SERVER", str(tmp_path / "absent"))
    with pytest.raises(BankmlError, match="not a program"):
        find_llama_server()


def test_rewinding_forgets_tokens_and_an_origin_moves_them(path):
    with LlamaCpp(path, capture="Kcur-0") as model:
        model.feed(IDS[:2])
        expected = model.feed(IDS[2:])
        keys = model.captured["Kcur-0"]
        model.feed([9, 9])
        model.rewind(2)
        np.testing.assert_array_equal(model.feed(IDS[2:]), expected)
        model.reset(origin=2)
        model.feed(IDS[2:])
        np.testing.assert_array_equal(model.captured["Kcur-0"], keys)
        with pytest.raises(BankmlError, match="cannot rewind 3 tokens to 4"):
            model.rewind(4)
