"""Personas: a provable chat history, training scripts, and publishing. The workbench never imports this."""

from importlib.util import find_spec

from bankml.errors import BankmlError
from bankml.lazy import exports

if not all(map(find_spec, ("pymerkle", "rfc8785", "snekmate", "vyper", "web3"))):
    raise BankmlError('personas are an extra; add it with: pip install "bankml[persona]"')

__all__, __getattr__, __dir__ = exports(
    __name__,
    {
        "Persona": "bankml.persona.persona",
        "verify_proof": "bankml.persona.proofs",
        "author": "bankml.persona.script",
        "score": "bankml.persona.imprint",
        "score_file": "bankml.persona.imprint",
        "probe": "bankml.persona.imprint",
        "publish": "bankml.persona.publishing",
        "restore": "bankml.persona.publishing",
        "deploy": "bankml.persona.minting",
        "mint": "bankml.persona.minting",
        "load_token": "bankml.persona.minting",
    },
)
