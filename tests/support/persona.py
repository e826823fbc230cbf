"""A small persona with a real history."""

from pathlib import Path

import pytest

import bankml
from bankml.persona import Persona
from bankml.persona.devnet import find_anvil

DATA, SAMPLES = Path(__file__).parents[2] / "data", Path(__file__).parents[1] / "samples"
TINY = "synthetic:tiny-llama:Q8_0"


def keeper(folder, questions=("one", "two", "three")):
    persona, engine = Persona.create(folder, DATA / "persona.json"), bankml.load(TINY, threads=1, context=512)
    for question in questions:
        persona.chat(engine, question, max_tokens=3, seed=1)
    return persona


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def require_anvil():
    try:
        find_anvil()
    except bankml.BankmlError as missing:
        pytest.skip(str(missing))
