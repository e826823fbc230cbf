"""The JSON that llama.cpp's `llama-bench` prints: one object for each test."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError

from bankml.bench.peers import rates_fit
from bankml.bench.records import Count, Positive
from bankml.errors import BankmlError
from bankml.parsing import first_problem

MAX_TESTS = 10_000
# Builds add results of their own, such as rss_hwm_mib. No setting has a unit in its name, or a fraction.
_RESULT = re.compile(r"test|(avg|stddev|samples)_.*|.*_(ns|us|ms|ts|bytes|[kmg]i?b)", re.IGNORECASE)
_DECODE_AFTER_PROMPT = re.compile(r"tg\d+@pp\d+")
# ik_llama.cpp can print lines while it loads a model, which land between the array's objects.
_LOADING_NOTES = re.compile(r"^(\[\r?\n|  \})[A-Za-z=][^{}\[\]]*?\n(?=  \{|,\r?\n)", re.MULTILINE)


class Test(BaseModel):
    """The fields that bankml needs. The others differ from build to build: settings, and results."""

    model_config = ConfigDict(frozen=True, extra="allow", protected_namespaces=())

    build_commit: str
    build_number: int
    cpu_info: str
    model_filename: str
    model_type: str
    model_size: Count
    model_n_params: Count
    n_threads: Positive
    n_prompt: Count
    n_gen: Count
    n_depth: Count = 0
    test_time: AwareDatetime
    samples_ns: Annotated[tuple[Positive, ...], Field(min_length=1)]

    @property
    def prompt_is_untimed(self) -> bool:
        """As with ik_llama.cpp's `-gp`. Its `-pg` gives the same counts, and times both."""
        if label := self._extra.get("test"):
            return bool(_DECODE_AFTER_PROMPT.fullmatch(str(label)))
        return bool(
            self.n_prompt and self.n_gen and "samples_ts" in self._extra and self.rates_fit(self.n_gen)
        )

    @property
    def tokens(self) -> int:
        """That a sample timed."""
        return self.n_gen + self.n_prompt * (not self.prompt_is_untimed)

    @property
    def depth(self) -> int:
        return self.n_depth + self.n_prompt * self.prompt_is_untimed

    def rates_fit(self, tokens: int) -> bool:
        """Whether the program's own rates, if it gave any, are those of this many tokens a sample."""
        rates = self._extra.get("samples_ts")
        return rates is None or rates_fit(rates, self.samples_ns, tokens)

    @property
    def file_name(self) -> str:
        """The path may come from another system."""
        return self.model_filename.replace("\\", "/").rpartition("/")[2]

    @cached_property
    def settings(self) -> dict[str, str]:
        """A switch is 0 or 1, as some builds print numbers where others print booleans."""
        return {
            name: str(int(value) if isinstance(value, bool) else value)
            for name, value in self._extra.items()
            if isinstance(value, str | int) and not _RESULT.fullmatch(name)
        }

    @property
    def work(self) -> tuple[int, int, int, int]:
        """Threads, timed prompt tokens, decoded tokens and depth."""
        return self.n_threads, self.tokens - self.n_gen, self.n_gen, self.depth

    @property
    def _extra(self) -> dict[str, Any]:
        return self.model_extra or {}


@dataclass(frozen=True)
class LlamaBench:
    """The tests of one model, by one build, on one CPU."""

    tests: tuple[Test, ...]

    @cached_property
    def settings(self) -> dict[str, str]:
        """Every value that each takes, in an order that does not depend on the file's."""
        values: dict[str, dict[str, None]] = defaultdict(dict)
        for test in sorted(self.tests, key=lambda test: (test.work, sorted(test.settings.items()))):
            for name, value in test.settings.items():
                values[name][value] = None
        return {name: " then ".join(each) for name, each in values.items()}

    @cached_property
    def varied(self) -> set[str]:
        """The settings that tell apart tests of the same work, such as flash_attn after `-fa 0,1`."""
        first: dict[tuple, dict[str, str]] = {}
        return {
            name
            for test in self.tests
            for name, _ in test.settings.items() ^ first.setdefault(test.work, test.settings).items()
        }


def without_loading_notes(text: str) -> str:
    return _LOADING_NOTES.sub(r"\1", text)


def parse_tests(objects: Sequence[Any], origin: str) -> tuple[Test, ...]:
    if len(objects) > MAX_TESTS:
        raise BankmlError(f"{origin} holds over {MAX_TESTS:,} tests; split it")
    tests = []
    for number, fields in enumerate(objects, 1):
        try:
            tests.append(Test.model_validate(fields))
        except ValidationError as error:
            raise BankmlError(
                f"{origin} is neither a run.json nor llama-bench's JSON: in item {number}, "
                f"{first_problem(error)}"
            ) from error
        if not tests[-1].n_prompt + tests[-1].n_gen:
            raise BankmlError(f"test {number} of {origin} has no tokens")
    return tuple(tests)


def split_runs(objects: Sequence[Any], origin: str) -> list[list[Any]]:
    """One invocation can cover several models, and one file several invocations.

    A test that was met before starts a new run, so appending to a file leaves its earlier runs as they were.
    """
    runs: dict[tuple, list[dict[tuple, Any]]] = defaultdict(lambda: [{}])
    for fields, test in zip(objects, parse_tests(objects, origin), strict=True):
        own = runs[test.model_filename, test.model_size, test.build_commit, test.cpu_info]
        # Only these tests can be read in two ways.
        if test.n_prompt and test.n_gen and not test.rates_fit(test.tokens):
            raise BankmlError(
                f"in {origin}, the samples_ts of the test with n_prompt {test.n_prompt} and n_gen "
                f"{test.n_gen} are not those of {test.tokens} tokens a sample, so what it timed is not known"
            )
        case = (*test.work, *sorted(test.settings.items()))
        if case in own[-1]:
            own.append({})
        own[-1][case] = fields
    return [list(run.values()) for own in runs.values() for run in own]
