"""Runs llama.cpp's llama-server on loopback, as an oracle for chat templates and token counts."""

import http.client
import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bankml.errors import BankmlError

_HOST = "127.0.0.1"
_START_SECONDS = 120


@dataclass(frozen=True)
class LlamaServer:
    port: int
    api_key: str = field(repr=False)

    def request(self, route: str, body: Any = None) -> Any:
        """Posts `body` as JSON, or gets `route` if there is none, and returns the JSON answer."""
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.api_key}"}
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        try:
            with closing(http.client.HTTPConnection(_HOST, self.port, timeout=600)) as connection:
                connection.request(method, route, data, headers)
                response = connection.getresponse()
                answer = response.read().decode()
        except (OSError, http.client.HTTPException) as error:
            raise BankmlError(f"llama-server did not answer {route}: {error}") from error
        if response.status != 200:
            raise BankmlError(f"llama-server answered {route} with {response.status}: {answer!r}")
        return json.loads(answer)

    def apply_template(
        self, messages: Any, tools: Any = None, add_generation_prompt: bool = True, **variables: Any
    ) -> str:
        """The prompt's text, without its leading BOS if the vocabulary adds one itself."""
        body = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        body |= {"chat_template_kwargs": variables} | ({"tools": tools} if tools else {})
        return self.request("/apply-template", body)["prompt"]


def find_llama_server() -> str | None:
    """The program that BANKML_LLAMA_SERVER names, or else llama-server on PATH, if there is one."""
    named = os.environ.get("BANKML_LLAMA_SERVER")
    program = shutil.which(named or "llama-server")
    if named and program is None:
        raise BankmlError(f"BANKML_LLAMA_SERVER is {named!r}, which is not a program")
    return program


def require_llama_server() -> str:
    if (program := find_llama_server()) is None:
        raise BankmlError("llama-server is not on PATH, and BANKML_LLAMA_SERVER does not name it")
    return program


@contextmanager
def llama_server(
    model: str | os.PathLike[str], template: str | None = None, arguments: Sequence[str] = ()
) -> Iterator[LlamaServer]:
    """Serves `model` for the length of the block, with the Jinja source `template` in place of its own."""
    program = require_llama_server()
    with socket.create_server((_HOST, 0)) as probe:
        server = LlamaServer(probe.getsockname()[1], secrets.token_hex(16))
    # The user's LLAMA_ARG_* variables would silently change the oracle.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
    environment["LLAMA_ARG_DEVICE"] = "none"  # a GPU build stays on the CPU
    environment["LLAMA_API_KEY"] = server.api_key
    with tempfile.TemporaryDirectory() as folder:
        log, template_file = Path(folder, "log"), Path(folder, "template.jinja")
        command = [program, "--model", os.fspath(model), "--host", _HOST, "--port", str(server.port)]
        # Without the last flag, a final assistant message would be continued rather than closed.
        command += ["--ctx-size", "4096", "--parallel", "1", "--jinja", "--no-prefill-assistant", *arguments]
        if template is not None:
            template_file.write_bytes(template.encode())
            command += ["--chat-template-file", str(template_file)]
        with log.open("wb") as output:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment
            )
        try:
            _wait_until_ready(server, process, log)
            yield server
        finally:
            process.kill()
            process.wait()


def _wait_until_ready(server: LlamaServer, process: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(BankmlError):
            server.request("/health")
            return
        time.sleep(0.05)
    outcome = f"was not ready in {_START_SECONDS} s" if process.poll() is None else "stopped as it started"
    raise BankmlError(f"llama-server {outcome}; its log ends: {log.read_text(errors='replace')[-600:]!r}")
