"""`bankml.serve` and the Server that it returns."""

import ipaddress
import os
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from importlib.util import find_spec
from typing import Any

from bankml.engine import Engine
from bankml.errors import BankmlError, errors_as
from bankml.model.choice import Request
from bankml.server.registry import Registry
from bankml.server.worker import Worker
from bankml.text.checks import checked_count

DEFAULT_PORT, DEFAULT_QUEUE = 8080, 16
MAX_QUEUE, MAX_CONNECTIONS = 256, 512
_GRACE_SECONDS = 2


class Server(AbstractContextManager["Server"]):
    """It runs in the background until `stop`, or the end of a `with` block."""

    def __init__(self, app: Any, listener: socket.socket, worker: Worker, model: str) -> None:
        import uvicorn

        host, port = listener.getsockname()[:2]
        self.model, self.url = model, f"http://{f'[{host}]' if ':' in host else host}:{port}"
        config = uvicorn.Config(
            app,
            loop="asyncio",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            limit_concurrency=MAX_CONNECTIONS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        self._worker, self._uvicorn = worker, uvicorn.Server(config)
        self._thread = threading.Thread(target=self._uvicorn.run, args=([listener],), daemon=True)
        self._thread.start()
        while not self._uvicorn.started:
            if not self._thread.is_alive():
                raise BankmlError("the server did not start")
            time.sleep(0.01)

    def wait(self) -> None:
        while self._thread.is_alive():
            time.sleep(0.5)

    def stop(self) -> None:
        """Requests that are under way get an error."""
        self._worker.close()
        self._uvicorn.should_exit = True
        self._thread.join()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<Server of {self.model} at {self.url}{'' if self._thread.is_alive() else ', stopped'}>"


def require_libraries() -> None:
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise BankmlError('serving needs FastAPI and uvicorn: pip install "bankml[serve]"')


def serve(
    model: str | os.PathLike[str] | Engine,
    host: str = "127.0.0.1",
    port: int = DEFAULT_PORT,
    *,
    api_key: str | None = None,
    name: str | None = None,
    queue: int = DEFAULT_QUEUE,
    allow_hosts: Sequence[str] = (),
    allow_origins: Sequence[str] = (),
    kernels: Request | None = None,
    threads: int | None = None,
    context: int | None = None,
    kv: str | None = None,
) -> Server:
    """Serves a source, or an engine with its own kernels, and any imported model that a request names.

    `kernels`, `threads`, `context` and `kv` are for the models that the server loads itself.
    """
    require_libraries()
    from bankml.server.app import make_app
    from bankml.server.auth import Rules

    checked_count("port", port, 0, 65535)
    checked_count("queue", queue, 0, MAX_QUEUE)
    if api_key is not None and not (api_key.isascii() and api_key.isprintable() and api_key.strip()):
        raise BankmlError("an API key must be printable ASCII, and not empty")
    with ExitStack() as on_failure:
        listener = on_failure.enter_context(_listen(host, port, has_key=api_key is not None))
        address = listener.getsockname()[0]
        hosts, origins = (
            [names] if isinstance(names, str) else names for names in (allow_hosts, allow_origins)
        )
        is_local = ipaddress.ip_address(address).is_loopback
        rules = Rules(api_key and api_key.strip(), [host, *hosts] if is_local or hosts else None, origins)
        registry = Registry(
            model, name, {"kernels": kernels, "threads": threads, "context": context, "kv": kv}
        )
        worker = Worker(registry, queue)
        on_failure.callback(worker.close)
        server = Server(make_app(registry, worker, rules), listener, worker, registry.first_name)
        on_failure.pop_all()
    return server


def _listen(host: str, port: int, has_key: bool) -> socket.socket:
    with errors_as(f"cannot listen on {host!r}, port {port}", OSError, UnicodeError):
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not has_key and not ipaddress.ip_address(address[0]).is_loopback:
            raise BankmlError(f"{host} is not loopback, so it needs an API key; set BANKML_API_KEY")
        listener = socket.create_server(address, family=family)
    # asyncio does this only for sockets that it made. Without it, small chunks wait for each other.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
