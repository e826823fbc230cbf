"""Bonsai 2's weights are stored rotated, so their inputs are too: signs change, and then each block of a row
goes through a Hadamard matrix. The `prism.hadamard` keys say how, as llama.cpp reads them.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from bankml.architectures.keys import Keys

PREFIX, EMBEDDINGS = "prism.hadamard", "token_embd.weight"
_FIXED = {"transform": "normalized-sylvester-walsh-hadamard", "axis": "input-last-dimension"}
_FOLDABLE = re.compile(
    r"(output|blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down)(_exps|_shexp)?|ffn_gate_up_exps"
    r"|ssm_out))\.weight"
)


@dataclass(frozen=True, kw_only=True)
class Rotation:
    block: int
    weights: frozenset[str]  # the matrices whose input is rotated. A tied output has the embedding's name.
    signs: Mapping[int, tuple[int, ...]]  # by the width of a row. If there are none, no sign changes.
    embeddings: bool = False  # their rows are stored rotated, and are turned back as they are looked up
    grouped_values: bool = False  # `ssm_out` was rotated with a key head's value heads side by side


def is_foldable(tensor: str) -> bool:
    return bool(_FOLDABLE.fullmatch(tensor))


def read_rotation(metadata: Mapping[str, Any], tensors: Collection[str] | None = None) -> Rotation | None:
    """With the names of the file's `tensors`, it also checks that they fit."""
    if not any(key.startswith(f"{PREFIX}.") for key in metadata):
        return None
    keys = Keys(PREFIX, metadata)
    version, is_tied, block = keys.count("version"), keys.take("tied_output", False), keys.count("block_size")
    if version != 1 + bool(is_tied):
        raise keys.refusal("version", f"is {version}; it must be 2 with a tied output, and otherwise 1")
    if block.bit_count() > 1:
        raise keys.refusal("block_size", f"must be a power of two, not {block}")
    for name, only in _FIXED.items():
        if keys.take(name) != only:
            raise keys.refusal(name, f"is {keys.get(name)!r:.60}, and bankml implements only {only!r}")
    weights, inverse = _listed(keys, "weight_names", str), _listed(keys, "inverse_weight_names", str, False)
    for name in weights:
        if not is_foldable(name) or (tensors is not None and name not in tensors):
            raise keys.refusal("weight_names", f"has {name!r:.60}, which is no matrix that can be rotated")
    if inverse not in ([], [EMBEDDINGS]):
        raise keys.refusal("inverse_weight_names", f"may name only {EMBEDDINGS}")
    if tensors is not None and bool(is_tied) != (bool(inverse) and "output.weight" not in tensors):
        raise keys.refusal("tied_output", "must be set if, and only if, the output is the rotated embedding")
    return Rotation(
        block=block,
        weights=frozenset([*weights, *[EMBEDDINGS] * bool(is_tied)]),
        signs=_signs(keys),
        embeddings=bool(inverse),
        grouped_values=bool(keys.take("gdn_v_grouped", False)),
    )


def rotation_keys(rotation: Rotation | None) -> dict[str, Any]:
    if rotation is None:
        return {}
    is_tied, signs = EMBEDDINGS in rotation.weights, rotation.signs
    keys = {
        "version": 1 + is_tied,
        "tied_output": is_tied,
        "block_size": rotation.block,
        **_FIXED,
        "sign_mode": "explicit" if signs else "identity",
        "sign_widths": list(signs),
        "sign_values": [sign for own in signs.values() for sign in own],
        "weight_names": sorted(rotation.weights - {EMBEDDINGS}),
        "inverse_weight_names": [EMBEDDINGS] * rotation.embeddings,
        "gdn_v_grouped": rotation.grouped_values,
    }
    return {f"{PREFIX}.{name}": value for name, value in keys.items() if value != []}


def _listed(keys: Keys, name: str, kind: type, needed: bool = True) -> list[Any]:
    values = keys.get(name) or []
    if (
        not isinstance(values, list)
        or any(type(each) is not kind for each in values)
        or needed > bool(values)
    ):
        raise keys.refusal(name, f"must be a list of {'names' if kind is str else 'integers'}")
    return values


def _signs(keys: Keys) -> dict[int, tuple[int, ...]]:
    if (mode := keys.take("sign_mode")) == "identity":
        return {}
    if mode != "explicit":
        raise keys.refusal("sign_mode", f"is {mode!r:.60}, and not identity or explicit")
    widths, values = _listed(keys, "sign_widths", int), _listed(keys, "sign_values", int)
    if min(widths) < 1 or len(set(widths)) < len(widths):
        raise keys.refusal("sign_widths", "must be positive, and each different")
    if sum(widths) != len(values) or not set(values) <= {-1, 1}:
        raise keys.refusal("sign_values", f"must be {sum(widths)} numbers, each 1 or -1")
    signs = iter(values)
    return {width: tuple(islice(signs, width)) for width in widths}
