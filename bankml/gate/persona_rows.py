"""The rows of the persona extra, which is imported only when one of them runs."""

from collections.abc import Iterable
from functools import partial

from bankml import hooks
from bankml.gate.checks import Check, Setup, needed
from bankml.gate.records import Tally


def _run(name: str, setup: Setup) -> Iterable[Tally]:
    with needed():
        row = hooks.persona_row(name)
    return row(setup)


CHECKS = tuple(
    Check(name, claim, least, partial(_run, name), needs_llama_cpp=False)
    for name, claim, least in (
        ("persona_history", "roots and proofs follow RFC 6962, and each alteration is named", 100),
        ("persona_postgres", "a restore from PostgreSQL has the same bytes, and refuses altered ones", 15),
        (
            "persona_token",
            "on a devnet, a root mints once and only for a minter, and loads only unaltered",
            12,
        ),
        ("train_script", "training scripts have mindXtrain's bytes and epochs", 84),
        ("train_imprint", "imprint reports have mindXtrain's figures", 3000),
    )
)
