"""The JSON that llama.cpp's `llama-bench` prints: one object for each test."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError

from bankml.bench.records import Count, Positive
from bankml.errors import BankmlError
from bankml.parsing import first_problem

MAX_TESTS = 10_000
_DERIVED = ("avg_ns", "stddev_ns", "avg_ts", "stddev_ts", "samples_ts", "test")


class Test(BaseModel):
    """The fields that bankml needs. The others differ from build to build, and count as settings."""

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
    def file_name(self) -> str:
        """The path may come from another system."""
        return self.model_filename.replace("\\", "/").rpartition("/")[2]

    @property
    def settings(self) -> dict[str, str]:
        return {name: str(value) for name, value in (self.model_extra or {}).items() if name not in _DERIVED}


@dataclass(frozen=True)
class LlamaBench:
    """The tests of one model, by one build, on one CPU."""

    tests: tuple[Test, ...]

    @cached_property
    def shared_settings(self) -> dict[str, str]:
        first, *others = (test.settings for test in self.tests)
        return {name: value for name, value in first.items() if all(own.get(name) == value for own in others)}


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
        case = (test.n_threads, test.n_prompt, test.n_gen, test.n_depth, *sorted(test.settings.items()))
        if case in own[-1]:
            own.append({})
        own[-1][case] = fields
    return [list(run.values()) for own in runs.values() for run in own]
