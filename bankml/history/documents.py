"""Files and records as the store keeps them: the whole JSON, and a summary to list it by."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from bankml.bench.ab import records as ab
from bankml.bench.records import MAX_RUN_BYTES, RunRecord, parse_record, to_json
from bankml.errors import BankmlError, errors_as
from bankml.files import trying_to
from bankml.history.llama_bench import LlamaBench, parse_tests, split_runs, without_loading_notes
from bankml.report.ab.wording import subject as ab_subject
from bankml.report.document import printable
from bankml.report.wording import subject
from bankml.store import Summary

BANKML, LLAMA_BENCH = "bankml", "llama-bench"
SHORT_ID_DIGITS = 10
_RECORD_FILES = "run.json", "ab.json"
_MAX_NAME_LENGTH = 200
_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # joined files each bring their byte order mark


@dataclass(frozen=True)
class _Stored:
    summary: Summary
    text: str

    @property
    def short_id(self) -> str:
        return self.summary.id[:SHORT_ID_DIGITS]


@dataclass(frozen=True)
class Document(_Stored):
    """Timings that can be set against another run's."""

    content: RunRecord | LlamaBench


@dataclass(frozen=True)
class AbDocument(_Stored):
    content: ab.AbRecord


AnyDocument = Document | AbDocument


def run_records(documents: Iterable[Document]) -> list[RunRecord]:
    """Of those that bankml measured."""
    return [document.content for document in documents if isinstance(document.content, RunRecord)]


def read_documents(path: Path) -> list[AnyDocument]:
    """The runs in a run.json, an ab.json, their folder, or llama-bench's output as `json` or `jsonl`."""
    with trying_to(f"read {path}"):
        if path.is_dir():
            files = [file for name in _RECORD_FILES if (file := path / name).exists()] or [path / "run.json"]
            return [document for file in files for document in _read_file(file)]
    return _read_file(path)


def _read_file(path: Path) -> list[AnyDocument]:
    try:
        with trying_to(f"read {path}"), path.open("rb") as file:
            data = file.read(MAX_RUN_BYTES + 1)
        if len(data) > MAX_RUN_BYTES:
            raise BankmlError(f"{path} is over {MAX_RUN_BYTES // 2**20} MiB, too large to be a run")
        # As json.loads reads bytes: Windows PowerShell redirects output as UTF-16.
        values = list(_json_values(without_loading_notes(data.decode(json.detect_encoding(data)))))
        if len(values) == 1 and isinstance(values[0], dict) and "version" in values[0]:
            return [_run_document(values[0], str(path))]
        objects = [item for value in values for item in (value if isinstance(value, list) else [value])]
        if not objects:
            raise BankmlError(f"{path} holds no runs")
        return [_llama_bench_document(run) for run in split_runs(objects, str(path))]
    except UnicodeError as error:
        raise BankmlError(f"{path} is not UTF-8 or UTF-16 text") from error
    except (ValueError, RecursionError) as error:
        raise BankmlError(
            f"{path} is cut short or is not JSON ({error}). Give a run.json, or the standard output alone of "
            "`llama-bench -o json`"
        ) from error


def record_document(record: RunRecord | ab.AbRecord) -> AnyDocument:
    return _run_document(json.loads(to_json(record)), "the run")


def stored_document(summary: Summary, text: str) -> AnyDocument:
    origin = f"run {summary.id[:SHORT_ID_DIGITS]}"
    if summary.kind == ab.AB:
        return AbDocument(summary, text, ab.parse_record(text, origin))
    if summary.kind not in (BANKML, LLAMA_BENCH):
        raise BankmlError(f"{origin} is of the kind {summary.kind!r}; upgrade bankml to open it")
    if summary.kind == BANKML:
        return Document(summary, text, parse_record(text, origin))
    with errors_as(f"{origin} is damaged", ValueError):
        return Document(summary, text, LlamaBench(parse_tests(json.loads(text), origin)))


def _json_values(text: str) -> Iterator[Any]:
    decoder, end = json.JSONDecoder(), 0
    while start := _NOT_SPACE.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        yield value


def _run_document(value: Any, origin: str) -> AnyDocument:
    text = _compact(value)
    record = (ab.parse_record if value.get("kind") == ab.AB else parse_record)(text, origin)
    with errors_as(f"{origin} is damaged: 'created' is not a date", ValueError):
        created = _in_utc(datetime.fromisoformat(record.created))
    cpu = _column(record.machine.cpu or "") or None
    key, valid = _id(value), not record.invalid_reasons
    if isinstance(record, RunRecord):
        return Document(Summary(key, BANKML, created, _column(subject(record)), cpu, valid), text, record)
    return AbDocument(Summary(key, ab.AB, created, _column(ab_subject(record)), cpu, valid), text, record)


def _llama_bench_document(objects: list[Any]) -> Document:
    tests = parse_tests(objects, "the run")
    created = _in_utc(min(test.test_time for test in tests))
    model, cpu = _column(tests[0].file_name), _column(tests[0].cpu_info) or None
    return Document(
        Summary(_id(objects), LLAMA_BENCH, created, model, cpu), _compact(objects), LlamaBench(tests)
    )


def _compact(value: Any, sort_keys: bool = False) -> str:
    """ASCII, which every database can hold: PostgreSQL refuses a NUL, and all a lone surrogate."""
    return json.dumps(value, separators=(",", ":"), sort_keys=sort_keys)


def _id(value: Any) -> str:
    """The same however the file was indented, ordered or encoded."""
    return hashlib.sha256(_compact(value, sort_keys=True).encode()).hexdigest()


def _in_utc(moment: datetime) -> str:
    try:
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC).isoformat(timespec="seconds")
    except OverflowError as error:
        raise BankmlError(f"{moment} is not a date that a run can have") from error


def _column(text: str) -> str:
    return printable(text.strip()[:_MAX_NAME_LENGTH])
