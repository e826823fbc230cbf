"""`bankml persona`: one action for each thing that `bankml.persona` does."""

import argparse
import json
import sys
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

import bankml  # whose `persona` is imported on first use, so that --help needs no extra
from bankml import outputs
from bankml.cli.common import Action, add_action, options_named, say
from bankml.cli.runs import add_store_argument
from bankml.engine import load
from bankml.outputs import Output, json_kind

EXIT_ALTERED = 4
_ANY = "a persona's folder, or its JSON file"
_SCORE = json_kind("score", "inquiries", "before_voice", "after_voice", "imprint_delta", "imprinted")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    def action(name: str, function: Action, summary: str, *positional: str) -> argparse.ArgumentParser:
        own = add_action(actions, name, function, summary)
        for argument in positional:
            own.add_argument(argument, metavar=argument.upper(), help=_ANY if argument == "persona" else None)
        return own

    own = action("create", _create, "make a persona's folder", "folder", "persona")
    own.add_argument("--system", default="", help="a system prompt to use instead of the persona's")
    action("show", _show, "print its name, generation and roots", "folder")
    action("note", _note, "add a paragraph to its notes", "folder", "text")
    action("commit", _commit, "make a generation of the files that you edited", "folder")
    action("verify", _verify, "name whatever was altered", "folder").add_argument(
        "--root", help="that it must have"
    )
    own = action("search", _search, "search its history and notes", "folder")
    own.add_argument("words", nargs="+", metavar="WORD")
    own.add_argument("--limit", type=int, default=10, metavar="N")
    own = action("prove", _prove, "print a proof of one exchange", "folder")
    own.add_argument("number", type=int, metavar="NUMBER", help="counted from 0")
    action("verify-proof", _verify_proof, "check a proof against a root", "proof", "history_root")

    own = action("author", _author, "write a training script as chat JSONL", "persona", "out")
    own.add_argument("--exchanges", metavar="FILE", help="JSONL or CSV (default: the history)")
    own.add_argument("--no-voice", action="store_true", help="add no rows for the voice examples")
    own = action("score", _score, "say whether answers moved towards its voice", "persona")
    answers = own.add_mutually_exclusive_group(required=True)
    answers.add_argument("--answers", metavar="FILE", help="JSONL or CSV, with inquiry, before and after")
    answers.add_argument("--probe", nargs=2, metavar=("BEFORE", "AFTER"), help="two models to ask")
    own.add_argument("--out", type=Path, metavar="FILE", help="write the whole report as JSON")

    own = action("publish", _publish, "copy it to a store", "folder")
    history = own.add_mutually_exclusive_group().add_argument
    history("--with-history", action="store_true", help="send its history, notes and other files too")
    history("--drop-history", action="store_true", help="delete those that an earlier publish sent")
    own.add_argument("--name", help="to publish under (default: the persona's)")
    add_store_argument(own)
    own = action(
        "restore", _restore, "verify a published persona, and write it to a new folder", "name", "folder"
    )
    own.add_argument("--root", help="that it must have")
    own.add_argument("--history-root", help="that it must have")
    add_store_argument(own)

    deploying = action("deploy", _deploy, "deploy the token's contract")
    minting = action("mint", _mint, "mint a token of its newest generation", "folder")
    loading = action("load", _load, "check a persona against a token")
    for own in deploying, minting, loading:
        own.add_argument("--rpc", required=True, metavar="URL", help="of an Ethereum node")
    for own in minting, loading:
        own.add_argument("--contract", required=True, metavar="ADDRESS")
    for own in deploying, minting:
        own.add_argument("--sender", metavar="ADDRESS", help="default, on a devnet: its first account")
        own.add_argument("--dry-run", action="store_true", help="send nothing, even to a devnet")
    minting.add_argument("--to", metavar="ADDRESS", help="default: the sender")
    loading.add_argument("token_id", type=int, metavar="TOKEN")
    loading.add_argument("folder", nargs="?", metavar="FOLDER")
    loading.add_argument("--name", help="of a published persona, instead of a folder")
    add_store_argument(loading)


def _create(arguments: Namespace) -> None:
    bankml.persona.Persona.create(arguments.folder, arguments.persona, arguments.system)
    _show(arguments)


def _show(arguments: Namespace) -> None:
    persona = bankml.persona.Persona(arguments.folder)
    manifest = persona.manifest
    say(
        f"{persona.card.name}: generation {manifest.generation}, exchanges {manifest.exchanges}",
        f"root          {persona.root}",
        f"history root  {manifest.history_root}",
    )


def _note(arguments: Namespace) -> None:
    bankml.persona.Persona(arguments.folder).note(arguments.text)


def _commit(arguments: Namespace) -> None:
    say(*bankml.persona.Persona(arguments.folder).commit() or ["Nothing has changed."])


def _verify(arguments: Namespace) -> int:
    result = bankml.persona.Persona(arguments.folder).verify(arguments.root)
    say(*repr(result).split("\n"))
    return 0 if result else EXIT_ALTERED


def _search(arguments: Namespace) -> None:
    hits = bankml.persona.Persona(arguments.folder).search(" ".join(arguments.words), arguments.limit)
    say(
        *[f"{hit.kind} {hit.number}: {' '.join(hit.text.split())[:200]}" for hit in hits]
        or ["Nothing matches."]
    )


def _prove(arguments: Namespace) -> None:
    print(json.dumps(bankml.persona.Persona(arguments.folder).prove(arguments.number), indent=1))


def _verify_proof(arguments: Namespace) -> None:
    exchange = bankml.persona.verify_proof(arguments.proof, arguments.history_root)
    say(
        f"Exchange {exchange.number} is in that history.",
        f"user: {exchange.user}",
        f"assistant: {exchange.assistant}",
    )


def _author(arguments: Namespace) -> None:
    script = bankml.persona.author(
        arguments.persona, arguments.exchanges, arguments.out, voice=not arguments.no_voice
    )
    say(f"Wrote {script.rows} rows. Suggested: {script.epochs} epochs, grad_accum {script.grad_accum}.")


def _score(arguments: Namespace) -> None:
    from bankml.persona.persona import files_of

    written = [Output(arguments.out.expanduser(), _SCORE)] if arguments.out else []
    outputs.check(written, [*files_of(arguments.persona), arguments.answers, *(arguments.probe or ())])
    if arguments.probe:
        report = bankml.persona.probe(arguments.persona, *map(load, arguments.probe))
    else:
        report = bankml.persona.score_file(arguments.persona, arguments.answers)
    print(report)
    text = json.dumps(asdict(report), ensure_ascii=False, indent=1)
    outputs.write({output: f"{text}\n".encode() for output in written})


def _publish(arguments: Namespace) -> None:
    options = options_named(arguments, "with_history", "drop_history", "name")
    root = bankml.persona.publish(arguments.folder, arguments.store, **options)
    print(
        f"Published {'with' if arguments.with_history else 'without'} its history and notes, at root {root}"
    )


def _restore(arguments: Namespace) -> int:
    roots = options_named(arguments, "root", "history_root")
    bankml.persona.restore(arguments.name, arguments.folder, arguments.store, **roots)
    _show(arguments)
    return _verify(arguments)


def _deploy(arguments: Namespace) -> None:
    _hand_over(bankml.persona.deploy(arguments.rpc, arguments.sender, dry_run=arguments.dry_run))


def _mint(arguments: Namespace) -> None:
    where = arguments.folder, arguments.rpc, arguments.contract, arguments.sender
    _hand_over(bankml.persona.mint(*where, to=arguments.to, dry_run=arguments.dry_run))


def _hand_over(plan: Any) -> None:
    print(json.dumps(asdict(plan)))
    print(
        "Sent to the devnet." if plan.sent else "Simulated, and not sent: the transaction is yours to sign.",
        file=sys.stderr,
    )


def _load(arguments: Namespace) -> None:
    where = arguments.token_id, arguments.rpc, arguments.contract, arguments.folder
    print(json.dumps(asdict(bankml.persona.load_token(*where, name=arguments.name, store=arguments.store))))
