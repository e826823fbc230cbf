"""`bankml chat`: a conversation in the terminal, with kernels that can be swapped between turns."""

import argparse
import io
import re
import sys
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

from bankml.cli.common import options_named
from bankml.cli.kernel_choices import add_kernels_argument, add_kv_argument, request_of, split_target
from bankml.conformance.kernel_files import KernelFile, names_a_file
from bankml.engine import Engine, load
from bankml.engine.conversation import Conversation
from bankml.engine.settings import settings_of
from bankml.errors import BankmlError
from bankml.lab.conversations import conversation_of, usage_line
from bankml.model.choice import Choice, Request

HELP = """\
/kernels               show what runs where
/kernels CHOICE ...    swap: a set (fast, exact, reference), or TARGET=KERNEL such as q4_0=reference;
                       a kernel that --kernels gave from a file goes by its name
/reset                 start a new conversation
/quit                  leave; so does Ctrl-D. Ctrl-C abandons a reply."""
_OPTIONS = {
    "max_tokens": int,
    "temperature": float,
    "top_k": int,
    "top_p": float,
    "min_p": float,
    "repeat_penalty": float,
    "repeat_last_n": int,
    "seed": int,
}
_FROM_FILE = "by default the file's setting, or else llama.cpp's"
_HELP = {"max_tokens": "by default a reply may fill the context", "seed": "random by default"}
# A model's output must not steer the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a GGUF file, a Hugging Face folder or id, or synthetic:NAME:FORMAT")
    add_kernels_argument(parser)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--prefill-threads", type=int, help="for prompts; by default as --threads")
    add_kv_argument(parser)
    parser.add_argument("--context", type=int, help="the most tokens in a conversation")
    parser.add_argument("--system", help="the system prompt")
    parser.add_argument("--persona", metavar="FOLDER", help="chat as this persona, and add to its history")
    parser.add_argument("--thinking", action=argparse.BooleanOptionalAction, help="for templates that ask")
    for name, kind in _OPTIONS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, help=_HELP.get(name, _FROM_FILE))


def run(arguments: argparse.Namespace) -> int:
    options = options_named(arguments, *_OPTIONS)
    settings_of(options)  # a bad one should not wait for the model and a first question
    conversation = conversation_of(arguments.system, arguments.persona)
    engine = load(
        arguments.source,
        request_of(arguments.kernels),
        arguments.threads,
        arguments.context,
        prefill_threads=arguments.prefill_threads,
        kv=arguments.kv,
    )
    options["enable_thinking"] = arguments.thinking
    chat, interactive = _Chat(engine, options, conversation, _own(arguments.kernels)), sys.stdin.isatty()
    if not interactive and isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    _note(f"{engine!r}\n/help lists the commands.")
    while True:
        try:
            line = input("> " if interactive else "").strip()
            if line.lower() in ("/quit", "/exit"):
                return 0
            chat.take(line)
        except EOFError:
            return 0
        except UnicodeDecodeError as error:
            raise BankmlError(f"the input is not {error.encoding.upper()} text: {error.reason}") from error
        except (BankmlError, KeyboardInterrupt) as problem:
            if not interactive:  # nobody is there to try again
                raise
            _note(f"\n{problem}")


@dataclass
class _Chat:
    engine: Engine
    options: dict[str, Any]
    conversation: Conversation
    own: dict[str, Choice]  # the kernels from the command line's files, by what they may be called

    def take(self, line: str) -> None:
        match line.lower().split():
            case []:
                pass
            case ["/kernels", *choices]:
                self.engine = (
                    self.engine.with_kernels([*map(self._request, choices)]) if choices else self.engine
                )
                _note(repr(self.engine))
            case ["/reset"]:
                self.conversation.clear()
            case ["/help"]:
                _note(HELP)
            case [word, *_] if word.startswith("/") and word[1:].isalpha():
                # Sent to the model, a mistyped swap would leave the old kernels running unnoticed.
                raise BankmlError(f"{line!r} is not a command. They are:\n{HELP}")
            case _:
                self._answer(line)

    def _request(self, word: str) -> Request:
        target, choice = split_target(word)
        if choice in self.own:
            return {target: self.own[choice]} if target else self.own[choice]
        if names_a_file(choice):  # the input may be anybody's text, piped in
            raise BankmlError(
                "code runs only from a file that the command line names; start with --kernels FILE.py:NAME"
            )
        return {target or "*": choice}

    def _answer(self, text: str) -> None:
        messages = self.conversation.prompt(self.engine, text, self.options)
        with closing(self.engine.stream(messages, **self.options)) as stream:
            for channel, parts in groupby(stream.parts(), itemgetter(0)):
                out = sys.stderr if channel == "thinking" else sys.stdout  # a pipe gets only the answer
                for _, part in parts:
                    print(_CONTROL_CHARACTERS.sub("", part), end="", file=out, flush=True)
                if channel == "thinking":
                    _note("\n(end of thought)")
            reply = stream.finish()
        print(flush=True)
        self.conversation.add(text, reply)
        _note(usage_line(reply))


def _own(words: list[str]) -> dict[str, Choice]:
    files = (choice for _, choice in map(split_target, words) if names_a_file(choice))
    kernels = {choice: KernelFile.named(choice).load() for choice in files}
    return {name.lower(): kernel for choice, kernel in kernels.items() for name in (choice, kernel.name)}


def _note(text: str) -> None:
    print(text, file=sys.stderr)
