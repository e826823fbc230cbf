"""Deploying the token's contract, minting a persona's root, and checking a persona against a token."""

import os
from dataclasses import dataclass
from typing import Any

from bankml.errors import BankmlError
from bankml.persona.chain import address_of, compiled, connected, minted_id
from bankml.persona.disclosure import tells_secrets
from bankml.persona.persona import Persona, opened
from bankml.persona.publishing import published
from bankml.store.location import Location
from bankml.text.checks import is_integer


@dataclass(frozen=True)
class Planned:
    """A transaction that passed its simulation. Unless it was `sent`, it is yours to sign.

    `token_id` is then only what the simulation gave, and a deployment has no `contract` yet.
    """

    transaction: dict[str, Any]
    sent: bool
    contract: str | None
    token_id: int | None = None


@dataclass(frozen=True)
class Token:
    """Generations after the minted one link back to it, but the token does not vouch for them."""

    token_id: int
    owner: str
    root: str
    minted_generation: int
    generation: int
    card_changed: bool
    withheld: tuple[str, ...]


def deploy(rpc: str, sender: str | None = None, *, dry_run: bool = False) -> Planned:
    """The sender becomes the contract's owner and first minter."""
    with connected(rpc) as node:
        transaction = node.planned(node.web3.eth.contract(**compiled()).constructor(), node.sender(sender))
        if dry_run or not node.is_devnet:
            return Planned(transaction, False, None)
        return Planned(transaction, True, node.send(transaction)["contractAddress"])


def mint(
    persona: Persona | str | os.PathLike[str],
    rpc: str,
    contract: str,
    sender: str | None = None,
    *,
    to: str | None = None,
    dry_run: bool = False,
) -> Planned:
    """Of the persona's newest generation. It is sent only to a devnet on loopback with chain id 31337."""
    _, audit = opened(persona)._contents()
    head = audit.manifests[-1]
    if not (head.seal or head.exchanges) and tells_secrets(audit.manifests):  # an exchange is salted too
        raise BankmlError(
            "this folder's digests are not salted, so its root could confirm a guess at its notes. "
            "Run `bankml persona commit` first"
        )
    hashes = bytes.fromhex(audit.roots[-1]), bytes.fromhex(head.card)
    with connected(rpc) as node:
        token, sender = node.token_contract(contract), node.sender(sender)
        call = token.functions.mint(sender if to is None else address_of(to, "the recipient"), *hashes)
        token_id, transaction = call.call({"from": sender}), node.planned(call, sender)
        if dry_run or not node.is_devnet:
            return Planned(transaction, False, token.address, token_id)
        return Planned(transaction, True, token.address, minted_id(token, node.send(transaction)))


def load_token(
    token_id: int,
    rpc: str,
    contract: str,
    persona: Persona | str | os.PathLike[str] | None = None,
    *,
    name: str | None = None,
    store: Location = None,
) -> Token:
    """Checks a local `persona`, or the one published in `store` under `name`. It raises on any mismatch."""
    if (persona is None) == (name is None):
        raise BankmlError("give either a persona's folder or a published name")
    if not (is_integer(token_id) and 0 < token_id < 2**256):
        raise BankmlError(f"a token's id is a whole number from 1, not {token_id!r}")
    held = [opened(persona)._contents()] if name is None else published(name, store)
    with connected(rpc) as node:
        token, token_id = node.token_contract(contract).functions, int(token_id)
        owner, root, card = (ask(token_id).call() for ask in (token.ownerOf, token.root_of, token.card_of))
    audit = next((audit for _, audit in reversed(held) if root.hex() in audit.roots), held[-1][1])
    if root.hex() not in audit.roots:
        if first := audit.manifests[0].generation:
            raise BankmlError(
                f"no generation from {first} on has the root of token {token_id}, and the earlier ones were "
                "withheld. Check it against the persona's folder, or a publish with its history"
            )
        raise BankmlError(f"token {token_id} is not of this persona: no generation has the root {root.hex()}")
    minted, newest = audit.manifests[audit.roots.index(root.hex())], audit.manifests[-1]
    if card.hex() != minted.card:
        raise BankmlError(f"token {token_id} holds another card than that of generation {minted.generation}")
    changed = newest.card != minted.card
    return Token(
        token_id, owner, root.hex(), minted.generation, newest.generation, changed, tuple(audit.withheld)
    )
