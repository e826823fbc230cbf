"""Any llama-bench program as a further contender, through its JSON output."""

import json
import math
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

from pydantic import BaseModel, ConfigDict, Field

from bankml.bench.kernel_sets import unused_label
from bankml.bench.records import Positive
from bankml.errors import BankmlError, errors_as

PeerSpec = str | os.PathLike[str]
MAX_LAUNCH_SECONDS = 1800
_MAX_HELP_SECONDS, _MAX_QUOTED = 60, 240
# Some forks print to standard output while they load, in the middle of the JSON array.
_RESULT_START = re.compile(r'\{\s*"build_commit"')
# ik_llama.cpp has a switch for each, where llama.cpp lists them in `backends`.
_BACKEND_SWITCHES = {"cuda": "CUDA", "vulkan": "Vulkan", "metal": "Metal", "sycl": "SYCL", "blas": "BLAS"}
_RATE_TOLERANCE = 1e-4  # rates are printed to six figures; half a token is allowed too
_FOLDERS = re.compile(r"""[^\s'"=(]*/""")


class _Result(BaseModel):
    model_config = ConfigDict(extra="allow")

    build_commit: str
    n_threads: int
    n_prompt: int | None = None
    n_gen: int
    n_depth: int | None = None
    backends: str = ""
    samples_ns: Annotated[list[Positive], Field(min_length=1)]
    samples_ts: list[float] | None = None

    @property
    def backend_names(self) -> str:
        switches = self.model_extra or {}
        return self.backends or ",".join(name for key, name in _BACKEND_SWITCHES.items() if switches.get(key))


@dataclass(frozen=True)
class _Test:
    """What a launch asks for, in the fields that its result repeats."""

    words: list[Any]
    n_prompt: int = 0
    n_gen: int = 0
    n_depth: int = 0

    @property
    def tokens(self) -> int:
        """That a sample times. A prompt before decoding only sets the depth."""
        return self.n_gen or self.n_prompt

    @property
    def depth(self) -> int:
        return self.n_depth + self.n_prompt * bool(self.n_gen)

    def check(self, result: _Result, threads: int) -> None:
        if (result.n_threads, result.n_gen) != (threads, self.n_gen):
            raise BankmlError("its arguments changed the number of threads or tokens")
        if result.n_prompt not in (None, self.n_prompt) or result.n_depth not in (None, self.n_depth):
            raise BankmlError("its arguments changed the prompt or the depth")
        if result.samples_ts is not None and not rates_fit(result.samples_ts, result.samples_ns, self.tokens):
            raise BankmlError(f"its samples_ts show that it did not time the {self.tokens} tokens asked for")


@dataclass(frozen=True)
class PeerSample:
    ns: int
    depth: int  # at which it really started
    build: str


@dataclass(frozen=True)
class Peer:
    label: str
    program: Path
    arguments: tuple[str, ...]

    def prefill(self, model: Path, threads: int, tokens: int) -> PeerSample:
        """The second of two prompts, as some forks warm up on one token only."""
        cold = ["--no-warmup"] * ("--no-warmup" in self._options)
        return self._sample(model, threads, _Test(["-p", tokens, "-n", 0, "-r", 2, *cold], n_prompt=tokens))

    def decode(self, model: Path, threads: int, tokens: int, depth: int) -> PeerSample:
        if "--n-depth" in self._options:
            test = _Test(["-p", 0, "-n", tokens, "-d", depth, "-r", 1], n_gen=tokens, n_depth=depth)
        elif "-gp" in self._options:
            test = _Test(
                ["-p", 0, "-n", 0, "-gp", f"{depth},{tokens}", "-r", 1], n_prompt=depth, n_gen=tokens
            )
        else:
            test = _Test(["-p", 0, "-n", tokens, "-r", 1], n_gen=tokens)
        return self._sample(model, threads, test)

    @cached_property
    def _options(self) -> set[str]:
        shown = self._launch(["--help"], None, _MAX_HELP_SECONDS)
        return set(re.findall(r"(?<!\S)--?[\w-]+", shown.stdout + shown.stderr))

    def _sample(self, model: Path, threads: int, test: _Test) -> PeerSample:
        # From the model's folder, because llama-bench splits a path at its commas.
        words = ["-m", model.name, "-t", threads, "-ngl", 0, "-o", "json", *test.words, *self.arguments]
        if "-dev" in self._options:  # with no layer on it, a GPU would still take a prompt's matmuls
            words += ["-dev", "none"]
        done = self._launch(list(map(str, words)), model.parent, MAX_LAUNCH_SECONDS)
        if done.returncode:
            lines = done.stderr.strip().splitlines() or ["nothing"]
            said = next((line for line in reversed(lines) if "error" in line.lower()), lines[-1])
            raise BankmlError(f"it exited with status {done.returncode} and said: {self._pathless(said)}")
        result = _only_result(done.stdout)
        test.check(result, threads)
        backends = [f"({result.backend_names})"] * bool(result.backend_names)
        build = [result.build_commit, *backends, *self.arguments]
        return PeerSample(result.samples_ns[-1], test.depth, self._pathless(" ".join(build)))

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


def peers_of(specs: PeerSpec | Sequence[PeerSpec], taken: Collection[str], kv: str = "F16") -> list[Peer]:
    """Each is a path, or "[NAME=]PATH [ARGUMENTS]" with a shell's quoting. No shell runs."""
    listed = [specs] if isinstance(specs, str | os.PathLike) else specs
    if not isinstance(listed, Sequence) or not all(isinstance(spec, str | os.PathLike) for spec in listed):
        raise BankmlError(f"peers must be paths or command lines of llama-bench programs, not {specs!r}")
    peers: list[Peer] = []
    for peer in map(_parsed, listed):
        label = unused_label(peer.label, [*taken, *(p.label for p in peers)])
        peers.append(replace(peer, label=label, arguments=(*_cache_arguments(kv, peer), *peer.arguments)))
    return peers


def _cache_arguments(kv: str, peer: Peer) -> list[str]:
    """A quantised cache needs flash attention. An option that is given twice would make two tests."""
    wanted = {
        ("-ctk", "--cache-type-k"): kv.lower(),
        ("-ctv", "--cache-type-v"): kv.lower(),
        ("-fa", "--flash-attn"): "1",
    }
    missing = ((names[0], value) for names, value in wanted.items() if not set(names) & set(peer.arguments))
    return [] if kv == "F16" else [word for pair in missing for word in pair]


def rates_fit(samples_ts: Any, samples_ns: Sequence[int], tokens: int) -> bool:
    """Whether llama-bench's own rates are those of `tokens` in each sample."""
    return (
        isinstance(samples_ts, list)
        and len(samples_ts) == len(samples_ns)
        and all(
            isinstance(rate, int | float)
            and abs(rate) < 2**64
            and math.isclose(rate * ns, 1e9 * tokens, rel_tol=_RATE_TOLERANCE, abs_tol=0.5e9)
            for rate, ns in zip(samples_ts, samples_ns, strict=True)
        )
    )


def _parsed(spec: PeerSpec) -> Peer:
    text = os.fspath(spec)
    if program := _program(text):
        return Peer("peer", program, ())
    named = re.fullmatch(r"\s*([\w.+-]+)=(.*)", text, re.DOTALL)
    with errors_as(f"cannot read the peer {text!r}", ValueError):
        path, *arguments = shlex.split(named[2] if named else text) or [""]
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
