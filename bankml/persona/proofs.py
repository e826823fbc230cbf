"""RFC 6962 inclusion proofs. A leaf is an exchange's line in the history, without its line feed."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pymerkle import InclusionProof, InmemoryTree, InvalidProof

from bankml.errors import errors_as
from bankml.files import read_text
from bankml.parsing import parse_json, parse_versioned
from bankml.persona.records import Count, Digest, Exchange, canonical, digest_of

PROOF_VERSION, MAX_PROOF_BYTES = 1, 64 << 20


@dataclass(frozen=True)
class _Proof:
    version: int
    exchange: dict[str, Any]
    exchanges: Count  # in the history
    path: tuple[Digest, ...]  # the audit path, from the leaf upwards
    rule: tuple[int, ...]  # the side that each hash is on, which is checked against the exchange's number


def proof_of(tree: InmemoryTree, leaf: bytes, number: int) -> dict[str, Any]:
    proof = tree.prove_inclusion(number + 1)
    path = tuple(digest.hex() for digest in proof.path[1:])
    return dict(json.loads(canonical(_Proof(PROOF_VERSION, json.loads(leaf), proof.size, path, proof.rule))))


def verify_proof(proof: Mapping[str, Any] | str | os.PathLike[str], history_root: str) -> Exchange:
    """The exchange, if the proof or proof file puts it under a root that you trust. Otherwise it raises."""
    root = bytes.fromhex(digest_of(history_root, "a history's root"))
    text = canonical(dict(proof)) if isinstance(proof, Mapping) else read_text(Path(proof), MAX_PROOF_BYTES)
    given = parse_versioned(_Proof, text, "this", "proof", PROOF_VERSION)
    exchange = parse_json(Exchange, leaf := canonical(given.exchange), "this", "proof")
    path = [InmemoryTree("sha256").hash_buff(leaf), *map(bytes.fromhex, given.path)]
    with errors_as(f"the proof does not put exchange {exchange.number} under that root", InvalidProof):
        inclusion = InclusionProof(
            "sha256", True, given.exchanges, exchange.number + 1, list(given.rule), path
        )
        inclusion.verify(path[0], root)
    return exchange
