"""`bankml runs list|show|import|export`"""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd

from bankml import outputs
from bankml.bench.ab.records import AbRecord
from bankml.bench.records import RunRecord
from bankml.cli.common import Action, add_action, say
from bankml.errors import BankmlError
from bankml.history.archive import find_documents, given_documents, listing, result_of, save_measured
from bankml.history.documents import AbDocument, AnyDocument, Document
from bankml.history.series import series_of
from bankml.history.views import CASE_COLUMNS
from bankml.outputs import Kind, Output, text_in
from bankml.report.document import Block, Paragraph, Table
from bankml.report.frames import table_of
from bankml.report.plain import to_text
from bankml.store import Store

JSON_VERSION = 1
_MAX_LIMIT = 2**31 - 1
_RUN_HELP = "a run's id or its first digits, or a path"


def add_store_argument(parser: argparse.ArgumentParser, default: Any = None) -> None:
    parser.add_argument(
        "--store",
        default=default,
        metavar="STORE",
        help="a path or a PostgreSQL URL (default: BANKML_STORE, or a file in your data folder)",
    )


def store_measured(record: RunRecord | AbRecord, location: str | None, folder: Path, notes: TextIO) -> None:
    """The report is written by now, so a store that fails is only worth a warning."""
    try:
        store = Store(location)
        say(f"Stored it as run {save_measured(store, record).short_id} in {store.name}.", file=notes)
    except BankmlError as error:
        warning = f"bankml: the run was not stored: {error}. To add it later: bankml runs import {folder}"
        say(warning, file=sys.stderr)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # Taken before the action too, or argparse would print the URL, password and all, as a wrong action.
    add_store_argument(parser)
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    def action(name: str, function: Action, summary: str) -> argparse.ArgumentParser:
        subparser = add_action(actions, name, function, summary)
        add_store_argument(subparser, argparse.SUPPRESS)
        return subparser

    lister = action("list", _list, "list the stored runs, newest first")
    lister.add_argument("--model", metavar="TEXT", help="only models whose name holds this")
    lister.add_argument("--sweep", metavar="NAME", help="only the runs of this sweep")
    lister.add_argument("--limit", type=int, metavar="N", help="only the newest N")
    lister.add_argument("--json", action="store_true", help="print one JSON object")
    action("show", _show, "print a run's verdict and times").add_argument("id", metavar="RUN", help=_RUN_HELP)
    action("import", _import, "store runs from files: all of them, or none").add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="a run.json, an ab.json or their folder, or `llama-bench -o json` output",
    )
    exporter = action("export", _export, "write a run's JSON, and render its report again")
    exporter.add_argument("id", metavar="RUN", help=_RUN_HELP)
    exporter.add_argument("--out", metavar="DIR", help="default: bankml-report-ID")


def _list(arguments: argparse.Namespace) -> None:
    if arguments.limit is not None and not 1 <= arguments.limit <= _MAX_LIMIT:
        raise BankmlError(f"--limit must be from 1 to {_MAX_LIMIT:,}, not {arguments.limit}")
    store = Store(arguments.store)
    summaries = store.summaries(arguments.model, arguments.sweep, arguments.limit)
    if arguments.json:
        runs = [{k: v for k, v in asdict(summary).items() if k != "cell"} for summary in summaries]
        print(json.dumps({"version": JSON_VERSION, "runs": runs}, indent=2))
    elif summaries:
        rows = listing(summaries)
        rows["valid"] = rows["valid"].map({True: "yes", False: "no"})
        print(to_text([table_of(rows, {name: (name.upper(), "text") for name in rows.columns})]))
    else:
        say(f"No runs found in {store.name}.")


def _show(arguments: argparse.Namespace) -> None:
    for document in find_documents(arguments.id, arguments.store):
        facts = asdict(document.summary) | {"cell": None, "valid": None}
        blocks: list[Block] = [Paragraph(f"{name}: {value}") for name, value in facts.items() if value]
        blocks += [_times(document)] if isinstance(document, Document) else []
        print(to_text(blocks), end="\n\n")
        if result := result_of(document):
            print(result.verdict)


def _times(document: Document) -> Table:
    rows = pd.DataFrame(
        {
            **series.case._asdict(),
            "contender": series.contender,
            "ms": 1e3 * np.median(series.seconds),
            "samples": len(series.seconds),
            "kernels": series.kernel_names,
        }
        for series in series_of(document)
    )
    columns = {"contender": ("Contender", "text"), "ms": ("ms a token", "figures")}
    columns |= {"samples": ("Samples", "aligned"), "kernels": ("Kernels", "text")}
    return table_of(rows, CASE_COLUMNS | columns)


def _import(arguments: argparse.Namespace) -> None:
    store = Store(arguments.store)
    runs = [(found.summary, found.text) for file in arguments.files for found in given_documents(file)]
    added = store.add(runs)
    for row, new in zip(listing([summary for summary, _ in runs]).itertuples(), added, strict=True):
        print(f"{row.id}  {'added' if new else 'already stored'}: {row.model}")


def _export(arguments: argparse.Namespace) -> None:
    document, *others = find_documents(arguments.id, arguments.store)
    if others:
        raise BankmlError(f"{arguments.id} holds several runs; import it, and export one by its id")
    folder = Path(arguments.out or f"bankml-report-{document.short_id}").expanduser()
    say(f"Wrote {_write(document, folder, arguments.id)}")


def _write(document: AnyDocument, folder: Path, source: str) -> Path:
    # As it was stored, with any fields that this bankml does not know, so that it keeps its id.
    text = f"{document.text}\n".encode()
    if isinstance(document, AbDocument):
        from bankml.report.ab import result

        result.FILES.check(folder, [source], [result.RECORD_FILE])
        return result.export_ab(result.AbRun(document.content), folder, text)
    if isinstance(document.content, RunRecord):
        from bankml.report.run import FILES, RECORD_FILE, Run, export_run

        FILES.check(folder, [source], [RECORD_FILE])
        return export_run(Run(document.content), folder, text)
    output = Output(folder / "llama-bench.json", Kind("copy of llama-bench's results", _is_exported))
    outputs.write({output: text}, [source])
    return output.path


def _is_exported(path: Path) -> bool:
    """llama-bench's own JSON is indented."""
    text = text_in(path)
    compact = json.dumps(json.loads(text), separators=(",", ":"))
    return text == f"{compact}\n" and text.startswith("[{") and '"samples_ns":' in text
