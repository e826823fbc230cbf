import argparse
import os
import signal
import sys

from bankml.cli.common import options_named, say
from bankml.cli.kernel_choices import add_kernels_argument, add_kv_argument, request_of
from bankml.conformance.result import named_with_code
from bankml.engine import load
from bankml.errors import BankmlError
from bankml.model.choice import overrides_of
from bankml.server import DEFAULT_PORT, DEFAULT_QUEUE, serve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    source = add(
        "source",
        metavar="SOURCE",
        help="a model, as `bankml chat` takes it; imported ones are served too",
    )
    source.required = False  # --kernels may have taken it
    add("--host", default="127.0.0.1", help="any address but loopback needs a key (default: %(default)s)")
    add("--port", type=int, default=DEFAULT_PORT, help="0 picks a free one (default: %(default)s)")
    add("--api-key", help="other users can see a command line, so prefer BANKML_API_KEY")
    add("--name", help="what clients call the model (default: from its own name)")
    add_kernels_argument(parser)
    add("--threads", type=int, metavar="N")
    add_kv_argument(parser)
    add("--context", type=int, metavar="N", help="the most tokens in a conversation")
    add("--queue", type=int, default=DEFAULT_QUEUE, metavar="N", help="requests that may wait (%(default)s)")
    add("--allow-host", action="append", default=[], metavar="NAME", help="another Host header to accept")
    add("--allow-origin", action="append", default=[], metavar="URL", help="a web page that may call it")
    add("--benchmark", action="store_true", help="measure what serving costs, and exit")


def run(arguments: argparse.Namespace) -> int:
    if arguments.source is None:
        if len(arguments.kernels) < 2:
            raise BankmlError("name the model to serve, as in: bankml serve model.gguf")
        arguments.source = arguments.kernels.pop()  # of `--kernels exact model.gguf`
    loading = options_named(arguments, "threads", "context", "kv")
    loading["kernels"] = request_of(arguments.kernels)
    if arguments.benchmark:
        from bankml.server.overhead import overhead

        print(overhead(load(arguments.source, **loading)))
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with serve(
        arguments.source,
        arguments.host,
        arguments.port,
        api_key=arguments.api_key or os.environ.get("BANKML_API_KEY") or None,
        name=arguments.name,
        queue=arguments.queue,
        allow_hosts=arguments.allow_host,
        allow_origins=arguments.allow_origin,
        **loading,
    ) as server:
        for override in overrides_of(loading["kernels"], {}):
            if not isinstance(override.choice, str):
                say(f"{override.target}: {named_with_code(override.choice)}", file=sys.stderr)
        print(f"Serving {server.model} at {server.url}", flush=True)
        server.wait()
    raise BankmlError("the server stopped by itself")
