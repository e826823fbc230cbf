"""The gate's persona rows. Each makes its own persona, and starts its own services."""

import hashlib
import json
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, astuple
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sqlalchemy import update

from bankml.engine import load
from bankml.errors import BankmlError
from bankml.gate.checks import NotRunError, Outcome, Setup, needed, tally
from bankml.gate.records import Tally
from bankml.persona import publishing, training_cases
from bankml.persona.chain import connected
from bankml.persona.devnet import devnet, find_anvil
from bankml.persona.imprint import score
from bankml.persona.minting import deploy, load_token, mint
from bankml.persona.persona import Persona
from bankml.persona.proofs import verify_proof
from bankml.persona.records import CARD, GENERATIONS, HISTORY, NOTES, SALTS, SYSTEM, lines_of
from bankml.persona.script import author
from bankml.store.throwaway import cluster, find_programs

_MODEL, _SECRET = "synthetic:tiny-llama:Q8_0", "the key is under the mat"
_FILES = CARD, SYSTEM, NOTES, HISTORY, GENERATIONS, SALTS


def persona_history(setup: Setup) -> Iterator[Tally]:
    with _persona(setup, 21) as persona:
        yield tally("roots and proofs, against RFC 6962's definitions", _proofs(persona))
        yield tally("alterations", _alterations(persona))


def persona_postgres(setup: Setup) -> Iterator[Tally]:
    with needed():
        find_programs()
    if not find_spec("psycopg"):
        raise NotRunError('PostgreSQL needs its driver: pip install "bankml[postgres]"')
    with _persona(setup, 3) as persona, cluster() as store:
        yield tally("a throwaway cluster", _publishing(persona, store))


def persona_token(setup: Setup) -> Iterator[Tally]:
    with needed():
        find_anvil()
    with _persona(setup, 2) as persona:
        with devnet() as rpc:
            yield tally("a throwaway devnet", _minting(persona, rpc))
        with devnet(chain_id=1) as rpc, connected(rpc) as node:
            plan = deploy(rpc, node.web3.eth.accounts[0])
            yield tally(
                "another chain", [("nothing is sent", not plan.sent and node.web3.eth.block_number == 0)]
            )


def train_script(_: Setup) -> Iterator[Tally]:
    scripts = (author(card, pairs, voice=voice) for card, pairs, voice in training_cases.script_cases())
    answers = ((script.jsonl.decode(), *astuple(script)[1:]) for script in scripts)
    yield tally("seeded scripts", _matches("scripts", answers))


def train_imprint(_: Setup) -> Iterator[Tally]:
    reports = (
        score({"voice": voice}, old, new, asked) for asked, old, new, voice in training_cases.imprint_cases()
    )
    yield tally("seeded reports", _matches("reports", ([asdict(report)] for report in reports)))


def _matches(kind: str, answers: Iterable[Sequence[Any]]) -> Iterator[Outcome]:
    stored = json.loads((files(__package__) / "expected.json").read_text())
    # Python's own sum became more precise, which moves mindXtrain's last digit and ours alike.
    later = stored.get(f"{kind}_from_python_3.12", {}) if sys.version_info >= (3, 12) else {}
    for seed, (answer, expected) in enumerate(zip(answers, " ".join(stored[kind]).split(), strict=True)):
        yield f"seed {seed}", training_cases.digest(*answer) == later.get(str(seed), expected)


@contextmanager
def _persona(setup: Setup, exchanges: int) -> Iterator[Persona]:
    engine = load(setup.open(_MODEL).path, threads=1, context=256)
    with tempfile.TemporaryDirectory() as folder:
        persona = Persona.create(Path(folder, "original"), {"name": "Gate", "voice": ["Größe"]}, "Be brief.")
        persona.note(_SECRET)
        for turn in range(exchanges):
            persona.chat(engine, f"{_SECRET} {turn}", max_tokens=3, seed=turn)
        yield persona


def _refused(cause: str, call: Callable[..., Any], *arguments: Any, **options: Any) -> bool:
    try:
        call(*arguments, **options)
    except BankmlError as error:
        return cause in str(error)
    return False


def _flipped(content: bytes, at: int) -> bytes:
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


def _read(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def _split(count: int) -> int:
    return 1 << (count - 1).bit_length() - 1


def _tree_hash(leaves: Sequence[bytes]) -> bytes:
    if len(leaves) < 2:
        return hashlib.sha256(b"".join(b"\0" + leaf for leaf in leaves)).digest()
    half = _split(len(leaves))
    return hashlib.sha256(b"\1" + _tree_hash(leaves[:half]) + _tree_hash(leaves[half:])).digest()


def _audit_path(place: int, leaves: Sequence[bytes]) -> list[str]:
    if len(leaves) == 1:
        return []
    half = _split(len(leaves))
    if place < half:
        return [*_audit_path(place, leaves[:half]), _tree_hash(leaves[half:]).hex()]
    return [*_audit_path(place - half, leaves[half:]), _tree_hash(leaves[:half]).hex()]


def _proofs(persona: Persona) -> Iterator[Outcome]:
    leaves, manifests = (lines_of((persona.folder / log).read_bytes()) for log in (HISTORY, GENERATIONS))
    for manifest in map(json.loads, manifests):
        expected = _tree_hash(leaves[: manifest["exchanges"]]).hex()
        yield f"the root of generation {manifest['generation']}", manifest["history_root"] == expected
    root = _tree_hash(leaves).hex()
    for number in range(len(leaves)):
        proof = persona.prove(number)
        yield f"the path of exchange {number}", proof["path"] == _audit_path(number, leaves)
        yield f"the proof of exchange {number}", not _refused("", verify_proof, proof, root)
        proof["exchange"]["assistant"] += "!"
        yield f"a forged exchange {number}", _refused("does not put", verify_proof, proof, root)


def _alterations(persona: Persona) -> Iterator[Outcome]:
    yield "the untouched folder", bool(persona.verify())
    for name, content in _read(persona.folder).items():
        for at in range(0, len(content), -(-len(content) // 16)):
            (persona.folder / name).write_bytes(_flipped(content, at))
            named = "generation" if name == GENERATIONS else name
            yield (
                f"a bit at byte {at} of {name}",
                any(named in problem for problem in persona.verify().problems),
            )
        (persona.folder / name).write_bytes(content)


def _publishing(persona: Persona, store: str) -> Iterator[Outcome]:
    original, beside, table = _read(persona.folder), persona.folder.with_name, publishing.FILES
    root, database = publishing.publish(persona, store), publishing.open_database(store)
    yield (
        "nothing private is stored",
        not any(_SECRET.encode() in row.content for row in database.read(table.select())),
    )
    verified = not _refused("", publishing.restore, "Gate", beside("public"), store, root=root)
    yield (
        "what was withheld is named",
        verified and Persona(beside("public")).verify().withheld == (HISTORY, NOTES),
    )
    publishing.publish(persona, store, with_history=True)
    restored = _read(publishing.restore("Gate", beside("whole"), store, root=root).folder)
    yield from ((f"the bytes of {name}", restored.get(name) == original[name]) for name in _FILES)

    def refused(cause: str, **options: Any) -> bool:
        return (
            _refused(cause, publishing.restore, "Gate", beside("bad"), store, **options)
            and not beside("bad").exists()
        )

    yield "another root", refused("expected root", root="0" * 64)
    changes: list[tuple[str, dict[str, Any], str]] = [
        *((name, {"content": _flipped(original[name], 5)}, "fails verification") for name in _FILES),
        *((NOTES, {"name": name}, "inside the folder") for name in ("../escaped", str(beside("escaped")))),
    ]
    for name, change, cause in changes:
        with database.writing() as connection:
            connection.execute(update(table).where(table.c.name == name).values(change))
        yield f"an altered {next(iter(change))} of {name}", refused(cause) and not beside("escaped").exists()
        with database.writing() as connection:
            connection.execute(table.delete())
        publishing.publish(persona, store, with_history=True)


def _minting(persona: Persona, rpc: str) -> Iterator[Outcome]:
    contract, store = str(deploy(rpc).contract), persona.folder.with_name("store.sqlite")
    with connected(rpc) as node:
        minter, stranger = node.web3.eth.accounts[:2]
        yield "only a minter", _refused("not a minter", mint, persona, rpc, contract, stranger)
        yield (
            "a dry run",
            not mint(persona, rpc, contract, dry_run=True).sent and node.web3.eth.block_number == 1,
        )
        plan, minted = mint(persona, rpc, contract, minter, to=stranger), persona.manifest
        manifest = lines_of((persona.folder / GENERATIONS).read_bytes())[-1]
        by_the_node = node.web3.manager.request_blocking("web3_sha3", [f"0x{manifest.hex()}"])
        token = node.token_contract(contract).functions
        yield "the root is the node's keccak256", f"0x{token.root_of(1).call().hex()}" == by_the_node
        yield "an address and two hashes are sent", plan.sent and len(plan.transaction["data"]) == 2 + 2 * 100
        yield "a root mints once", _refused("already minted", mint, persona, rpc, contract)
        yield "its owner", load_token(1, rpc, contract, persona).owner == stranger
        persona.note("later")
        later = load_token(1, rpc, contract, persona)
        yield (
            "a later generation",
            (later.minted_generation, later.generation) == (minted.generation, minted.generation + 1),
        )
        publishing.publish(persona, store)
        yield "a published persona", load_token(1, rpc, contract, name="Gate", store=store).root == later.root
        token.mint(minter, bytes.fromhex(persona.root), bytes(32)).transact({"from": minter})
    yield "another card", _refused("another card", load_token, 2, rpc, contract, persona)
    yield "a token that was never minted", _refused("invalid token", load_token, 3, rpc, contract, persona)
    other = Persona.create(persona.folder.with_name("other"), {"name": "Other"})
    yield "another persona", _refused("not of this persona", load_token, 1, rpc, contract, other)
    for name, content in _read(persona.folder).items():
        (persona.folder / name).write_bytes(_flipped(content, 5))
        yield f"an altered {name}", _refused(str(persona.folder), load_token, 1, rpc, contract, persona)
        (persona.folder / name).write_bytes(content)


def row_named(name: str) -> Callable[[Setup], Iterator[Tally]]:
    rows = persona_history, persona_postgres, persona_token, train_script, train_imprint
    return next(row for row in rows if row.__name__ == name)
