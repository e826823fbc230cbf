"""Which manifests may leave home without the private files, so that no guess at those can be confirmed."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from bankml.persona.records import (
    CARD,
    MANIFEST_VERSION,
    SYSTEM,
    Manifest,
    is_private,
    new_salt,
    salted_files,
    seal_of,
)


def public_manifests(manifests: Sequence[Manifest]) -> list[Manifest]:
    """The salted ones since the card last changed: an earlier card is not sent, so it is withheld too.

    A folder with no salt yet, and something to hide, gets a stand-in for its newest. That has its own root.
    """
    head = manifests[-1]
    if head.seal:
        return [*takewhile(lambda each: each.seal and _card(each) == _card(head), reversed(manifests))][::-1]
    if not tells_secrets(manifests):
        return list(manifests)
    files = salted_files(head.files, salt := new_salt())
    return [replace(head, version=MANIFEST_VERSION, parent=None, files=files, seal=seal_of(salt))]


def tells_secrets(unsalted: Sequence[Manifest]) -> bool:
    private = any(is_private(*file) for manifest in unsalted for file in manifest.files.items())
    return private or len(set(map(_card, unsalted))) > 1


def stands_in_for(published: Manifest, own: Manifest) -> bool:
    """By what is public alone: anything more that a folder with no salt could check, a guesser could too."""
    alike = len({(each.generation, each.card, each.history_root) for each in (published, own)}) == 1
    return alike and published.parent is None and bool(published.seal) and not own.seal


def _card(manifest: Manifest) -> tuple[str | None, str | None]:
    return manifest.files.get(CARD), manifest.files.get(SYSTEM)
