"""Any llama-bench program as a further contender, through its JSON output."""

import json
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from bankml.bench.lineup import unused_label
from bankml.bench.records import Positive
from bankml.errors import BankmlError

PeerSpec = str | os.PathLike[str]
MAX_LAUNCH_SECONDS = 1800
_MAX_HELP_SECONDS, _MAX_QUOTED = 60, 240
# Some forks print to standard output while they load, in the middle of the JSON array.
_RESULT_START = re.compile(r'\{\s*"build_commit"')
_FOLDERS = re.compile(r"""[^\s'"=(]*/""")


class _Result(BaseModel):
    build_commit: str
    n_threads: int
    n_gen: int
    backends: str = ""
    samples_ns: Annotated[list[Positive], Field(min_length=1)]


@dataclass(frozen=True)
class Sample:
    ns: int
    depth: int  # at which it really started
    build: str


@dataclass(frozen=True)
class Peer:
    label: str
    program: Path
    arguments: tuple[str, ...]

    def prefill(self, model: Path, threads: int, tokens: int) -> Sample:
        """The second of two prompts, as some forks warm up on one token only."""
        cold = ["--no-warmup"] * self._offers("--no-warmup")
        return self._sample(model, threads, 0, 0, ["-p", tokens, "-n", 0, "-r", 2, *cold])

    def decode(self, model: Path, threads: int, tokens: int, depth: int) -> Sample:
        if self._offers("--n-depth"):
            return self._sample(model, threads, tokens, depth, ["-p", 0, "-n", tokens, "-d", depth, "-r", 1])
        if self._offers("-gp"):
            test = ["-p", 0, "-n", 0, "-gp", f"{depth},{tokens}", "-r", 1]
            return self._sample(model, threads, tokens, depth, test)
        return self._sample(model, threads, tokens, 0, ["-p", 0, "-n", tokens, "-r", 1])

    def _offers(self, option: str) -> bool:
        return option in self._options

    @cached_property
    def _options(self) -> set[str]:
        shown = self._launch(["--help"], None, _MAX_HELP_SECONDS)
        return set(re.findall(r"(?<!\S)--?[\w-]+", shown.stdout + shown.stderr))

    def _sample(self, model: Path, threads: int, decoded: int, depth: int, test: list[Any]) -> Sample:
        # From the model's folder, because llama-bench splits a path at its commas.
        words = ["-m", model.name, "-t", threads, "-ngl", 0, "-o", "json", *test, *self.arguments]
        done = self._launch(list(map(str, words)), model.parent, MAX_LAUNCH_SECONDS)
        if done.returncode:
            lines = done.stderr.strip().splitlines() or ["nothing"]
            said = next((line for line in reversed(lines) if "error" in line.lower()), lines[-1])
            raise BankmlError(f"it exited with status {done.returncode} and said: {self._pathless(said)}")
        result = _only_result(done.stdout)
        if (result.n_threads, result.n_gen) != (threads, decoded):
            raise BankmlError("its arguments changed the number of threads or tokens")
        build = [result.build_commit, *(result.backends and [f"({result.backends})"]), *self.arguments]
        return Sample(result.samples_ns[-1], depth, self._pathless(" ".join(build)))

    def _launch(self, words: list[str], cwd: Path | None, seconds: float) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                [self.program, *words],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                cwd=cwd,
                timeout=seconds,
            )
        except subprocess.TimeoutExpired:
            raise BankmlError(f"it was still running after {seconds:g} s") from None
        except OSError as error:
            raise BankmlError(f"it could not be started: {error.strerror}") from error

    def _pathless(self, text: str) -> str:
        """Known paths go first, as they may hold spaces."""
        for word in (str(self.program), *self.arguments):
            text = text.replace(word, word.rpartition("/")[2])
        return _FOLDERS.sub("", text)[:_MAX_QUOTED]


def peers_of(specs: PeerSpec | Sequence[PeerSpec], taken: Collection[str]) -> list[Peer]:
    """Each is a path, or "[NAME=]PATH [ARGUMENTS]" with a shell's quoting. No shell runs."""
    listed = [specs] if isinstance(specs, str | os.PathLike) else specs
    if not isinstance(listed, Sequence) or not all(isinstance(spec, str | os.PathLike) for spec in listed):
        raise BankmlError(f"peers must be paths or command lines of llama-bench programs, not {specs!r}")
    peers: list[Peer] = []
    for peer in map(_parsed, listed):
        peers.append(replace(peer, label=unused_label(peer.label, [*taken, *(p.label for p in peers)])))
    return peers


def _parsed(spec: PeerSpec) -> Peer:
    text = os.fspath(spec)
    if program := _program(text):
        return Peer("peer", program, ())
    named = re.fullmatch(r"\s*([\w.+-]+)=(.*)", text, re.DOTALL)
    try:
        path, *arguments = shlex.split(named[2] if named else text) or [""]
    except ValueError as error:
        raise BankmlError(f"cannot read the peer {text!r}: {error}") from error
    if not (program := _program(path)):
        raise BankmlError(f"the peer {path!r} is not a program; give the path of a llama-bench")
    return Peer(named[1] if named else "peer", program, tuple(arguments))


def _program(path: str) -> Path | None:
    found = shutil.which(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises for an unknown user)
    return Path(found).absolute() if found else None


def _only_result(output: str) -> _Result:
    starts = [match.start() for match in _RESULT_START.finditer(output)]
    if len(starts) != 1:
        raise BankmlError(f"it printed {len(starts)} results in llama-bench's JSON, where one was asked for")
    try:
        return _Result.model_validate(json.JSONDecoder().raw_decode(output, starts[0])[0])
    except ValueError:
        raise BankmlError("its result is not in llama-bench's JSON form") from None
